"""Convolutions and matrix products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from math import prod

from primitive_cache.backends.onednn.constants import DATA_TYPES, Alg, Arg, Prop
from primitive_cache.backends.onednn.library import Library
from primitive_cache.backends.onednn.objects import Choice, Layout, PostOp, post_op_operand
from primitive_cache.backends.onednn.pointwise import combine, eltwise
from primitive_cache.backends.onednn.program import Program
from primitive_cache.descriptors import (
    Convolution,
    Epilogue,
    Linear,
    Matmul,
    UnsupportedError,
    WeightGradient,
    Window,
)
from primitive_cache.tensors import Dims, Tensor, channels_last, dense_strides

# The weight layout that oneDNN picks for this many rows is as fast for any other number, so a
# linear layer needs one packed copy.
_TYPICAL_ROWS = 64
_FEW_ROWS = 8  # Up to here, an inner product beats a matmul on unpacked weights.
_THIN_FILTER = 16  # Up to this many weights per output, a GEMM that needs no reorder wins.

Chooser = Callable[[], Choice]


def best(choosers: Iterable[Chooser]) -> Choice:
    """Return the first choice that is not reference code, or else the first that exists."""
    slow, failure = None, None
    for chooser in choosers:
        try:
            choice = chooser()
        except UnsupportedError as error:
            failure = str(error)
            continue
        if not choice.is_reference:
            return choice
        slow = slow or choice
    if slow is None:
        raise UnsupportedError(failure)
    return slow


def _sound(choice: Choice, weight: Tensor, window: Window) -> Choice:
    """Pass over the 1x1 kernels where they give wrong results or write out of bounds.

    On channels-last data they do so when the channels do not fill whole vectors, in 3.13 as in
    3.2: in the weight gradient of a strided convolution, and in bfloat16.
    """
    if any(n % 16 for n in weight.shape[:2]) and (max(window.stride) > 1 or weight.itemsize == 2):
        while choice.implementation.startswith("jit") and "1x1" in choice.implementation:
            choice.skip()
    return choice


def geometry(window: Window) -> tuple[Dims, ...]:
    return window.stride, tuple(d - 1 for d in window.dilation), window.before, window.after


def _grouped(weight: Tensor, groups: int) -> Tensor:
    return weight.split(0, groups) if groups > 1 else weight


def _fused(p: Program, epilogue: Epilogue, residual: Tensor | None) -> list[PostOp]:
    ops: list[PostOp] = []
    if residual is not None:
        ops.append((Alg.binary_add, Layout.strided(p.lib, residual)))
    if epilogue.activation is not None:
        ops.append(eltwise(epilogue.activation))
    return ops


def _layouts(p: Program, ndim: int) -> list[Callable[[Tensor], Layout | None]]:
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

    def chooser(layout: Callable[[Tensor], Layout | None]) -> Chooser:
        def choose() -> Choice:
            choice = Choice(
                p.lib,
                "convolution_forward",
                Prop.forward_inference,
                Alg.convolution_direct,
                *(layout(d.src), p.any_layout(weight), p.layout(bias), layout(d.dst)),
                *geometry(d.window),
                post_ops=_fused(p, d.epilogue, residual),
            )
            # Row-major maps reorder much faster to the blocked layouts of the older kernels.
            while layout is free and d.dst.dtype == "float32" and "brg" in choice.implementation:
                choice.skip()
            return _sound(choice, d.weight, d.window)

        return choose

    if residual is not None:
        layouts = [last]
    elif d.dst.is_dense(order) or not d.dst.is_dense():
        layouts = [last, free, plain]
    elif prod(d.weight.shape[1:]) <= _THIN_FILTER and d.groups == 1:
        layouts = [plain, free, last]
    else:
        layouts = [free, last, plain]
    choice = best(map(chooser, layouts))
    inputs = {
        Arg.SRC: d.src,
        Arg.WEIGHTS: p.packed(weight, choice.layout(Arg.WEIGHTS)) if d.packed else weight,
        Arg.BIAS: bias,
        post_op_operand(0): residual,
    }
    p.add(choice, inputs, {Arg.DST: d.dst})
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
        p.copy(p.constant(0, dst.dtype).broadcast(dst.shape), dst)

    def chooser(layout: Callable[[Tensor], Layout | None]) -> Chooser:
        args = layout(reached), p.any_layout(weight), layout(d.src), *geometry(d.window), None
        kind = "convolution_backward_data", Alg.convolution_direct
        return lambda: _sound(Choice(p.lib, *kind, *args), d.weight, d.window)

    if reached.size:
        choice = best(map(chooser, _layouts(p, dst.ndim)))
        packed = p.packed(weight, choice.layout(Arg.WEIGHTS)) if d.packed else weight
        p.add(choice, {Arg.DIFF_DST: d.src, Arg.WEIGHTS: packed}, {Arg.DIFF_SRC: reached})
    bias, residual, activation = d.epilogue
    addends = [t for t in (bias and bias.insert(1, dst.ndim - 2), residual) if t is not None]
    if activation is not None and not addends:
        addends.append(p.constant(0, dst.dtype))
    for addend in addends:
        fused = [eltwise(activation)] if activation and addend is addends[-1] else []
        combine(p, Alg.binary_add, dst, addend, dst, fused)


def weight_gradient(p: Program, d: WeightGradient) -> None:
    weight = _grouped(d.dst, d.groups)

    def chooser(layout: Callable[[Tensor], Layout | None]) -> Chooser:
        args = (
            layout(d.src),
            p.any_layout(weight),
            None,
            layout(d.grad_output),
            *geometry(d.window),
        )
        kind = "convolution_backward_weights", Alg.convolution_direct
        return lambda: _sound(Choice(p.lib, *kind, *args, None), d.dst, d.window)

    choice = best(map(chooser, _layouts(p, d.src.ndim)))
    p.add(choice, {Arg.SRC: d.src, Arg.DIFF_DST: d.grad_output}, {Arg.DIFF_WEIGHTS: weight})


@functools.lru_cache(64)
def _usual_layout(lib: Library, weight: Dims, dtype: str) -> Layout:
    shapes = (_TYPICAL_ROWS, weight[1]), (_TYPICAL_ROWS, weight[0])
    src, dst = (Layout.strided(lib, Tensor(s, dense_strides(s), dtype)) for s in shapes)
    args = src, Layout.tagged(lib, weight, DATA_TYPES[dtype]), None, dst
    return Choice(lib, "inner_product_forward", Prop.forward_inference, *args).layout(Arg.WEIGHTS)


def linear(p: Program, d: Linear) -> None:
    outputs, inputs = d.weight.shape
    rows = d.dst.size // outputs
    dst = p.target(d.dst).like((rows, outputs))
    bias = d.epilogue.bias and p.source(d.epilogue.bias)
    residual = d.epilogue.residual and p.source(d.epilogue.residual).like(dst.shape)
    src, weight = p.factors(d.src, d.weight)

    def inner_product(layout: Layout | None) -> Choice:
        args = p.layout(src), layout, p.layout(bias), p.layout(dst)
        return Choice(p.lib, "inner_product_forward", Prop.forward_inference, *args, post_ops=fused)

    fused = _fused(p, d.epilogue, residual)
    if d.packed and inputs:
        usual = _usual_layout(p.lib, weight.shape, weight.dtype)
        choice = best([lambda: inner_product(usual), lambda: inner_product(p.any_layout(weight))])
        operands = {Arg.WEIGHTS: p.packed(weight, choice.layout(Arg.WEIGHTS)), Arg.BIAS: bias}
        p.add(choice, {Arg.SRC: src, **operands, post_op_operand(0): residual}, {Arg.DST: dst})
        return
    if rows <= _FEW_ROWS and weight.is_dense():
        weight = p.source(weight)
        choice = inner_product(p.layout(weight))
    else:
        weight, bias = _matrix(p, weight.swap(0, 1), False), bias and bias.like((1, outputs))
        choice = Choice(p.lib, "matmul", *map(p.layout, (src, weight, bias, dst)), post_ops=fused)
    arguments = {Arg.SRC: src, Arg.WEIGHTS: weight, Arg.BIAS: bias, post_op_operand(0): residual}
    p.add(choice, arguments, {Arg.DST: dst})


def _matrix(p: Program, tensor: Tensor, may_have_gaps: bool) -> Tensor:
    """Return a stack of matrices in a layout that a GEMM reads, copying only if need be."""
    flipped = (*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2)
    if tensor.is_dense(flipped) and not tensor.is_dense():
        return p.source(tensor, flipped)
    if may_have_gaps and 1 not in tensor.shape and 1 in tensor.strides[-2:]:
        return tensor
    return p.source(tensor)


def matmul(p: Program, d: Matmul) -> None:
    keep = [axis for axis, n in enumerate(d.dst.shape) if n > 1 or axis >= d.dst.ndim - 2]
    left, right, dst = (t.permute(keep) for t in (d.left, d.right, d.dst))
    if dst.ndim > 2 and prod(right.shape[:-2]) == 1:  # One product of all the rows is faster.
        left = p.source(left).like((prod(left.shape[:-1]), left.shape[-1]))
        dst = p.target(dst).like((left.shape[0], dst.shape[-1]))
        right = right.permute((-2, -1))
    direct = left.shape[:-2] == right.shape[:-2]
    left, right = _matrix(p, left, direct), _matrix(p, right, direct)
    if not (direct and 1 not in dst.shape and dst.strides[-1] == 1):
        dst = p.target(dst)
    choice = Choice(p.lib, "matmul", p.layout(left), p.layout(right), None, p.layout(dst))
    if choice.is_reference:
        left, right, dst = p.source(left), p.source(right), p.target(dst)
        choice = Choice(p.lib, "matmul", p.layout(left), p.layout(right), None, p.layout(dst))
    p.add(choice, {Arg.SRC: left, Arg.WEIGHTS: right}, {Arg.DST: dst})
