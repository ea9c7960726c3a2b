"""Softmax, and the normalizations."""

from __future__ import annotations

import functools
from math import prod
from typing import Any

import numpy as np

from primitive_cache import forking
from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Norm, Prop
from primitive_cache.backends.onednn.binding.library import Library
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.checks import FlatRows, LongRows, NanRows
from primitive_cache.backends.onednn.lowering.pointwise import apply, combine
from primitive_cache.backends.onednn.lowering.reduction import MOST_TERMS, add_up
from primitive_cache.backends.onednn.plan import OneDnnPlan
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir.descriptors import (
    BatchNorm,
    GroupNorm,
    LayerNorm,
    Moments,
    RmsNorm,
    Softmax,
)
from primitive_cache.ir.tensors import OUTPUT, Tensor, channels_last

# Up to here oneDNN's own sums along a row are accurate, in vectors of 16. Its layer normalization
# also generates code in proportion to the row's length.
_LONGEST_ROW = 16384
_SQUARE = Alg.eltwise_square, 0.0, 0.0


def _vector(p: Program, tensor: Tensor | None) -> Tensor | None:
    return tensor and p.source(tensor, dtype="float32").like((tensor.size,))


def _affine_flags(weight: Tensor | None, bias: Tensor | None) -> int:
    return (Norm.use_scale if weight else 0) | (Norm.use_shift if bias else 0)


def softmax(p: Program, d: Softmax) -> None:
    is_long = d.src.shape[d.axis] > _LONGEST_ROW * p.lib.lanes // 16
    src, dst = p.rows(d.src, d.dst, [d.axis], "float32" if is_long else "")
    algorithm = Alg.softmax_log if d.log else Alg.softmax_accurate
    layouts = p.layout(src), p.layout(dst)
    desc = PrimitiveDesc(p.lib, "softmax_forward", Prop.forward_inference, algorithm, *layouts, 1)
    p.add(desc, {Arg.SRC: src}, {Arg.DST: dst})
    if src.shape[1] > 1:
        p.check = NanRows(d)
    if not is_long:
        return
    # Each row is off by one factor, which is its accurate sum.
    sums = p.temporary(dst.narrow(1, 0, 1))
    if d.log:
        shares = p.temporary(dst)
        apply(p, (Alg.eltwise_exp, 0.0, 0.0), dst, shares)
        add_up(p, shares, sums)
        apply(p, (Alg.eltwise_log, 0.0, 0.0), sums, sums)
    else:
        add_up(p, dst, sums)
    algorithm = Alg.binary_sub if d.log else Alg.binary_div
    if dst.slot == OUTPUT:
        p.check = LongRows(d, sums, functools.partial(_by_rows, p.lib, algorithm, dst, sums))
    else:
        combine(p, algorithm, dst, sums, dst)


def layer_norm(p: Program, d: LayerNorm) -> None:
    axes = range(d.src.ndim - d.axes, d.src.ndim)
    if prod(d.src.shape[-d.axes :]) > _LONGEST_ROW:
        _long_layer_norm(p, d, *p.rows(d.src, d.dst, axes, "float32"))
        return
    src, dst = p.rows(d.src, d.dst, axes)
    vectors = {Arg.SCALE: _vector(p, d.weight), Arg.SHIFT: _vector(p, d.bias)}
    if src.dtype == "float32":  # Sums of shorter numbers are exact.
        statistics = _normalize(p, src, dst, d.eps, vectors)
        means = statistics.like(d.src.shape[: -d.axes] + (1,) * d.axes, d.dst.order)
        _check_flat_rows(p, d, statistics, means, _roundings(src))
    else:
        _normalize(p, src, dst, d.eps, vectors, Prop.forward_inference)


def _normalize(
    p: Program,
    src: Tensor,
    dst: Tensor,
    eps: float,
    vectors: dict[Any, Tensor | None],
    kind: Prop = Prop.forward_training,
) -> Tensor:
    """Add a layer normalization of matrices. In training, it gives out means and variances."""
    outputs: dict[int, Tensor] = {Arg.DST: dst}
    statistics = p.temporary(src.like((2, src.shape[0])))
    if kind == Prop.forward_training:
        for row, number in enumerate((Arg.MEAN, Arg.VARIANCE)):
            outputs[number] = statistics.narrow(0, row, 1).like(src.shape[:1])
    flags = _affine_flags(vectors.get(Arg.SCALE), vectors.get(Arg.SHIFT))
    args = kind, p.layout(src), p.layout(dst), None, eps, flags
    desc = PrimitiveDesc(p.lib, "layer_normalization_forward", *args)
    p.add(desc, {Arg.SRC: src, **vectors}, outputs)
    return statistics


