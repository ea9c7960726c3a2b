"""Fill a cache from recordings."""

from __future__ import annotations

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from primitive_cache.backends.lookup import backend_for
from primitive_cache.caching.store import Store
from primitive_cache.dispatch import plans, weights
from primitive_cache.dispatch.sharing import CacheSupply
from primitive_cache.errors import InputError
from primitive_cache.graph import entries
from primitive_cache.graph.ir import OPERATOR
from primitive_cache.ir.key import Key
from primitive_cache.recordings import jsonl, keys, textfile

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
            for batch, names in jsonl.read(textfile.blocks(path, problems), problems):
                seen = [histories[names[number]] for number in batch.lookups]
                for history in seen:
                    history.visits += clock - history.last >= _BURST
                    history.last = clock
                    clock += 1
                for position, cost, nbytes in batch.misses:
                    seen[position].cost, seen[position].nbytes = cost, nbytes or 0
        except InputError as error:
            fail(f"{path}: {error}")
        for problem in problems:
            warn(f"{path}: {problem}")
    return histories


def warm(store: Store, paths: Iterable[Path], warn: Report, fail: Report) -> int:
    """Build the entries with the most visits times cost that fit beside the present ones."""
    histories = _histories(paths, warn, fail)
    known = sorted(history.cost for history in histories.values() if history.cost)
    usual = known[len(known) // 2] if known else 1.0
    ranked = sorted(histories.items(), key=lambda item: -item[1].visits * (item[1].cost or usual))
    calls = [(key, history) for name, history in ranked if (key := keys.decode(name))]
    if histories and not calls:
        fail("the recording holds no calls of primitive-cache's operators")
    proven = sum(history.visits > 1 for _, history in calls)
    store.reserve(store.count + max(proven, min(len(calls), _UNPROVEN)))
    built, failures = [], []
    for key, history in calls:
        state = store.stats()
        if 0 <= state.size <= state.entries:
            break
        room = float("inf") if state.max_bytes is None else state.max_bytes - state.nbytes
        if history.nbytes <= room:
            try:
                built += _build(store, key, room, is_exact=history.visits > 1)
            except plans.REFUSALS as error:
                failures.append(str(error))
    if failures:
        warn(f"{len(failures)} entries cannot be built here, such as: {failures[0]}")
    store.touch(reversed(built))  # So that the best are the last to be evicted.
    return len(built)


def _build(store: Store, key: Key, room: float, is_exact: bool) -> list[Key]:
    backend = backend_for(key.device)
    with backend.using(key.device):
        key = key._replace(place=backend.place())
        if key in store.slots:
            return []
        start, supply = perf_counter(), CacheSupply(store, key, is_exact)
        is_graph = key.operator == OPERATOR
        plan: Any = (
            entries.rebuilt(key, supply)
            if is_graph
            else plans.build(key, plans.describe(key), supply)
        )
        cost = perf_counter() - start
    if plan.nbytes + sum(part.nbytes for part in supply.parts if part.is_new) > room:
        return []
    store.create(key, lambda: plan, plan.nbytes, cost, parts=supply.parts)
    if not is_graph:
        weights.prepack(key, plan)
    return [key]
