"""Operators that gather statistics along axes: softmax, normalization and reductions."""

from __future__ import annotations

from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Norm, Prop
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir.descriptors import BatchNorm, LayerNorm, Reduce, Softmax
from primitive_cache.ir.tensors import Tensor, channels_last

_REDUCTIONS = {"sum": Alg.reduction_sum, "mean": Alg.reduction_mean, "max": Alg.reduction_max}


def _vector(p: Program, tensor: Tensor | None) -> Tensor | None:
    return tensor and p.source(tensor, dtype="float32").like((tensor.size,))


def _affine_flags(d: LayerNorm | BatchNorm) -> int:
    return (Norm.use_scale if d.weight else 0) | (Norm.use_shift if d.bias else 0)


def softmax(p: Program, d: Softmax) -> None:
    src, dst = p.rows(d.src, d.dst, [d.axis])
    algorithm = Alg.softmax_log if d.log else Alg.softmax_accurate
    layouts = p.layout(src), p.layout(dst)
    choice = PrimitiveDesc(p.lib, "softmax_forward", Prop.forward_inference, algorithm, *layouts, 1)
    p.add(choice, {Arg.SRC: src}, {Arg.DST: dst})


def layer_norm(p: Program, d: LayerNorm) -> None:
    src, dst = p.rows(d.src, d.dst, range(d.src.ndim - d.axes, d.src.ndim))
    args = p.layout(src), p.layout(dst), None, d.eps, _affine_flags(d)
    choice = PrimitiveDesc(p.lib, "layer_normalization_forward", Prop.forward_inference, *args)
    inputs = {Arg.SRC: src, Arg.SCALE: _vector(p, d.weight), Arg.SHIFT: _vector(p, d.bias)}
    p.add(choice, inputs, {Arg.DST: dst})


def batch_norm(p: Program, d: BatchNorm) -> None:
    batch, channels = d.src.shape[:2]
    shape = batch, channels, d.src.size // (batch * channels), 1
    plain = d.dst.is_dense() and shape[2] > 1
    order, order_4d = (None, None) if plain else (channels_last(d.src.ndim), channels_last(4))
    src = p.source(d.src, order).like(shape, order_4d)
    dst = p.target(d.dst, order).like(shape, order_4d)
    args = p.layout(src), p.layout(dst), d.eps, Norm.use_global_stats | _affine_flags(d)
    choice = PrimitiveDesc(p.lib, "batch_normalization_forward", Prop.forward_inference, *args)
    vectors = {Arg.MEAN: d.mean, Arg.VARIANCE: d.variance, Arg.SCALE: d.weight, Arg.SHIFT: d.bias}
    inputs = {Arg.SRC: src, **{number: _vector(p, t) for number, t in vectors.items()}}
    p.add(choice, inputs, {Arg.DST: dst})


def reduce(p: Program, d: Reduce) -> None:
    src, dst = p.rows(d.src, d.dst, d.axes)
    choice = PrimitiveDesc(
        p.lib, "reduction", _REDUCTIONS[d.kind], p.layout(src), p.layout(dst), 0.0, 0.0
    )
    p.add(choice, {Arg.SRC: src}, {Arg.DST: dst})
