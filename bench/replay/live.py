"""Replay a stream through the real cache and real kernels."""

from __future__ import annotations

import functools
import math
import re
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import psutil

from primitive_cache.bench import workers
from primitive_cache.bench.replay.devices import DEVICES, Built
from primitive_cache.bench.results import Row, Setup, Timings
from primitive_cache.bench.simulation.simulator import make_row
from primitive_cache.bench.streams.stream import Stream, family
from primitive_cache.caching.cache import PrimitiveCache
from primitive_cache.dispatch.plans import REFUSALS
from primitive_cache.errors import InputError
from primitive_cache.limits import memory_limit

_TURN = 250  # Lookups.
_SETTLE_SECONDS = 0.005  # The previous worker's OpenMP threads spin for a while.
_MOST_TOGETHER = 10
_DECODED = 512  # Keys. More would show in the peak RSS.
Progress = Callable[[int], object]


class Budget(NamedTuple):
    #: A replay ends once it has worked for so long.
    seconds: float = math.inf
    #: A primitive with a larger operand is created, but not run.
    nbytes: float = math.inf


NO_LIMIT = Budget()


def replay(
    stream: Stream, setup: Setup, device_name: str, progress: Progress, budget: Budget = NO_LIMIT
) -> Row:
    """The policy sees the stream's costs and sizes, so the counts equal the simulator's."""
    device = DEVICES[device_name]()
    decode = functools.lru_cache(_DECODED)(device.decode)
    reasons: dict[int, str] = {}
    creation, bookkeeping, rest = np.zeros((3, len(stream)))
    missed = np.zeros(len(stream), bool)
    # The cache holds only a key's number. Its plan is freed here, outside the policy's time.
    plans: dict[int, Built | None] = {}
    evicted: list[int] = []
    in_factory = 0.0

    class Ticket(int):
        def __del__(self) -> None:
            evicted.append(int(self))

    def refuse(key: int, error: Exception) -> None:
        reasons[key] = f"{family(stream.key_name(key))[0] or 'key'}: {error}"

    def build(key: int) -> tuple[Built | None, float]:
        if key not in reasons:
            try:
                create = decode(stream.key_name(key))
                start = perf_counter()
                return create(), perf_counter() - start
            except REFUSALS as error:
                refuse(key, error)
        return None, 0.0

    def factory() -> Ticket:
        nonlocal in_factory
        start = perf_counter()
        plans[key], creation[position] = build(key)
        missed[position] = True
        in_factory = perf_counter() - start
        return Ticket(key)

    # The library's one-time set-up for each kind of primitive is no policy's doing.
    for key in {family(name): key for key, name in enumerate(stream.names[:2000])}.values():
        build(key)

    cache = PrimitiveCache(**setup.arguments)
    peak, spent, unrun = 0, 0.0, 0
    progress(0)
    for position in range(len(stream)):
        key, cost, nbytes = (
            stream.ids.item(position),
            stream.costs.item(position),
            stream.nbytes.item(position),
        )
        in_factory, start = 0.0, perf_counter()
        cache.get_or_create(key, factory, cost_seconds=cost, nbytes=nbytes)
        found = perf_counter()
        bookkeeping[position] = found - start - in_factory
        built, resumed = plans[key], found
        try:
            if built and built.nbytes > budget.nbytes:
                unrun += 1
            elif built:
                device.prepare(built)
                resumed = perf_counter()
                device.run(built)
        except MemoryError as error:
            refuse(key, error)
            plans[key], creation[position] = None, 0.0
        del built
        while evicted:
            del plans[evicted.pop()]
        rest[position] = perf_counter() - resumed
        peak = max(peak, len(cache))
        if position % _TURN == _TURN - 1:
            progress(_TURN)
        spent += found - start + rest.item(position)
        if spent > budget.seconds:
            break
    stream, done = stream.head(position + 1), slice(position + 1)
    creation, bookkeeping, rest = creation[done], bookkeeping[done], rest[done]
    missed = missed[done]
    progress(len(stream) % _TURN)

    uses, unbuilt = np.bincount(stream.ids, minlength=len(stream.names)), Counter[str]()
    for key, reason in reasons.items():
        unbuilt[reason] += int(uses[key : key + 1].sum())
    if unbuilt.total() == len(stream):
        raise InputError(
            f"{stream.name}: no key can be rebuilt ({unbuilt.most_common(1)[0][0]}). Use --simulate"
        )
    stats, latency = cache.stats(), creation + bookkeeping + rest
    return make_row(
        stream,
        setup,
        missed,
        creation,
        mode="live",
        evictions=stats.evictions,
        bookkeeping_seconds=float(bookkeeping.sum()),
        peak_entries=peak,
        peak_nbytes=stats.peak_nbytes,
        total_seconds=float(latency.sum()),
        p50_seconds=float(np.percentile(latency, 50)),
        p99_seconds=float(np.percentile(latency, 99)),
        peak_rss_bytes=peak_rss(),
        unbuilt_lookups=unbuilt.total(),
        unbuilt=dict(+unbuilt),
        _unrun=unrun,
        _timings=Timings(
            stream.ids[missed],
            creation[missed],
            np.add.reduceat(bookkeeping, range(0, len(stream), _TURN)),
        ),
    )


