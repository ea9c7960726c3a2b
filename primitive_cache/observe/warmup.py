"""Fill a cache from recordings."""

from __future__ import annotations

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from primitive_cache.cache import PrimitiveCache
from primitive_cache.observe import keys, recordings, textfile
from primitive_cache.ops import dispatch, rules, weights
from primitive_cache.ops.rules import Key

_BURST = 32  # Uses with fewer than this many lookups between them are one visit.
# Under `auto`, keys that were visited only once are built up to this many entries in all.
_UNPROVEN = 1024

Report = Callable[[str], None]


@dataclass
class _History:
    visits: int = 0
    last: int = -_BURST
    cost: float = 0.0
    nbytes: int = 0


def matching(path: str | os.PathLike[str]) -> list[Path]:
    """Return the files that a path names. `{pid}` stands for the id of any earlier process."""
    text = str(Path(path).expanduser())
    if "{pid}" not in text:
        return [Path(text)]
    return sorted(map(Path, glob.glob(glob.escape(text).replace("{pid}", "[0-9]*"))))  # noqa: PTH207


def _histories(paths: Iterable[Path], warn: Report, fail: Report) -> dict[str, _History]:
    histories: dict[str, _History] = defaultdict(_History)
    clock = 0
    for path in paths:
        problems: list[str] = []
        try:
            for batch, names in recordings.read(textfile.blocks(path, problems), problems):
                seen = [histories[names[number]] for number in batch.lookups]
                for history in seen:
                    history.visits += clock - history.last >= _BURST
                    history.last = clock
                    clock += 1
                for position, cost, nbytes in batch.misses:
                    seen[position].cost, seen[position].nbytes = cost, nbytes or 0
        except textfile.InputError as error:
            fail(f"{path}: {error}")
        for problem in problems:
            warn(f"{path}: {problem}")
    return histories


def warm(cache: PrimitiveCache, paths: Iterable[Path], warn: Report, fail: Report) -> int:
    """Build the entries with the most visits times cost that fit beside the present ones."""
    histories = _histories(paths, warn, fail)
    known = sorted(history.cost for history in histories.values() if history.cost)
    usual = known[len(known) // 2] if known else 1.0
    ranked = sorted(histories.items(), key=lambda item: -item[1].visits * (item[1].cost or usual))
    calls = [(key, history) for name, history in ranked if (key := keys.decode(name))]
    if histories and not calls:
        fail("the recording holds no calls of primitive-cache's operators")
    proven = sum(history.visits > 1 for _, history in calls)
    cache._reserve(len(cache) + max(proven, min(len(calls), _UNPROVEN)))
    built, failures = [], []
    for key, history in calls:
        state = cache.stats()
        if 0 <= state.size <= state.entries:
            break
        room = float("inf") if state.max_bytes is None else state.max_bytes - state.nbytes
        if history.nbytes <= room:
            try:
                built += _build(cache, key, room)
            except (ValueError, TypeError, LookupError, ImportError, RuntimeError) as error:
                failures.append(error)
    if failures:
        warn(f"{len(failures)} entries cannot be built here, such as: {failures[0]}")
    cache._touch(reversed(built))  # So that the best are the last to be evicted.
    return len(built)


def _build(cache: PrimitiveCache, key: Key, room: float) -> list[Key]:
    if isinstance(key[2], int):
        key, device = (*key[:2], dispatch.team_size(), *key[3:]), nullcontext()
    else:
        import cupy

        device = cupy.cuda.Device(int(key[2].removeprefix("cuda:")))
    if key in cache:
        return []
    with device:
        described = rules.describe(key)
        if described.irregular:
            raise ValueError(f"{key[0]} has strides that no call produces")
        start = perf_counter()
        plan = rules.create(key, described)
        cost = perf_counter() - start
    if plan.nbytes > room:
        return []
    cache.get_or_create(key, lambda: plan, cost_seconds=cost, nbytes=plan.nbytes)
    weights.prepack(key, plan)
    return [key]
