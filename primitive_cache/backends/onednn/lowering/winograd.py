"""The steps of Winograd's convolution, as matrix products.

A transform multiplies a few long rows by a small matrix. oneDNN's GEMM does that at the speed of a
copy, on any strides, and takes its sizes when it runs. So a few primitives serve all maps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache.backends.onednn.binding.constants import RUNTIME_DIM_VAL, Arg, DataType
from primitive_cache.backends.onednn.binding.library import Library
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.binding.primitive_desc import SUM, PostOp, PrimitiveDesc
from primitive_cache.backends.onednn.lowering import avx2
from primitive_cache.backends.onednn.lowering.matmul import TYPICAL_ROWS
from primitive_cache.backends.onednn.lowering.pointwise import eltwise
from primitive_cache.backends.onednn.program import Kernel, Program, WeightLayout
from primitive_cache.backends.protocol import Packed, Packing
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir import winograd
from primitive_cache.ir.descriptors import Epilogue, FromPoints, PointProducts, ToPoints
from primitive_cache.ir.tensors import Dims, Tensor, dense_strides

_MANY_PRODUCTS = 100  # More short ones take longer than a copy that makes their rows long.
# A patch takes about so many multiplications for each value anyway, and the steps that one matrix
# saves are worth so many of a vector's.
_SHORT, _SPARE_PRODUCTS = 8, 100_000
_TURNED = 0, 3, 1, 2, 4


def to_points(p: Program, d: ToPoints) -> None:
    count, channels, _, width = d.src.shape
    down, rows = d.dst.shape[0], d.counts[0]
    half = p.temporary(d.src.like((count, down, rows, width * channels)))
    _spread(p, _lines(d.src), half, d.before[0])
    line, values = _across(p, half, d.dst, partial(p.source, order=_TURNED))
    _spread(p, line, values, d.before[1])


def from_points(p: Program, d: FromPoints) -> None:
    count, channels, height, width = d.dst.shape
    down = d.src.shape[0]
    half = p.temporary(d.dst.like((count, down, -(-height // (down - 2)), width * channels)))
    _gather(p, *_across(p, half, d.src, partial(p.target, order=_TURNED)))
    p.deliver()
    after = [*[SUM] * d.is_added, *([eltwise(d.activation)] if d.activation else [])]
    _gather(p, _lines(d.dst), half, after)


def _lines(maps: Tensor) -> Tensor:
    count, channels, height, width = maps.shape
    return maps.view((count, height, width * channels), (maps.strides[0], maps.strides[2], 1))


def _across(
    p: Program, half: Tensor, whole: Tensor, turn: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the line and the values of a transform across. `half` has had only the one down."""
    (count, down, rows, pitch), (_, across, patches, channels) = half.shape, whole.shape
    width, columns = pitch // channels, patches // (count * rows)
    line = half.like((count, down, rows, width, channels)).swap(0, 1)
    if down * count * rows * (1 if _is_short(p, line) else columns) > _MANY_PRODUCTS:
        row = count * rows * channels
        return turn(line).like((down, width, row)), whole.like((down, across, columns, row))
    values = whole.like((down, across, columns, count, rows, channels))
    return line, values.permute((0, 3, 4, 1, 2, 5))


def _is_short(p: Program, line: Tensor) -> bool:
    """Whether one matrix for all patches, mostly of zeros, costs less than several steps."""
    positions = line.shape[-2]
    return positions <= _SHORT or (positions - _SHORT) * line.size <= _SPARE_PRODUCTS * p.lib.lanes


def _spread(p: Program, line: Tensor, values: Tensor, before: int) -> None:
    """Transform a line, (..., positions, row), to its values, (..., points, patches, row)."""
    for part, src, dst in _runs(p, False, line, values, before):
        _multiply(p, part, src, dst)


def _gather(p: Program, line: Tensor, values: Tensor, after: Sequence[PostOp] = ()) -> None:
    """Transform values to their line."""
    for part, dst, src in _runs(p, True, line, values, 0):
        _multiply(p, part.T, src, dst, after)


@lru_cache(64)
def _matrix(step: int, is_back: bool, patches: int) -> NDArray[np.float32]:
    """Return a transform of so many patches at once, as (points * patches, positions)."""
    matrices = winograd.matrices(step)
    one = matrices.outputs.T if is_back else matrices.inputs
    whole = np.zeros((step + 2, patches, (patches - 1) * step + one.shape[1]), np.float32)
    for at in range(patches):
        whole[:, at, at * step : at * step + one.shape[1]] = one
    return whole.reshape((step + 2) * patches, -1)


