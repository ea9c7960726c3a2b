"""LRU at every size from one pass over reuse distances."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from primitive_cache.bench.streams.stream import Floats, Ints

NEVER = np.iinfo(np.int32).max


def previous_uses(ids: Ints) -> Ints:
    """Return for each lookup the position of its key's previous one, or -1."""
    order = np.argsort(ids, kind="stable").astype(np.int32)
    previous = np.full(len(ids), -1, np.int32)
    ordered = ids[order]
    same = ordered[1:] == ordered[:-1]
    previous[order[1:][same]] = order[:-1][same]
    return previous


def reuse_distances(ids: Ints) -> Ints:
    """Return for each lookup how many other keys came since its key's previous use, or NEVER.

    LRU hits exactly where that is below its size (Mattson et al., 1970). The distance is the
    number of lookups in between, less the reuses that lie wholly in between. Those are the
    earlier lookups with a later previous use, which a radix partition counts for all at once.
    """
    previous = previous_uses(ids)
    position = np.flatnonzero(previous >= 0).astype(np.int32)
    values = previous[position]
    del previous
    distance = position - values - 1
    for bit in reversed(range(len(ids).bit_length())):
        # Items that agree on all higher bits are adjacent here, and still in order of time.
        ones = (values >> bit) & 1
        before = np.cumsum(ones, dtype=np.int32)
        before -= ones
        prefix = values >> (bit + 1)
        starts = np.ones(len(values), bool)
        np.not_equal(prefix[1:], prefix[:-1], out=starts[1:])
        before -= np.maximum.accumulate(before * starts)
        is_one = ones.astype(bool)
        del ones, prefix
        distance -= before * ~is_one
        values, position, distance = (
            np.concatenate((a[~is_one], a[is_one])) for a in (values, position, distance)
        )
    distances = np.full(len(ids), NEVER, np.int32)
    distances[position] = distance
    return distances


class Curve(NamedTuple):
    """LRU's misses and creation time, by size. Every larger size gives the last items."""

    misses: Ints
    seconds: Floats

    @classmethod
    def of(cls, distances: Ints, costs: Floats) -> Curve:
        longest = int(distances.max(initial=-1, where=distances != NEVER)) + 1
        bins = np.minimum(distances, longest)
        return cls(*(np.bincount(bins, weights)[::-1].cumsum()[::-1] for weights in (None, costs)))

    def at(self, size: int) -> tuple[int, float]:
        index = -1 if size < 0 else min(size, len(self.misses) - 1)
        return int(self.misses[index]), float(self.seconds[index])
