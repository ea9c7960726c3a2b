"""Replay a stream on the live cache's own ledger and policies, with costs from the stream."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache.bench.results import BELADY, OFF, TIMELINE_BINS, UNBOUNDED, Row, Setup
from primitive_cache.bench.simulation.distances import previous_uses
from primitive_cache.bench.streams import catalog
from primitive_cache.bench.streams.stream import Floats, Stream
from primitive_cache.caching.ledger import BATCH, Ledger, Size, checked_max_bytes, checked_size
from primitive_cache.policies import Entry, Policy
from primitive_cache.policies.helpers.heap import Heap

_CHUNK = 1 << 16


def simulate(
    stream: str | os.PathLike[str] | Iterable[Hashable],
    *,
    policy: str | Policy,
    size: Size,
    max_bytes: int | str | None = None,
) -> dict[str, Any]:
    """Simulate a policy on a bundled stream, a file, or keys. Return a row of `bench --json`."""
    setup = Setup(policy, checked_size(size), checked_max_bytes(max_bytes))
    _check_reference(setup)
    if isinstance(stream, str | os.PathLike):
        loaded = catalog.load(stream)
    elif isinstance(stream, Iterable) and not isinstance(stream, bytes):
        loaded = catalog.of_keys(stream)
    else:
        raise TypeError(f"stream must be a name, a path or keys, not {type(stream).__name__}")
    return run(loaded, setup).as_dict()


def _check_reference(setup: Setup) -> None:
    """The rows that stand beside the policies are what their names say under some bounds only."""
    policy, size, max_bytes = setup
    if policy == OFF and size != 0:
        raise ValueError(f"policy 'off' needs size=0, not {size!r}")
    if policy == UNBOUNDED and (size != -1 or max_bytes is not None):
        raise ValueError("policy 'unbounded' needs size=-1, and no max_bytes")
    if policy == BELADY and (size in ("auto", 0) or max_bytes is not None):
        raise ValueError("policy 'belady' needs a fixed size other than 0, and no max_bytes")


def _numbered(values: NDArray[Any]) -> Iterator[enumerate[Any]]:
    return (
        enumerate(values[at : at + _CHUNK].tolist(), at) for at in range(0, len(values), _CHUNK)
    )


def run(stream: Stream, setup: Setup) -> Row:
    if setup.policy == BELADY:
        return _belady(stream, setup)
    ledger = Ledger(**setup.arguments)
    cached: dict[Any, Entry] = {}
    missed = bytearray(len(stream))
    pending, dropped = ledger.pending, ledger.dropped
    cost_at, nbytes_at = stream.costs.item, stream.nbytes.item
    peak, start = 0, perf_counter()
    for chunk in _numbered(stream.ids):
        for position, key in chunk:
            entry = cached.get(key)
            if entry is None:
                missed[position] = True
                entry = Entry(key, cost_at(position), nbytes_at(position))
                if ledger.admit(entry):
                    cached[key] = entry
                    peak = max(peak, len(ledger.entries))
            else:
                pending.append(entry)
                if len(pending) < BATCH:
                    continue
                ledger.flush()
            while dropped:
                del cached[dropped.pop().key]
    return make_row(
        stream,
        setup,
        np.frombuffer(missed, bool),
        stream.costs,
        mode="simulated",
        evictions=ledger.evictions,
        bookkeeping_seconds=perf_counter() - start,
        peak_entries=peak,
        peak_nbytes=ledger.peak_nbytes,
    )


def _belady(stream: Stream, setup: Setup) -> Row:
    """Evict what is needed last: the fewest misses possible, which is not the least time."""
    assert isinstance(setup.size, int)
    previous = previous_uses(stream.ids)
    following = np.full(len(stream), len(stream))
    following[previous[previous >= 0]] = np.flatnonzero(previous >= 0)
    missed = np.zeros(len(stream), bool)
    heap: Heap[int] = Heap()
    evictions = 0
    for chunk in _numbered(stream.ids):
        for position, key in chunk:
            if key not in heap:
                missed[position] = True
                if len(heap) == setup.size:
                    heap.pop()
                    evictions += 1
            heap.put(key, -following.item(position))
    return make_row(
        stream,
        setup,
        missed,
        stream.costs,
        mode="simulated",
        evictions=evictions,
        bookkeeping_seconds=None,
        peak_entries=len(heap),
        peak_nbytes=None,
    )


def make_row(
    stream: Stream, setup: Setup, missed: NDArray[np.bool_], costs: Floats, **rest: Any
) -> Row:
    misses = np.flatnonzero(missed)
    again = previous_uses(stream.ids[misses]) >= 0
    bins = min(TIMELINE_BINS, len(stream))
    return Row(
        stream=stream.name,
        policy=setup.label,
        size=setup.size,
        max_bytes=setup.max_bytes,
        lookups=len(stream),
        distinct=stream.distinct,
        hits=len(stream) - len(misses),
        misses=len(misses),
        creation_seconds=float(costs[misses].sum()),
        avoidable_seconds=float(costs[misses[again]].sum()),
        _timeline=np.bincount(misses * bins // len(stream), minlength=bins).tolist(),
        **rest,
    )