def _runs(
    p: Program, is_back: bool, line: Tensor, values: Tensor, before: int
) -> Iterator[tuple[NDArray[Any], Tensor, Tensor]]:
    """Yield each stack of patches: its columns of the matrix, its part of the line, and its values.

    A patch at an end lacks the columns of the padding.
    """
    (points, patches), size, axis = values.shape[-3:-1], line.shape[-2], line.ndim - 2
    step, pitch = points - 2, line.strides[axis]
    if _is_short(p, line):
        shape = *values.shape[:axis], points * patches, values.shape[-1]
        merged = values.view(shape, values.strides[:axis] + values.strides[-2:])
        yield _matrix(step, is_back, patches)[:, before : before + size], line, merged
        return
    span = (matrix := _matrix(step, is_back, 1)).shape[1]
    # oneDNN takes no view that could overlap itself. So patches that overlap take turns, and one
    # that might reach into the next line stands alone.
    turns, runs = 1 + (span > step), defaultdict[Dims, list[int]](list)
    for at in range(patches):
        start, is_alone = at * step - before, (at // turns + 1) * turns > min(patches, size // step)
        runs[max(-start, 0), min(size - start, span), at % turns, is_alone].append(at)
    for (first, end, *_), run in runs.items():
        stack = line.narrow(axis, run[0] * step - before + first, 1).view(
            (*line.shape[:axis], len(run), end - first, line.shape[-1]),
            (*line.strides[:axis], turns * step * pitch, pitch, 1),
        )
        along = values.narrow(axis + 1, run[0], run[-1] + 1 - run[0]).step(axis + 1, turns)
        yield matrix[:, first:end], stack, along.swap(axis, axis + 1)


def _multiply(
    p: Program, matrix: NDArray[Any], src: Tensor, dst: Tensor, after: Sequence[PostOp] = ()
) -> None:
    keep = [axis for axis, n in enumerate(dst.shape) if n > 1 or axis >= dst.ndim - 2]
    src, dst = src.permute(keep), dst.permute(keep)
    left = p.constant(matrix, "float32")
    left = left.view(dst.shape[:-2] + left.shape, (0,) * (dst.ndim - 2) + left.strides)
    _add_gemm(p, left, src, dst, after)


def _add_gemm(
    p: Program, left: Tensor, right: Tensor, dst: Tensor, after: Sequence[PostOp]
) -> None:
    kernel = p.supply.part(("gemm", dst.ndim, *after), partial(_gemm, p.lib, dst.ndim, after))
    p.add_shared(kernel, {Arg.SRC: left, Arg.WEIGHTS: right, Arg.DST: dst})


def _gemm(lib: Library, ndim: int, after: Sequence[PostOp]) -> Kernel:
    sizes = (RUNTIME_DIM_VAL,) * ndim
    layout = MemoryDesc.strided(lib, Tensor(sizes, (*sizes[1:], 1), "float32"))
    desc = PrimitiveDesc(lib, "matmul", layout, layout, None, layout, post_ops=after)
    while not desc.implementation.startswith("gemm"):
        desc.next_implementation()
    return Kernel(desc)


class _FilterValues:
    """Packs a filter's values, which are (points, inputs, outputs)."""

    def __init__(self, patch: Dims, values: Packing) -> None:
        self.name, self.nbytes = f"{patch}{values.name}", values.nbytes
        self._patch, self._values = patch, values

    def pack(self, weight: NDArray[Any]) -> Packed:
        return self._values.pack(winograd.filter_values(weight, self._patch))


@lru_cache(64)
def _usual_layout(lib: Library, points: int, inputs: int, outputs: int) -> MemoryDesc:
    shapes = (points, TYPICAL_ROWS, inputs), (points, TYPICAL_ROWS, outputs)
    src, dst = (MemoryDesc.strided(lib, Tensor(s, dense_strides(s), "float32")) for s in shapes)
    weight = MemoryDesc.tagged(lib, (points, inputs, outputs), DataType.f32)
    return PrimitiveDesc(lib, "matmul", src, weight, None, dst).memory_desc(Arg.WEIGHTS)


def products(p: Program, d: PointProducts) -> None:
    down, across, rows, inputs = d.src.shape
    points, outputs = down * across, d.dst.shape[-1]
    src, dst = d.src.like((points, rows, inputs)), d.dst.like((points, rows, outputs))
    values, patch = d.weight.like((points, inputs, outputs)), (down - 2, across - 2)
    if avx2.takes_points(p.lib, d.weight):
        matrices = avx2.Matrices(p.lib, values.like((points * inputs, outputs)).swap(0, 1), points)
        each = avx2.Products(p, matrices, _FilterValues(patch, matrices))
        for at in range(points):
            read, written = (t.narrow(0, at, 1).like(t.shape[1:]) for t in (src, dst))
            each.add(read, written, Epilogue(None if at else d.bias), at)
        return
    layout = _usual_layout(p.lib, points, inputs, outputs)
    desc = PrimitiveDesc(p.lib, "matmul", p.layout(src), layout, None, p.layout(dst))
    if desc.is_reference:
        raise UnsupportedError("oneDNN has no fast product for these patches")
    weight = p.packed(values, layout, _FilterValues(patch, WeightLayout(p.lib, values, layout)))
    p.add(desc, {Arg.SRC: src, Arg.WEIGHTS: weight}, {Arg.DST: dst})
    if d.bias:
        ones = p.constant(np.ones((rows, 1)), "float32")
        _add_gemm(p, ones, d.bias.like((1, outputs)), dst.like((rows, outputs)), [SUM])