def _roundings(rows: Tensor) -> float:
    return 2 + rows.shape[1] / 32


def _check_flat_rows(
    p: Program, d: LayerNorm | GroupNorm, statistics: Tensor, means: Tensor, roundings: float
) -> None:
    centering = functools.partial(_by_rows, p.lib, Alg.binary_sub, d.src, means)
    p.check = FlatRows(d.src, d.eps, roundings, statistics, centering)


def _by_rows(lib: Library, algorithm: Alg, rows: Tensor, column: Tensor) -> OneDnnPlan:
    """Return a plan that combines an array with a value per row. The result has its strides."""
    src, dst = rows._replace(slot=0), rows._replace(slot=OUTPUT)
    with forking.native_code():
        p = Program(lib)
        combine(p, algorithm, src, column._replace(slot=1, offset=0), p.target(dst, dst.order))
        return p.finish(dst)


def _long_layer_norm(p: Program, d: LayerNorm, src: Tensor, dst: Tensor) -> None:
    column, squares = p.temporary(dst.narrow(1, 0, 1)), p.temporary(dst)
    for rows in (src, dst, dst):  # Each round takes away the rounding error of the last mean.
        add_up(p, rows, column, is_mean=True)
        combine(p, Alg.binary_sub, rows, column, dst)
    apply(p, _SQUARE, dst, squares)
    add_up(p, squares, column, is_mean=True)
    _divide(p, dst, dst, column, d.eps, _vector(p, d.weight))
    if bias := _vector(p, d.bias):
        combine(p, Alg.binary_add, dst, bias, dst)


def _divide(
    p: Program, src: Tensor, dst: Tensor, squares: Tensor, eps: float, weight: Tensor | None
) -> None:
    """Add `dst = src / sqrt(squares + eps) * weight`."""
    root = [(Alg.eltwise_sqrt, 0.0, 0.0)]
    combine(p, Alg.binary_add, squares, p.constant(eps, "float32"), squares, root)
    combine(p, Alg.binary_div, src, squares, dst)
    if weight:
        combine(p, Alg.binary_mul, dst, weight, dst)


def rms_norm(p: Program, d: RmsNorm) -> None:
    """oneDNN 3.2 lacks this. It is a layer normalization that is told that every mean is 0.

    A first one gives the mean square, faster than a reduction does.
    """
    src, dst = p.rows(d.src, d.dst, range(d.src.ndim - d.axes, d.src.ndim), "float32")
    weight = _vector(p, d.weight)
    apply(p, _SQUARE, src, dst)
    if src.shape[1] > _LONGEST_ROW:
        add_up(p, dst, column := p.temporary(dst.narrow(1, 0, 1)), is_mean=True)
        _divide(p, src, dst, column, d.eps, weight)
        return
    column = _normalize(p, dst, dst, 1.0, {}).narrow(0, 0, 1)
    flags = Norm.use_global_stats | (Norm.use_scale if weight else 0)
    args = Prop.forward_inference, p.layout(src), p.layout(dst), None, d.eps, flags
    zeros = p.constant(np.zeros(src.shape[0]), "float32")
    inputs = {
        Arg.SRC: src,
        Arg.MEAN: zeros,
        Arg.VARIANCE: column.like(zeros.shape),
        Arg.SCALE: weight,
    }
    p.add(PrimitiveDesc(p.lib, "layer_normalization_forward", *args), inputs, {Arg.DST: dst})


