"""Simulate streams x policies x sizes, on local processes or a Dask cluster."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from primitive_cache.bench import workers
from primitive_cache.bench.results import BELADY, OFF, UNBOUNDED, Row, Setup
from primitive_cache.bench.simulation import simulator
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.caching.ledger import Size
from primitive_cache.errors import InputError

_WORTH_PROCESSES = 1_000_000  # Fewer lookups in all are done before more processes have started.
_CONNECT_SECONDS = 10


def setups(
    policies: Sequence[str], sizes: Sequence[Size], limits: Sequence[int | None], belady: bool
) -> list[Setup]:
    """Return every combination, and the rows that stand beside them."""
    chosen = [Setup(OFF, 0)]
    for max_bytes in dict.fromkeys(limits):
        for size in dict.fromkeys(sizes):
            chosen += [Setup(policy, size, max_bytes) for policy in policies]
            # With entries of unequal size under a byte limit, the rule is not the optimum.
            if belady and max_bytes is None and isinstance(size, int) and size > 0:
                chosen.append(Setup(BELADY, size))
    return [*chosen, Setup(UNBOUNDED, -1)]


@contextmanager
def executor(scheduler: str | None, lookups: int) -> Iterator[Executor]:
    if scheduler is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        count = min(cores or 1, lookups // _WORTH_PROCESSES + 1)
        pool = workers.pool(count, workers.quick()) if count > 1 else ThreadPoolExecutor(1)
        try:
            yield pool
        except BrokenExecutor:
            raise InputError(
                "a worker was killed, perhaps for lack of memory: try --limit"
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError('--scheduler needs Dask: pip install ".[dask]"') from None
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler {scheduler}: cannot connect ({error})") from None
    with client:
        yield client.get_executor(pure=False)  # type: ignore[no-untyped-call]


def run(
    streams: Sequence[Stream],
    setups: Sequence[Setup],
    scheduler: str | None = None,
    progress: Callable[[int], object] = lambda lookups: None,
) -> list[Row]:
    """Return a row for each stream and setup, in that order. Workers need none of the files."""
    bare = [replace(stream, names=[], kernels=None, missed=None, rss=[]) for stream in streams]
    rows = []
    with executor(scheduler, sum(map(len, streams)) * len(setups)) as pool:
        futures = [pool.submit(simulator.run, s, setup) for s in bare for setup in setups]
        for future in futures:
            rows.append(future.result())
            progress(rows[-1].lookups)
    return rows
