"""Run a 3x3 convolution by Winograd's method, in bands whose values stay in the CPU's caches."""

from __future__ import annotations

from math import prod

from primitive_cache.graph.assembly import PRODUCTS_PER_MICROSECOND, Assembly, in_slots
from primitive_cache.ir import winograd
from primitive_cache.ir.descriptors import Convolution, FromPoints, PointProducts, ToPoints
from primitive_cache.ir.tensors import OUTPUT, Dims, Tensor, channels_last

_BAND_BYTES = 4 << 20
_FEWEST_PATCHES = 128  # In a band, since each reads all weights.
# The multiplications from which it saves more than its steps cost, and than their creation too.
_FEWEST_PRODUCTS, _FEWEST_FOR_ONE_CALL = 6e6, 3e8
_MOST_SHARE = 0.6  # Of the plain convolution's multiplications.
# A wide layer with few patches only reads its weights, which a matrix product does best.
_WIDE, _FEW_PATCHES = 256 * 256, 8
# A transform across takes a small product for each column of patches. That needs this much behind
# it, in rows of patches times the weights for one point.
_LONG_ROW = 32 << 10


def pays(a: Assembly, d: Convolution, patch: Dims) -> bool:
    """If it would pay only in an exact plan, count what is lost until then."""
    (count, _, height, width), channels = d.dst.shape, prod(d.weight.shape[:2])
    rows, columns = -(-height // patch[0]), -(-width // patch[1])
    # The plain convolution skips the padding, which is much of a thin map.
    taps = prod(3 * n - 2 * pad for n, pad in zip((height, width), d.window.before, strict=True))
    products, points = count * taps * channels, rows * columns * (patch[0] + 2) * (patch[1] + 2)
    is_streaming = count * rows * columns <= _FEW_PATCHES and channels >= _WIDE
    if not is_streaming and (products < _FEWEST_PRODUCTS or points > _MOST_SHARE * taps):
        return False
    if columns > _FEW_PATCHES and rows * channels < _LONG_ROW:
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
    weight = weight.like(weight.shape[:2])  # Once packed, it is such a matrix for each point.
    count, outputs, height, width = dst.shape
    rows, columns = -(-height // patch[0]), -(-width // patch[1])
    points, (top, left) = (patch[0] + 2, patch[1] + 2), d.window.before
    most = max(_BAND_BYTES // (4 * prod(points) * max(weight.shape)), _FEWEST_PATCHES)
    images = _evenly(count, most // (rows * columns))
    band = _evenly(rows, max(most // columns, _LONG_ROW // weight.size))
    after = d.epilogue.residual is not None, d.epilogue.activation
    for first in range(0, count, images):
        source, target = (t.narrow(0, first, min(images, count - first)) for t in (src, dst))
        for start in range(0, height, band * patch[0]):
            length = min(band * patch[0], height - start)
            begin, end = max(start - top, 0), min(start - top + length + 2, src.shape[2])
            read, written = source.narrow(2, begin, end - begin), target.narrow(2, start, length)
            counts = -(-length // patch[0]), columns
            patches = written.shape[0] * prod(counts)
            values = a.temporary(src.like((*points, patches, src.shape[1])))
            before = begin - start + top, left
            a.add(ToPoints(_result(values), _alone(read), patch, counts, before), [read], values)
            sums, factors = (
                a.temporary(src.like((*points, patches, outputs))),
                (values, weight, bias),
            )
            product = PointProducts(_result(sums), *in_slots(factors))
            a.add(product, factors, sums)
            a.add(FromPoints(_result(_alone(written)), Tensor(*sums[:3]), *after), [sums], written)


def _evenly(size: int, most: int) -> int:
    """Return the length of the fewest equal parts that are no longer than `most`, or else 1."""
    return -(-size // -(-size // max(most, 1)))


def _alone(maps: Tensor) -> Tensor:
    """Return a band as a dense tensor, which it is. So its plans serve maps of any height."""
    return Tensor(*maps.like(maps.shape, channels_last(4))[:3])


def _result(tensor: Tensor) -> Tensor:
    return Tensor(*tensor[:3], OUTPUT)
