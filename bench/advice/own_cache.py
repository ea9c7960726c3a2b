"""A recording of our own cache, which need not be an LRU of any size."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from primitive_cache.bench.advice.capacity import Lru, Outcome
from primitive_cache.bench.results import Setup
from primitive_cache.bench.simulation import simulator
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.caching.events import Bounds
from primitive_cache.policies import registry

_WORTH_A_CHANGE = 0.05  # Of the creation time.
_HEADROOM = 1.25


def described(bounds: Bounds) -> dict[str, Any]:
    size = "auto" if bounds.is_auto else bounds.size
    return {"policy": bounds.policy, "size": size, "max_bytes": bounds.max_bytes}


def recorded(stream: Stream, lru: Lru, fitting: Outcome | None) -> tuple[Outcome, bool]:
    """Return the run's own counts, and whether its size is known.

    A recording may not state it. It is then that of the `fitting` LRU, or of the nearest.
    """
    assert stream.missed is not None
    misses = int(stream.missed.sum())
    size = fitting.capacity if fitting else int(np.argmin(abs(lru.curve.misses - misses)))
    outcome = lru.outcome(stream.bounds.size if stream.bounds else size)
    seconds = float(stream.costs.sum(where=stream.missed))
    return replace(outcome, misses=misses, creation_seconds=seconds), bool(stream.bounds or fitting)


def advised(stream: Stream, bounds: Bounds, lru: Outcome) -> tuple[Outcome, dict[str, str]]:
    """Return what the run's policy does at LRU's capacity, and what else must be set for that."""
    changes = {}
    if not bounds.size:
        changes["PRIMITIVE_CACHE_ENABLED"] = "1"
    if bounds.max_bytes and bounds.max_bytes < lru.nbytes:
        changes["PRIMITIVE_CACHE_MAX_BYTES"] = f"{math.ceil(_HEADROOM * lru.nbytes / 2**20)}MiB"
    if bounds.policy not in registry.BUILT_IN:  # Opening a recording must run no code.
        return lru, changes
    row = simulator.run(stream, Setup(bounds.policy, lru.capacity))
    if bounds.policy != registry.DEFAULT:
        other = simulator.run(stream, Setup(registry.DEFAULT, lru.capacity))
        if other.creation_seconds < (1 - _WORTH_A_CHANGE) * row.creation_seconds:
            row, changes["PRIMITIVE_CACHE_POLICY"] = other, registry.DEFAULT
    return replace(lru, misses=row.misses, creation_seconds=row.creation_seconds), changes
