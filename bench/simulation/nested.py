"""oneDNN's cache with its nested primitives, which take places that no line of a log shows."""

from __future__ import annotations

from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

from primitive_cache.bench.simulation.distances import reuse_distances
from primitive_cache.bench.streams.stream import Ints, Stream, families_of

Marks = NDArray[np.bool_]
_CHUNK = 1 << 16


def nesting(stream: Stream) -> Marks:
    """Return for each key whether its creation puts a second primitive into oneDNN's cache."""
    marks = np.zeros(stream.key_count, bool)
    for (kind, implementation, _), members in families_of(stream.names, len(marks)).items():
        marks[members] = kind == "deconvolution" or (
            kind == "inner_product" and "matmul" in implementation
        )
    return marks


def worst_distances(ids: Ints, marks: Marks) -> Ints:
    """Return reuse distances as if each lookup also touched its nested primitive.

    Only a miss does. But on a loop one miss brings on the next, so a safe size must allow for all.
    """
    counts = 1 + marks[ids].astype(np.int8)
    starts = np.cumsum(counts, dtype=np.int32) - counts
    padded = np.repeat(ids, counts)
    padded[starts[counts > 1] + 1] += len(marks)
    distances: Ints = reuse_distances(padded)[starts]
    return distances


def misses(ids: Ints, marks: Marks, capacity: int) -> Marks:
    """Return for each lookup whether LRU misses it."""
    held: OrderedDict[int, None] = OrderedDict()
    missed, nests = bytearray(len(ids)), marks.tobytes()
    for start in range(0, len(ids), _CHUNK):
        for at, key in enumerate(ids[start : start + _CHUNK].tolist(), start):
            if key in held:
                held.move_to_end(key)
                continue
            missed[at], held[key] = True, None
            if nests[key]:
                held[~key] = held.pop(~key, None)
            while len(held) > capacity:
                held.popitem(False)
    return np.frombuffer(missed, bool)
