"""Run a 3x3 convolution by Winograd's method, in regions whose values stay in the CPU's caches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from math import isqrt, prod
from typing import Any

import numpy as np

from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.lowering import avx2
from primitive_cache.graph.assembly import PRODUCTS_PER_MICROSECOND, Assembly, in_slots
from primitive_cache.ir import winograd
from primitive_cache.ir.descriptors import Convolution, FromPoints, PointProducts, ToPoints
from primitive_cache.ir.tensors import OUTPUT, Dims, Tensor

_LEAST_BIAS = 1e-5  # Over the norm of its filter, which is the result's scale for inputs near 1.
_REGION_BYTES = 2 << 20
_TALL = 4  # Rows of patches for each column. They lengthen the products of a transform across.
_FEWEST_PATCHES = 128  # Per region, since each region reads all weights again.
# The multiplications from which it saves more than its steps cost, and than their creation too.
_FEWEST_PRODUCTS, _FEWEST_FOR_ONE_CALL = 6e6, 3e8
_MOST_SHARE = 0.6  # The most multiplications that it may need, as a share of the plain method's.
# A wide layer with few patches only reads its weights, which a matrix product does best.
_WIDE, _FEW_PATCHES, _FEW_WITH_AVX2 = 256 * 256, 8, 24
# A transform across takes a small product for each column of patches. Many of those pay only for
# more than this, in rows of patches times the weights for one point.
_MANY_COLUMNS, _SHORT_ROW = 32, 32 << 10


def hides_rounding(weight: Any, bias: Any) -> bool:
    """Whether no output is 0 or tiny where the input is 0.

    The plain convolution gives exactly the bias there, and Winograd's adds the rounding errors of
    the whole patch. A model may test such a result for 0, or normalize it.
    """
    if bias is None:
        return False
    rows = weight.reshape(len(weight), -1)
    return bool((np.abs(bias) >= _LEAST_BIAS * np.sqrt(np.einsum("oi,oi->o", rows, rows))).all())


def pays(a: Assembly, d: Convolution, patch: Dims) -> bool:
    """Whether Winograd's method is faster here. If only in an exact plan, count the loss."""
    (count, _, height, width), channels = d.dst.shape, prod(d.weight.shape[:2])
    rows, columns = -(-height // patch[0]), -(-width // patch[1])
    # The plain convolution skips the padding, which is much of a thin map.
    taps = prod(3 * n - 2 * pad for n, pad in zip((height, width), d.window.before, strict=True))
    products, points = count * taps * channels, rows * columns * (patch[0] + 2) * (patch[1] + 2)
    is_wider = avx2.takes_points(library.load(), d.weight)
    is_few = count * rows * columns <= (_FEW_WITH_AVX2 if is_wider else _FEW_PATCHES)
    is_streaming = is_few and channels >= _WIDE and min(height, width) > 1
    if not is_streaming and (products < _FEWEST_PRODUCTS or points > _MOST_SHARE * taps):
        return False
    if columns > _MANY_COLUMNS and rows * channels <= _SHORT_ROW:
        return False
    if a.is_exact or products >= _FEWEST_FOR_ONE_CALL:
        return True
    a.loss += (1 - winograd.SHARE_OF_TIME) * products / PRODUCTS_PER_MICROSECOND
    return False


def convolve(
    a: Assembly,
    d: Convolution,
    patch: Dims,
    src: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dst: Tensor,
) -> None:
    """The maps are dense and channels-last. `dst` holds the residual, if `d` has one."""
    a.patched += 1
    weight = weight.like(weight.shape[:2])  # Once packed, it is such a matrix for each point.
    points, after = (patch[0] + 2, patch[1] + 2), d.epilogue
    most = max(_REGION_BYTES // (4 * prod(points) * max(weight.shape)), _FEWEST_PATCHES)
    for read, written, before in _regions(src, dst, patch, d.window.before, most):
        counts = _counts(written, patch)
        patches = written.shape[0] * prod(counts)
        values = a.temporary(src.like((*points, patches, src.shape[1])))
        a.add(ToPoints(_result(values), _alone(read), patch, counts, before), [read], values)
        sums = a.temporary(src.like((*points, patches, dst.shape[1])))
        factors = values, weight, bias
        a.add(PointProducts(_result(sums), *in_slots(factors)), factors, sums)
        ends = _result(_alone(written)), Tensor(*sums[:3])
        a.add(FromPoints(*ends, after.residual is not None, after.activation), [sums], written)


def _counts(maps: Tensor, patch: Dims) -> Dims:
    return tuple(-(-size // step) for size, step in zip(maps.shape[2:], patch, strict=True))


def _regions(
    src: Tensor, dst: Tensor, patch: Dims, padding: Dims, most: int
) -> Iterator[tuple[Tensor, Tensor, Dims]]:
    """Yield regions of at most so many patches: what each reads and writes, and its padding."""
    rows, columns = _counts(dst, patch)
    down = _evenly(rows, max(most // columns, isqrt(most * _TALL)))
    across = _evenly(columns, most // down)
    lengths = _evenly(dst.shape[0], most // (rows * columns)), down * patch[0], across * patch[1]
    sizes = dst.shape[0], *dst.shape[2:]
    for first, *starts in itertools.product(*map(range, (0, 0, 0), sizes, lengths)):
        read, written = (t.narrow(0, first, min(lengths[0], sizes[0] - first)) for t in (src, dst))
        before = []
        for axis, start, length, pad in zip((2, 3), starts, lengths[1:], padding, strict=True):
            written = written.narrow(axis, start, min(length, dst.shape[axis] - start))
            begin, end = max(start - pad, 0), start - pad + written.shape[axis] + 2
            read = read.narrow(axis, begin, min(end, src.shape[axis]) - begin)
            before.append(begin - start + pad)
        yield read, written, tuple(before)


def _evenly(size: int, most: int) -> int:
    """Return the length of the fewest equal parts that are no longer than `most`, or else 1."""
    return -(-size // -(-size // max(most, 1)))


def _alone(region: Tensor) -> Tensor:
    """Return a region at the start of its slot. So its plans serve it anywhere in such maps."""
    pitch = region.strides[2]
    return Tensor(region.shape, (region.shape[2] * pitch, 1, pitch, region.shape[1]), region.dtype)


def _result(tensor: Tensor) -> Tensor:
    return Tensor(*tensor[:3], OUTPUT)
