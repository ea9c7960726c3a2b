"""Estimates of time, in microseconds. They decide which primitives are worth creating."""

from __future__ import annotations

from primitive_cache.ir.tiles import COARSE_BITS

#: Creating a primitive, on average and by kind.
CREATION, LIGHT_CREATION, CONVOLUTION = 400, 120, 1200
#: Finding one for a schedule, and making the memory objects of its steps.
BINDING = 100
#: Running one, apart from its work.
STEP = 5
#: Reading a layer's weights once more takes as long as this many rows.
ROWS_PER_PASS = 8
_PRODUCTS_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 70_000, 10_000
# With n tiles in each of about 4 doublings, creation costs 4n * CREATION, and padding wastes about
# 1/(8n) of the work. Their sum is least where the work is 32 * n * n creations.
_WORK_FOR_ONE_TILE = 32 * CREATION
_MOST_BITS = 3  # Another saves under 2% of the time, and its tiles keep coming for long.


def of_products(count: float) -> float:
    return count / _PRODUCTS_PER_MICROSECOND


def of_bytes(count: float) -> float:
    return count / _BYTES_PER_MICROSECOND


def bits_of_buckets(ratio: float) -> int:
    """Return the bits of a bucket's sides, given a call's work over the time to create one."""
    return COARSE_BITS + (ratio > 1.5) + (ratio > 6)


def bits_for(work: float) -> int:
    """Return the bits of tiles' sizes that so much work has earned. Each doubles their number."""
    return min((int(work / _WORK_FOR_ONE_TILE).bit_length() + 1) // 2 or 1, _MOST_BITS)
