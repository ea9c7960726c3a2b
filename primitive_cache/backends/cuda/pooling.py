"""Pooling: a small window in one launch, and large or uneven ones axis by axis."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from primitive_cache.backends.cuda.program import Program, float_word, packets
from primitive_cache.backends.cuda.windows import slide
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.tensors import Tensor, channels_last
from primitive_cache.ir.windows import shrinking_first

_SMALL_WINDOW = 256  # One float32 sum of this many values is exact enough.
_SHORTEST_PART = 64
_ENOUGH_THREADS = 1 << 18  # To fill a large GPU.


class _Boxes(NamedTuple):
    """Where the boxes lie along one axis, as `boxes.cu` takes it."""

    step: int
    reach: int
    unit: int = 1
    before: int = 0


def _pool_axis(
    p: Program, mode: str, src: Tensor, dst: Tensor, boxes: _Boxes, divisor: int = 1
) -> None:
    """Pool the middle of three axes. Few long boxes are cut into parts, which are pooled again."""
    outer, count, inner = dst.shape
    longest = min(boxes.reach // boxes.unit, src.shape[1])
    wanted = _ENOUGH_THREADS // (outer * count * packets(inner, src))
    parts = max(min(wanted, longest // _SHORTEST_PART), 1)
    pooled = dst if parts == 1 else p.partial((outer, count * parts, inner))
    threads = outer * count * parts * packets(inner, src, pooled)
    words = threads, src.shape[1], count, parts, inner, *boxes, float_word(divisor)
    p.launch("boxes", threads, (pooled, src), words, MODE=mode)
    if parts > 1:
        _pool_axis(p, "MAX" if mode == "MAX" else "SUM", pooled, dst, _Boxes(parts, parts))


def _by_axes(
    p: Program, mode: str, src: Tensor, dst: Tensor, boxes: dict[int, _Boxes], divisor: int = 1
) -> None:
    order, axes = dst.order, [axis for axis in shrinking_first(src, dst) if axis in boxes]
    src = p.source(src, order)
    for axis in axes:
        is_last, inner = axis == axes[-1], src.strides[axis]
        shape = src.narrow(axis, 0, dst.shape[axis]).shape
        pooled = p.target(dst, order) if is_last else p.partial(shape, order)
        outer = src.size // src.shape[axis] // inner
        before, after = (t.like((outer, t.shape[axis], inner)) for t in (src, pooled))
        _pool_axis(p, mode, before, after, boxes[axis], divisor if is_last else 1)
        src = pooled


def pooling(p: Program, d: ds.Pooling) -> None:
    mode, divisor = ("SUM", d.divisor) if d.divisor else (d.kind.upper(), 1)
    window, counts = d.window, d.dst.shape[2:]
    if prod(window.kernel) <= _SMALL_WINDOW or max(window.dilation) > 1:  # Only maxima are dilated.
        order = channels_last(d.src.ndim)
        tensors = p.target(d.dst, order), p.source(d.src, order), None
        positions = range(d.dst.size // d.dst.shape[1])
        slide(p, mode, window, tensors, counts, positions, divisor=divisor)
        return
    axes = enumerate(zip(window.stride, window.kernel, window.before, strict=True), start=2)
    boxes = {
        axis: _Boxes(stride, kernel, before=before)
        for axis, (stride, kernel, before) in axes
        if kernel > 1 or d.src.shape[axis] != d.dst.shape[axis]
    }
    _by_axes(p, mode, d.src, d.dst, boxes, divisor)


def adaptive(p: Program, d: ds.AdaptivePooling) -> None:
    axes = enumerate(zip(d.src.shape, d.dst.shape, strict=True))
    boxes = {axis: _Boxes(size, size, count) for axis, (size, count) in axes if size != count}
    _by_axes(p, "AVG_INSIDE", d.src, d.dst, boxes)


def are_columns(d: ds.Reduce) -> bool:
    """Whether the reduced axes are neighbours in memory, with others inside them."""
    if not d.axes or not d.src.is_dense(d.src.order):
        return False
    inner = d.src.strides[d.axes[-1]]
    outermost = d.src.strides[d.axes[0]] * d.src.shape[d.axes[0]]
    return inner > 1 and outermost == inner * d.src.size // d.dst.size


def columns(p: Program, d: ds.Reduce) -> None:
    """A column is one box, so it needs no transposed copy."""
    length, inner = d.src.size // d.dst.size, d.src.strides[d.axes[-1]]
    outer = d.dst.size // inner
    src, dst = d.src.like((outer, length, inner)), p.target(d.dst, d.src.order)
    mode, divisor = "MAX" if d.kind == "max" else "SUM", length if d.kind == "mean" else 1
    _pool_axis(p, mode, src, dst.like((outer, 1, inner)), _Boxes(length, length), divisor)
