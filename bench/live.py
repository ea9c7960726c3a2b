"""Replay a stream through the real cache and real kernels."""

from __future__ import annotations

import multiprocessing
import re
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

from primitive_cache.bench.devices import DEVICES, Built
from primitive_cache.bench.rows import Row, Setup
from primitive_cache.bench.simulator import make_row
from primitive_cache.bench.stream import Stream, family
from primitive_cache.cache import PrimitiveCache
from primitive_cache.descriptors import UnsupportedError
from primitive_cache.observe.textfile import InputError

_REPORT_EVERY = 100
Progress = Callable[[int], object]


def replay(stream: Stream, setup: Setup, device_name: str, progress: Progress) -> Row:
    """The policy sees the stream's costs and sizes, so the counts equal the simulator's."""
    device = DEVICES[device_name]()
    reasons: dict[int, str] = {}
    creation, latency = np.zeros(len(stream)), np.zeros(len(stream))
    missed = np.zeros(len(stream), bool)
    # The cache holds only a key's number. Its plan is freed here, outside the policy's time.
    plans: dict[int, Built | None] = {}
    evicted: list[int] = []

    class Ticket(int):
        def __del__(self) -> None:
            evicted.append(int(self))

    def build(key: int) -> Built | None:
        if key not in reasons:
            name = stream.key_name(key)
            try:
                return device.build(name)
            except UnsupportedError as error:
                reasons[key] = f"{family(name)[0] or 'key'}: {error}"
        return None

    def factory() -> Ticket:
        nonlocal in_factory
        start = perf_counter()
        plans[key] = build(key)
        missed[position] = True
        in_factory = perf_counter() - start
        creation[position] = in_factory * (key not in reasons)
        return Ticket(key)

    # The library's one-time set-up for each kind of primitive is no policy's doing.
    for key in {family(name): key for key, name in enumerate(stream.names[:2000])}.values():
        build(key)

    cache = PrimitiveCache(**setup.arguments)
    bookkeeping, peak = 0.0, 0
    for position in range(len(stream)):
        key, cost, nbytes = stream.ids.item(position), stream.costs.item(position), stream.nbytes.item(position)
        in_factory, start = 0.0, perf_counter()
        cache.get_or_create(key, factory, cost_seconds=cost, nbytes=nbytes)
        found = perf_counter()
        bookkeeping += found - start - in_factory
        if built := plans[key]:
            device.prepare(built)
        resumed = perf_counter()
        if built:
            device.run(built)
        del built
        while evicted:
            del plans[evicted.pop()]
        latency[position] = found - start + perf_counter() - resumed
        peak = max(peak, len(cache))
        if position % _REPORT_EVERY == _REPORT_EVERY - 1:
            progress(_REPORT_EVERY)
    progress(len(stream) % _REPORT_EVERY)

    uses, unbuilt = np.bincount(stream.ids, minlength=len(stream.names)), Counter[str]()
    for key, reason in reasons.items():
        unbuilt[reason] += int(uses[key])
    if unbuilt.total() == len(stream):
        raise InputError(
            f"{stream.name}: no key can be rebuilt ({unbuilt.most_common(1)[0][0]}). Use --simulate"
        )
    stats = cache.stats()
    return make_row(
        stream,
        setup,
        missed,
        creation,
        mode="live",
        evictions=stats.evictions,
        bookkeeping_seconds=bookkeeping,
        peak_entries=peak,
        peak_nbytes=stats.peak_nbytes,
        total_seconds=float(latency.sum()),
        p50_seconds=float(np.percentile(latency, 50)),
        p99_seconds=float(np.percentile(latency, 99)),
        peak_rss_bytes=peak_rss(),
        unbuilt_lookups=unbuilt.total(),
        unbuilt=dict(unbuilt),
    )


def peak_rss() -> int:
    """Return this process's peak. `getrusage` would include that of the parent which forked it."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) << 10
    return psutil.Process().memory_info().rss


def _work(pipe: Connection, stream: Stream, setup: Setup, device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and ends this.
    try:
        pipe.send(replay(stream, setup, device, pipe.send))
    except Exception as error:
        pipe.send(error)


def run(stream: Stream, setup: Setup, device: str, progress: Progress) -> Row:
    """Replay in a fresh process, so that no policy inherits another's heap or peak RSS."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(theirs, stream, setup, device))
    worker.start()
    theirs.close()
    try:
        while isinstance(message := ours.recv(), int):
            progress(message)
    except EOFError:
        worker.join()
        raise InputError(
            f"{stream.name}: the replay under {setup.label} ended with status {worker.exitcode}. "
            "Use --simulate, which runs no kernel"
        ) from None
    finally:
        worker.kill()
        worker.join()
    if isinstance(message, Exception):
        raise message
    assert isinstance(message, Row)
    return message