def peak_rss() -> int:
    """Return this process's peak. `getrusage` would include that of the parent which forked it."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) << 10
    return psutil.Process().memory_info().rss


def _work(pipe: Connection, stream: Stream, setup: Setup, device: str, budget: Budget) -> None:
    def take_turns(lookups: int) -> None:
        pipe.send(lookups)
        pipe.recv()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and ends this.
    workers.begin()
    try:
        pipe.send(replay(stream, setup, device, take_turns, budget))
    except Exception as error:
        with suppress(OSError):
            pipe.send(error)


class _Worker:
    """A replay in a fresh process, so that no policy inherits another's heap or peak RSS."""

    def __init__(self, stream: Stream, setup: Setup, device: str, budget: Budget) -> None:
        context = workers.quick()
        self._label = f"{stream.name}: the replay under {setup.label}"
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(theirs, stream, setup, device, budget))
        self._process.start()
        theirs.close()

    def result(self) -> int | Row:
        """Wait for the end of a turn. Return the lookups done in it, or else the final row."""
        try:
            message: int | Row | Exception = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise InputError(
                f"{self._label} ended with status {self._process.exitcode}. "
                "Use --simulate, which runs no kernel"
            ) from None
        if isinstance(message, Exception):
            raise message
        return message

    def turn(self) -> int | Row:
        time.sleep(_SETTLE_SECONDS)
        with suppress(ConnectionError):
            self._pipe.send(None)
        return self.result()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def run_together(
    stream: Stream,
    setups: Sequence[Setup],
    device: str,
    progress: Progress,
    budget: Budget = NO_LIMIT,
) -> list[Row]:
    with ExitStack() as stack:
        running = []
        for setup in setups:
            running.append(worker := _Worker(stream, setup, device, budget))
            stack.callback(worker.stop)
        results = [worker.result() for worker in running]
        while counts := [result for result in results if isinstance(result, int)]:
            progress(sum(counts))
            results = [worker.turn() for worker in running]
        return [result for result in results if isinstance(result, Row)]


def run(
    stream: Stream,
    setups: Sequence[Setup],
    device: str,
    progress: Progress,
    rss: int = 0,
    budget: Budget = NO_LIMIT,
) -> list[Row]:
    """Replay each setup. They take turns, so that a machine's slow spells fall on all alike.

    Unless the `rss` of a replay is known, the first runs alone, and shows how many fit into memory.
    The others then replay as many lookups as it did within the `budget`.
    """
    rows = [] if rss else run_together(stream, setups[:1], device, progress, budget)
    stream, budget = stream.head(rows[0].lookups if rows else None), Budget(nbytes=budget.nbytes)
    available = min(psutil.virtual_memory().available, memory_limit())
    room = available // (3 * (rss or rows[0].peak_rss_bytes or 1))
    group = max(min(room, _MOST_TOGETHER), 1)
    for start in range(len(rows), len(setups), group):
        rows += run_together(stream, setups[start : start + group], device, progress, budget)
    return rows
