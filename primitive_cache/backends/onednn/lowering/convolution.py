"""Convolutions, plain and transposed, and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.binding.primitive_desc import (
    PrimitiveDesc,
    post_op_operand,
)
from primitive_cache.backends.onednn.lowering import quirks
from primitive_cache.backends.onednn.lowering.pointwise import combine, eltwise, post_ops
from primitive_cache.backends.onednn.lowering.quirks import Chooser, best
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir.descriptors import Convolution, WeightGradient
from primitive_cache.ir.tensors import Dims, Tensor, channels_last
from primitive_cache.ir.windows import Window

_THIN_FILTER = 16  # Up to this many weights per output, a GEMM that needs no reorder wins.


def geometry(window: Window) -> tuple[Dims, ...]:
    return window.stride, tuple(d - 1 for d in window.dilation), window.before, window.after


def _grouped(weight: Tensor, groups: int) -> Tensor:
    return weight.split(0, groups) if groups > 1 else weight


def _layouts(p: Program, ndim: int) -> list[Callable[[Tensor], MemoryDesc | None]]:
    """Return the ways to lay out feature maps: channels-last, oneDNN's pick, row-major."""
    return [
        lambda t: p.layout(t.like(t.shape, channels_last(ndim))),
        p.any_layout,
        lambda t: p.layout(t.like(t.shape)),
    ]


def convolution(p: Program, d: Convolution) -> None:
    if d.transposed:
        return _transposed(p, d)
    order = channels_last(d.src.ndim)
    weight = _grouped(d.weight, d.groups)
    bias = d.epilogue.bias and p.source(d.epilogue.bias)
    residual = d.epilogue.residual and p.source(d.epilogue.residual, order)
    last, free, plain = _layouts(p, d.src.ndim)
    if quirks.has_wide_edge(d.window):
        src, window = quirks.without_edge(p, d.src, d.window)
        d = replace(d, src=src, window=window)

    def chooser(layout: Callable[[Tensor], MemoryDesc | None]) -> Chooser:
        def choose() -> PrimitiveDesc:
            desc = PrimitiveDesc(
                p.lib,
                "convolution_forward",
                Prop.forward_inference,
                Alg.convolution_direct,
                *(layout(d.src), p.any_layout(weight), p.layout(bias), layout(d.dst)),
                *geometry(d.window),
                post_ops=post_ops(p, d.epilogue, residual),
            )
            return quirks.for_convolution(desc, d.weight, d.window, is_blocked=layout is free)

        return choose

    if residual is not None:
        layouts = [last]
    elif d.dst.is_dense(order) or not d.dst.is_dense():
        layouts = [last, free, plain]
    elif prod(d.weight.shape[1:]) <= _THIN_FILTER and d.groups == 1:
        layouts = [plain, free, last]
    else:
        layouts = [free, last, plain]
    desc = best(map(chooser, layouts))
    inputs = {
        Arg.SRC: d.src,
        Arg.WEIGHTS: p.packed(weight, desc.memory_desc(Arg.WEIGHTS)) if d.packed else weight,
        Arg.BIAS: bias,
        post_op_operand(0): residual,
    }
    p.add(desc, inputs, {Arg.DST: d.dst})
    return None


def _transposed(p: Program, d: Convolution) -> None:
    """Run the gradient of a convolution, then the epilogue.

    oneDNN's deconvolution does the same inside, where a leaking kernel could not be skipped.
    """
    weight = _grouped(d.weight, d.groups)
    dst = reached = p.target(d.dst, channels_last(d.src.ndim))
    for axis, (k, step, dilation, before, _) in enumerate(zip(*d.window, strict=True), start=2):
        end = (d.src.shape[axis] - 1) * step + (k - 1) * dilation + 1 - before
        if dst.shape[axis] >= end + step:  # oneDNN refuses an output with room for a further step.
            reached = reached.narrow(axis, 0, max(end, 0))
    if reached != dst:
        p.fill(dst, 0)

    def chooser(layout: Callable[[Tensor], MemoryDesc | None]) -> Chooser:
        args = layout(reached), p.any_layout(weight), layout(d.src), *geometry(d.window), None
        kind = "convolution_backward_data", Alg.convolution_direct
        return lambda: quirks.for_convolution(
            PrimitiveDesc(p.lib, *kind, *args), d.weight, d.window
        )

    if reached.size:
        desc = best(map(chooser, _layouts(p, dst.ndim)))
        packed = p.packed(weight, desc.memory_desc(Arg.WEIGHTS)) if d.packed else weight
        p.add(desc, {Arg.DIFF_DST: d.src, Arg.WEIGHTS: packed}, {Arg.DIFF_SRC: reached})
    bias, residual, activation = d.epilogue
    addends = [t for t in (bias and bias.insert(1, dst.ndim - 2), residual) if t is not None]
    if activation is not None and not addends:
        addends.append(p.constant(0, dst.dtype))
    for addend in addends:
        fused = [eltwise(activation)] if activation and addend is addends[-1] else []
        combine(p, Alg.binary_add, dst, addend, dst, fused)


def weight_gradient(p: Program, d: WeightGradient) -> None:
    weight = _grouped(d.dst, d.groups)

    def chooser(layout: Callable[[Tensor], MemoryDesc | None]) -> Chooser:
        args = (
            layout(d.src),
            p.any_layout(weight),
            None,
            layout(d.grad_output),
            *geometry(d.window),
        )
        kind = "convolution_backward_weights", Alg.convolution_direct
        return lambda: quirks.for_convolution(
            PrimitiveDesc(p.lib, *kind, *args, None), d.dst, d.window
        )

    desc = best(map(chooser, _layouts(p, d.src.ndim)))
    p.add(desc, {Arg.SRC: d.src, Arg.DIFF_DST: d.grad_output}, {Arg.DIFF_WEIGHTS: weight})
