"""Max, average and adaptive pooling. A large window is averaged axis by axis, to stay accurate."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.lowering import quirks
from primitive_cache.backends.onednn.lowering.pointwise import combine
from primitive_cache.backends.onednn.lowering.reduction import MOST_TERMS, add_up
from primitive_cache.backends.onednn.lowering.resampling import blend_axis
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir import windows
from primitive_cache.ir.descriptors import AdaptivePooling, Pooling
from primitive_cache.ir.taps import Tap
from primitive_cache.ir.tensors import Tensor, channels_last
from primitive_cache.ir.windows import Window

_ALGORITHMS = {
    "max": Alg.pooling_max,
    "avg": Alg.pooling_avg_include_padding,
    "avg_inside": Alg.pooling_avg_exclude_padding,
}
_MOST_OVERLAP = 4  # Long windows are summed one by one if they cover the input at most this often.


def pooling(p: Program, d: Pooling) -> None:
    kernel, order = d.window.kernel, channels_last(d.src.ndim)
    is_small = prod(kernel) <= MOST_TERMS
    overhangs = any(a > b for a, b in zip(d.window.after, d.window.before, strict=True))
    if d.kind == "avg":
        has_own_divisor = overhangs or d.divisor is not None
    else:
        has_own_divisor = quirks.has_costly_edge(d.window)  # oneDNN will see no padding there.
    if d.kind == "max" or (is_small and not has_own_divisor):
        _slide(p, d.kind, d.src, p.target(d.dst, order), d.window)
        return
    # First the means over whole windows, with zeros as padding. Then the right divisors.
    if is_small:
        tensor = _means(p, d.src, d.dst, d.window)
    else:
        tensor = d.src
        for axis in windows.shrinking_first(d.src, d.dst):
            tensor = _means_along(p, tensor, axis, d.dst.shape[axis], d.window)
    if d.divisor is not None:
        _scale(p, tensor, 0, prod(kernel) / d.divisor)
    else:
        for axis, length in enumerate(kernel, start=2):
            _scale(p, tensor, axis, length / _counted(d, axis))
    p.copy(tensor, d.dst)


def adaptive(p: Program, d: AdaptivePooling) -> None:
    evenly = functools.cache(lambda length: (1 / length,) * length)
    tensor = d.src
    for axis in windows.shrinking_first(d.src, d.dst):
        size, count = d.src.shape[axis], d.dst.shape[axis]
        if size == count:
            continue
        boxes = windows.boxes(size, count)
        if size <= count * MOST_TERMS:
            tensor = blend_axis(p, tensor, axis, [Tap(b.start, evenly(len(b))) for b in boxes])
        else:
            tensor = _box_sums(p, p.source(tensor, tensor.order_from(axis), "float32"), axis, boxes)
            _scale(p, tensor, axis, [1 / len(box) for box in boxes])
    p.copy(tensor, d.dst)


def _slide(p: Program, kind: str, src: Tensor, dst: Tensor, window: Window) -> None:
    if quirks.has_costly_edge(window):
        src, window = quirks.without_edge(p, src, window, -math.inf if kind == "max" else 0)
    src = p.source(src, channels_last(src.ndim), dst.dtype)
    kernel, stride, dilation, before, after = window
    desc = PrimitiveDesc(
        p.lib,
        "pooling_forward",
        Prop.forward_inference,
        _ALGORITHMS[kind],
        *(p.layout(src), p.layout(dst)),
        *(stride, kernel, tuple(n - 1 for n in dilation), before, after),
    )
    p.add(quirks.for_pooling(desc, window), {Arg.SRC: src}, {Arg.DST: dst})


def _means(p: Program, src: Tensor, like: Tensor, window: Window) -> Tensor:
    dst = p.temporary(like._replace(dtype="float32"), channels_last(src.ndim))
    _slide(p, "avg", src, dst, window)
    return dst


def _means_along(p: Program, src: Tensor, axis: int, count: int, window: Window) -> Tensor:
    length, stride, _, before, _ = (values[axis - 2] for values in window)
    if length <= MOST_TERMS:
        return _means(p, src, src.narrow(axis, 0, count), windows.along(window, axis - 2))
    reach = (count - 1) * stride + length
    padded = p.temporary(src.narrow(axis, 0, reach)._replace(dtype="float32"), src.order_from(axis))
    p.pad(src, padded, axis, before)
    if count * length <= _MOST_OVERLAP * reach:
        boxes = [range(start, start + length) for start in range(0, count * stride, stride)]
        sums = _box_sums(p, padded, axis, boxes)
    else:
        sums = p.source(_sliding_sums(p, padded, axis, length).step(axis, stride), padded.order)
    _scale(p, sums, axis, 1 / length)
    return sums


def _box_sums(p: Program, src: Tensor, axis: int, boxes: Sequence[range]) -> Tensor:
    """Gather boxes of about one length, and add each up. `src` is dense, with `axis` outermost."""
    width = src.size // src.shape[axis]
    by_length = defaultdict(list)
    for index, box in enumerate(boxes):
        by_length[len(box)].append((box.start, index))
    shortest, longest = min(by_length), max(by_length)
    gathered = p.temporary(src.like((len(boxes), longest, width)))
    p.fill(gathered.narrow(1, shortest, longest - shortest), 0)
    row_bytes = width * src.itemsize
    for length, places in by_length.items():
        sweep = [(start * row_bytes, index * longest * row_bytes) for start, index in places]
        p.copy(src.like((length * width,)), gathered.like((length * width,)), sweep)
    sums = p.temporary(src.narrow(axis, 0, len(boxes)), src.order_from(axis))
    add_up(p, gathered, sums.like((len(boxes), 1, width)))
    return sums


def _sliding_sums(p: Program, src: Tensor, axis: int, length: int) -> Tensor:
    """Sum every window of `length`, from sums of 1, 2, 4 and so on. This overwrites `src`."""
    order, size = src.order_from(axis), src.shape[axis]
    count = size - length + 1
    sums, spare = p.temporary(src.narrow(axis, 0, count), order), p.temporary(src, order)
    p.fill(sums, 0)
    for run in (1 << bit for bit in range(length.bit_length())):
        if length & run:
            combine(p, Alg.binary_add, sums, src.narrow(axis, length % run, count), sums)
        if 2 * run <= length:
            size -= run
            halves = src.narrow(axis, 0, size), src.narrow(axis, run, size)
            combine(p, Alg.binary_add, *halves, spare.narrow(axis, 0, size))
            src, spare = spare, src
    return sums


def _counted(d: Pooling, axis: int) -> np.ndarray:
    """Return how many places of each window along `axis` count for its average."""
    length, stride, _, before, _ = (values[axis - 2] for values in d.window)
    margin = before if d.kind == "avg" else 0
    starts = np.arange(d.dst.shape[axis]) * stride - before
    ends = np.minimum(starts + length, d.src.shape[axis] + margin)
    return np.asarray(ends - np.maximum(starts, -margin))


def _scale(p: Program, tensor: Tensor, axis: int, factors: ArrayLike) -> None:
    """Multiply a dense float32 tensor by one number, or by one for each position along `axis`."""
    vector = np.atleast_1d(factors)
    if (vector == vector[0]).all():
        vector = vector[:1]
    if (vector != 1).any():
        operand = p.constant(vector, "float32").insert(1, tensor.ndim - axis - 1)
        combine(p, Alg.binary_mul, tensor, operand, tensor)
