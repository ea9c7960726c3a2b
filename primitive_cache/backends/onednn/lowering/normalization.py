"""Softmax, and layer and batch normalization."""

from __future__ import annotations

import functools
from math import prod

from primitive_cache import forking
from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Norm, Prop
from primitive_cache.backends.onednn.binding.library import Library
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.checks import FlatRows, LongRows, NanRows
from primitive_cache.backends.onednn.lowering.pointwise import apply, combine
from primitive_cache.backends.onednn.lowering.reduction import add_up
from primitive_cache.backends.onednn.plan import OneDnnPlan
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir.descriptors import BatchNorm, LayerNorm, Softmax
from primitive_cache.ir.tensors import OUTPUT, Tensor, channels_last

# Up to here oneDNN's own sums along a row are accurate, in vectors of 16. Its layer normalization
# also generates code in proportion to the row's length.
_LONGEST_ROW = 16384


def _vector(p: Program, tensor: Tensor | None) -> Tensor | None:
    return tensor and p.source(tensor, dtype="float32").like((tensor.size,))


def _affine_flags(d: LayerNorm | BatchNorm) -> int:
    return (Norm.use_scale if d.weight else 0) | (Norm.use_shift if d.bias else 0)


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
    inputs = {Arg.SRC: src, Arg.SCALE: _vector(p, d.weight), Arg.SHIFT: _vector(p, d.bias)}
    outputs: dict[int, Tensor] = {Arg.DST: dst}
    kind = Prop.forward_inference
    if src.dtype == "float32":  # Sums of shorter numbers are exact.
        kind = Prop.forward_training  # This gives out the statistics.
        statistics = p.temporary(src.like((2, src.shape[0])))
        for row, number in enumerate((Arg.MEAN, Arg.VARIANCE)):
            outputs[number] = statistics.narrow(0, row, 1).like(src.shape[:1])
        means = statistics.like(d.src.shape[: -d.axes] + (1,) * d.axes, d.dst.order)
        centering = functools.partial(_by_rows, p.lib, Alg.binary_sub, d.src, means)
        p.check = FlatRows(d, statistics, centering)
    args = p.layout(src), p.layout(dst), None, d.eps, _affine_flags(d)
    p.add(PrimitiveDesc(p.lib, "layer_normalization_forward", kind, *args), inputs, outputs)


def _by_rows(lib: Library, algorithm: Alg, rows: Tensor, column: Tensor) -> OneDnnPlan:
    """Return a plan that combines an array with a value per row. The result has its strides."""
    src, dst = rows._replace(slot=0), rows._replace(slot=OUTPUT)
    with forking.native_code():
        p = Program(lib)
        combine(p, algorithm, src, column._replace(slot=1, offset=0), p.target(dst, dst.order))
        return p.finish(dst)


def _long_layer_norm(p: Program, d: LayerNorm, src: Tensor, dst: Tensor) -> None:
    column, squares = p.temporary(dst.narrow(1, 0, 1)), p.temporary(dst)
    for rows in (src, dst):  # The second round takes away the first mean's rounding error.
        add_up(p, rows, column, is_mean=True)
        combine(p, Alg.binary_sub, rows, column, dst)
    apply(p, (Alg.eltwise_square, 0.0, 0.0), dst, squares)
    add_up(p, squares, column, is_mean=True)
    eps = p.constant(d.eps, "float32")
    combine(p, Alg.binary_add, column, eps, column, [(Alg.eltwise_sqrt, 0.0, 0.0)])
    combine(p, Alg.binary_div, dst, column, dst)
    for algorithm, given in ((Alg.binary_mul, d.weight), (Alg.binary_add, d.bias)):
        if vector := _vector(p, given):
            combine(p, algorithm, dst, vector, dst)


def batch_norm(p: Program, d: BatchNorm) -> None:
    batch, channels = d.src.shape[:2]
    shape = batch, channels, d.src.size // (batch * channels), 1
    plain = d.dst.is_dense() and shape[2] > 1
    order, order_4d = (None, None) if plain else (channels_last(d.src.ndim), channels_last(4))
    src = p.source(d.src, order).like(shape, order_4d)
    dst = p.target(d.dst, order).like(shape, order_4d)
    args = p.layout(src), p.layout(dst), d.eps, Norm.use_global_stats | _affine_flags(d)
    desc = PrimitiveDesc(p.lib, "batch_normalization_forward", Prop.forward_inference, *args)
    vectors = {Arg.MEAN: d.mean, Arg.VARIANCE: d.variance, Arg.SCALE: d.weight, Arg.SHIFT: d.bias}
    inputs = {Arg.SRC: src, **{number: _vector(p, t) for number, t in vectors.items()}}
    p.add(desc, inputs, {Arg.DST: dst})
