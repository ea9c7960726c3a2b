"""Run a 3x3 convolution by Winograd's method, in regions whose values stay in the CPU's caches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from math import isqrt, prod

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.backend import compile_exact
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.lowering import avx2
from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.graph.planner.binder import WORKSPACE, Binder, bare
from primitive_cache.ir.activations import Activation
from primitive_cache.ir.descriptors import Descriptor, FromPoints, PointProducts, ToPoints
from primitive_cache.ir.tensors import OUTPUT, Dims, Tensor

_REGION_BYTES = 2 << 20
_TALL = 4  # Rows of patches for each column. They lengthen the products of a transform across.
_FEWEST_PATCHES = 128  # Per region, since each region reads all weights again.
_FEWEST_PRODUCTS = 6_000_000  # From so many multiplications on, it saves more than its steps cost.
_MOST_PERCENT = 60  # The most multiplications that it may need, in percent of the plain method's.
# A wide layer with few patches only reads its weights, which a matrix product does best.
_WIDE, _FEW_PATCHES, _FEW_WITH_AVX2 = 256 * 256, 8, 24
# A transform across takes a small product for each column of patches. Many of those pay only for
# more than this, in rows of patches times the weights for one point.
_MANY_COLUMNS, _SHORT_ROW = 32, 32 << 10


def pays(dst: Tensor, weight: Tensor, padding: Dims, patch: Dims) -> bool:
    """Whether Winograd's method is faster here."""
    (count, _, height, width), channels = dst.shape, prod(weight.shape[:2])
    rows, columns = -(-height // patch[0]), -(-width // patch[1])
    # The plain convolution skips the padding, which is much of a thin map.
    taps = prod(3 * n - 2 * pad for n, pad in zip((height, width), padding, strict=True))
    products, points = count * taps * channels, rows * columns * (patch[0] + 2) * (patch[1] + 2)
    is_wider = avx2.takes_points(library.load(), weight)
    is_few = count * rows * columns <= (_FEW_WITH_AVX2 if is_wider else _FEW_PATCHES)
    is_streaming = is_few and channels >= _WIDE and min(height, width) > 1
    if not is_streaming and (products < _FEWEST_PRODUCTS or 100 * points > _MOST_PERCENT * taps):
        return False
    return columns <= _MANY_COLUMNS or rows * channels > _SHORT_ROW


def convolve(
    b: Binder,
    patch: Dims,
    padding: Dims,
    activation: Activation | None,
    is_added: bool,
    *tensors: Tensor,
) -> list[Piece]:
    """The maps are dense and channels-last. With `is_added`, the last holds a residual."""
    src, weight, bias, dst = tensors
    b.patched += b.uses
    weight = weight.like(weight.shape[:2])  # Once packed, it is such a matrix for each point.
    points, pieces = (patch[0] + 2, patch[1] + 2), list[Piece]()
    most = max(_REGION_BYTES // (4 * prod(points) * max(weight.shape)), _FEWEST_PATCHES)

    def add(d: Descriptor, *operands: Tensor) -> None:
        plan = b.part(d, partial(compile_exact, d, d.dst, b.supply))
        pieces.append(b.piece(plan, operands))

    for read, written, before in _regions(src, dst, patch, padding, most):
        counts = _counts(written, patch)
        patches, space = written.shape[0] * prod(counts), Tensor((), (), src.dtype, WORKSPACE)
        values = space.like((*points, patches, src.shape[1]))
        sums = space.like((*points, patches, dst.shape[1]))._replace(
            offset=values.size + -values.size % 16
        )
        b.reserve(sums.offset * sums.itemsize + sums.nbytes)
        b.spend(costs.of_products(weight.size * sums.size // dst.shape[1]))
        add(ToPoints(_result(values), _alone(read), patch, counts, before), read, values)
        add(PointProducts(*bare((values, weight, bias, sums))), values, weight, bias, sums)
        ends = _result(_alone(written)), Tensor(*sums[:3])
        add(FromPoints(*ends, is_added, activation), sums, written)
    return pieces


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
