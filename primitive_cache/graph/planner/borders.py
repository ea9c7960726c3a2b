"""What lies past the true extent of a map that is rounded up to a bucket.

It never reaches a true output, but for the border that a padded window reads. That is filled before
each such window. Winograd's convolution mixes what it reads, so all past the extent is filled for
it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.errors import RefusalError
from primitive_cache.graph.analysis import nan_checks
from primitive_cache.graph.planner.binder import Call
from primitive_cache.ir.tensors import Dims, Tensor

Addresses = Sequence[int]
_ALL = slice(None)


def fill(extent: Dims, depth: Dims, value: float, whole: Tensor, at: Addresses, _: Call) -> None:
    array = array_at(at, whole)
    for axis, (size, more) in enumerate(zip(extent, depth, strict=True), 2):
        if more and size < array.shape[axis]:
            array[(_ALL,) * axis + (slice(size, size + more),)] = value


def enforce(check: nan_checks.Check, extent: Dims, whole: Tensor, at: Addresses, _: Call) -> None:
    """Whole maps are faster to scan. If they are within bounds, so are their true parts."""
    array = array_at(at, whole)
    with suppress(RefusalError):
        return nan_checks.enforce(check, array)
    return nan_checks.enforce(check, array[_ALL, _ALL, *map(slice, extent)])