def group_norm(p: Program, d: GroupNorm) -> None:
    """oneDNN 3.2 lacks this."""
    count, groups, size = d.src.shape[:3]
    ndim, positions = d.src.ndim, prod(d.src.shape[3:])
    is_plain = d.dst.is_dense()
    order = None if is_plain else (0, *range(3, ndim), 1, 2)
    src, dst = (
        t.like((count, groups, size, positions), None if is_plain else (0, 3, 1, 2))
        for t in (p.source(d.src, order, "float32"), p.target(d.dst, order, "float32"))
    )
    weight, bias = (
        t and t.like((groups, size, 1)) for t in (_vector(p, d.weight), _vector(p, d.bias))
    )
    if is_plain and size * positions <= _LONGEST_ROW:
        rows = [t.like((count * groups, size * positions)) for t in (src, dst)]
        statistics, roundings = _normalize(p, rows[0], rows[1], d.eps, {}), _roundings(rows[0])
        src = dst
    else:
        statistics, weight, bias = _group_factors(p, src, dst, d.eps, weight, bias)
        roundings = 4 + (min(size, MOST_TERMS) + min(positions, MOST_TERMS)) / 2
    if weight:
        combine(p, Alg.binary_mul, src, weight, dst)
    if bias:
        combine(p, Alg.binary_add, dst, bias, dst)
    if d.src.dtype == "float32":
        means = statistics.like((count, groups, *[1] * (ndim - 2)))
        _check_flat_rows(p, d, statistics, means, roundings)


def _group_factors(
    p: Program, src: Tensor, spare: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the groups' statistics, and a factor and an addend for each channel of each sample."""
    count, groups = src.shape[:2]
    statistics = p.temporary(src.like((2, count * groups)))
    means, variances = (statistics.narrow(0, row, 1).like((count, groups, 1, 1)) for row in (0, 1))
    addend, factor = (p.temporary(src.narrow(3, 0, 1)) for _ in range(2))

    def average(maps: Tensor, of_groups: Tensor, of_channels: Tensor) -> None:
        add_up(p, maps, of_channels, is_mean=True)
        add_up(p, of_channels, of_groups, is_mean=True)
        p.copy(of_groups.broadcast(of_channels.shape), of_channels)

    average(src, means, addend)
    combine(p, Alg.binary_sub, src, addend, spare, [_SQUARE])
    average(spare, variances, factor)
    inverse_root = [(Alg.eltwise_sqrt, 0.0, 0.0), (Alg.eltwise_pow, 1.0, -1.0)]
    combine(p, Alg.binary_add, factor, p.constant(eps, "float32"), factor, inverse_root)
    if weight:
        combine(p, Alg.binary_mul, factor, weight, factor)
    combine(p, Alg.binary_mul, addend, factor, addend, [(Alg.eltwise_linear, -1.0, 0.0)])
    if bias:
        combine(p, Alg.binary_add, addend, bias, addend)
    return statistics, factor, addend


def moments(p: Program, d: Moments) -> None:
    """A batch normalization in training gives these out. Its result is dropped."""
    rows, columns = d.src.shape
    src = d.src.like((1, columns, rows, 1), channels_last(4))
    args = Prop.forward_training, p.layout(src), p.layout(src), 1.0, 0
    means, variances = (d.dst.narrow(0, row, 1).like((columns,)) for row in (0, 1))
    outputs: dict[int, Tensor] = {Arg.MEAN: means, Arg.VARIANCE: variances}
    outputs[Arg.DST] = p.temporary(src, src.order)
    p.add(PrimitiveDesc(p.lib, "batch_normalization_forward", *args), {Arg.SRC: src}, outputs)


def batch_norm(p: Program, d: BatchNorm) -> None:
    batch, channels = d.src.shape[:2]
    shape = batch, channels, d.src.size // (batch * channels), 1
    plain = d.dst.is_dense() and shape[2] > 1
    order, order_4d = (None, None) if plain else (channels_last(d.src.ndim), channels_last(4))
    src = p.source(d.src, order).like(shape, order_4d)
    dst = p.target(d.dst, order).like(shape, order_4d)
    args = (
        p.layout(src),
        p.layout(dst),
        d.eps,
        Norm.use_global_stats | _affine_flags(d.weight, d.bias),
    )
    desc = PrimitiveDesc(p.lib, "batch_normalization_forward", Prop.forward_inference, *args)
    vectors = {Arg.MEAN: d.mean, Arg.VARIANCE: d.variance, Arg.SCALE: d.weight, Arg.SHIFT: d.bias}
    inputs = {Arg.SRC: src, **{number: _vector(p, t) for number, t in vectors.items()}}
    p.add(desc, inputs, {Arg.DST: dst})
