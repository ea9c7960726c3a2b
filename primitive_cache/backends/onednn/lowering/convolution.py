"""Convolutions, plain and transposed, and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod

from primitive_cache.backends.onednn.binding.constants import Alg, Arg, DataType, Prop
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc, format_tags
from primitive_cache.backends.onednn.binding.primitive_desc import (
    SUM,
    PrimitiveDesc,
    post_op_operand,
)
from primitive_cache.backends.onednn.lowering import avx2, leaks, quirks
from primitive_cache.backends.onednn.lowering.pointwise import apply, combine, eltwise, post_ops
from primitive_cache.backends.onednn.lowering.quirks import Chooser, best
from primitive_cache.backends.onednn.plan import Buffer
from primitive_cache.backends.onednn.program import Program
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.descriptors import BlockedConvolution, Convolution, Epilogue, WeightGradient
from primitive_cache.ir.tensors import Dims, Tensor, channels_last
from primitive_cache.ir.windows import Window, padded

_THIN_FILTER = 16  # Up to this many weights per output, a GEMM that needs no reorder wins.
_FEWEST_OUTPUTS = 16  # With fewer in a group, the channels-last GEMM is very slow.
_LONGEST_SIGNAL = 11 * 1024  # The AVX2 kernel leaves longer ones to code for SSE4.1.

Layout = Callable[[Tensor], MemoryDesc | None]


def geometry(window: Window) -> tuple[Dims, ...]:
    return window.stride, tuple(d - 1 for d in window.dilation), window.before, window.after


def _grouped(weight: Tensor, groups: int) -> Tensor:
    return weight.split(0, groups) if groups > 1 else weight


def _as_read(d: Convolution) -> Tensor:
    """Return the weights in the dtype of the input, to which packing rounds them."""
    return d.weight._replace(dtype=d.src.dtype)


def _layouts(p: Program, ndim: int) -> list[Layout]:
    """Return the ways to lay out feature maps: channels-last, oneDNN's pick, row-major."""
    return [
        lambda t: p.layout(t.like(t.shape, channels_last(ndim))),
        p.any_layout,
        lambda t: p.layout(t.like(t.shape)),
    ]


def convolution(p: Program, d: Convolution) -> None:
    if d.transposed:
        _transposed(p, d)
        return
    if avx2.suits(p.lib, d):
        if any(d.window.before + d.window.after):
            src, window = quirks.without_edge(p, d.src, d.window)
            d = replace(d, src=src, window=window)
        avx2.convolution(p, d)
        return
    may_leak, before = leaks.is_allowed(p.lib, d), p.nbytes
    desc = _plain(p, d, may_leak)
    if desc.implementation.startswith(leaks.leaking_names(p.lib)):
        leaks.spend(p.lib, d, desc.implementation, p.nbytes - before)


def blocked(p: Program, d: BlockedConvolution) -> None:
    plain, tags = d.plain, format_tags(p.lib)
    bias, residual, activation = plain.epilogue
    src, dst = (
        Buffer(MemoryDesc.tagged(p.lib, t.shape, DataType.f32, tags[f"aBcd{d.lanes}b"]), t.slot)
        if t.shape[1] >= d.lanes
        else p.buffer(t)
        for t in (plain.src, plain.dst)
    )
    weight = _grouped(plain.weight, plain.groups)
    desc = PrimitiveDesc(
        p.lib,
        "convolution_forward",
        Prop.forward_inference,
        Alg.convolution_direct,
        *(src.layout, p.any_layout(weight), p.layout(bias), dst.layout),
        *geometry(plain.window),
        post_ops=[*([SUM] if residual else []), *([eltwise(activation)] if activation else [])],
    )
    if not desc.implementation.startswith("jit") or quirks.has_wide_edge(plain.window):
        raise UnsupportedError("oneDNN has no fast kernel for these blocked maps")
    packed = p.packed(weight, desc.memory_desc(Arg.WEIGHTS))
    p.add(desc, {Arg.SRC: src, Arg.WEIGHTS: packed, Arg.BIAS: bias}, {Arg.DST: dst})


def _plain(p: Program, d: Convolution, may_leak: bool) -> PrimitiveDesc:
    is_depthwise = d.groups == d.src.shape[1] == d.dst.shape[1]
    is_long = p.lib.lanes == 8 and d.dst.shape[-1] > _LONGEST_SIGNAL
    if d.src.ndim == 3 and (is_depthwise or is_long):
        d = _as_one_row(d)
    bias, residual, activation = d.epilogue
    order = channels_last(d.src.ndim)
    d = replace(
        d,
        epilogue=Epilogue(
            bias and p.source(bias), residual and p.source(residual, order), activation
        ),
    )
    desc = None
    is_slow = quirks.is_slow_to_choose(d.window, d.dst.shape[-1])
    if is_slow or quirks.has_wide_edge(d.window):
        if quirks.is_sparse(d.window) and not is_slow:
            desc = _direct(p, d, may_leak)
        if desc is None or not desc.implementation.startswith(("brgconv", "brg_conv")):
            src, window = quirks.without_edge(p, d.src, d.window)
            d, desc = replace(d, src=src, window=window), None
    desc = desc or _direct(p, d, may_leak)
    if desc is None and any(d.window.before):  # AVX2's kernel refuses some paddings.
        src, window = _unpadded(d.src, d.window)
        if desc := _direct(p, replace(d, src=src, window=window), may_leak):
            d = replace(d, src=_with_padding(p, d.src, src, d.window))
    if desc is not None:
        _add(p, desc, d)
        return desc
    # A GEMM is left. An activation as its post-op can take thrice its own time, and with a residual
    # it gives way to reference code.
    rest = d.epilogue._replace(bias=None)
    dst = p.target(d.dst, d.dst.order) if any(rest) else d.dst
    bare = replace(d, dst=dst, epilogue=Epilogue(d.epilogue.bias))
    last, free, plain = _layouts(p, d.src.ndim)
    is_narrow = d.dst.shape[1] // d.groups < _FEWEST_OUTPUTS
    layouts = (plain, free, last) if is_narrow else (last, free, plain)
    desc = best(partial(_forward, p, bare, layout, layout is free) for layout in layouts)
    _add(p, desc, bare)
    _finish(p, dst, rest)
    return desc


def _as_one_row(d: Convolution) -> Convolution:
    """oneDNN's fast kernels take depthwise filters and long signals only with two spatial axes."""
    window = Window(*((idle, *axis) for idle, axis in zip((1, 1, 1, 0, 0), d.window, strict=True)))
    residual = d.epilogue.residual
    epilogue = d.epilogue._replace(residual=residual and residual.insert(2))
    tensors = {"dst": d.dst.insert(2), "src": d.src.insert(2), "weight": d.weight.insert(2)}
    return replace(d, window=window, epilogue=epilogue, **tensors)  # type: ignore[arg-type]


def _unpadded(src: Tensor, window: Window) -> tuple[Tensor, Window]:
    """Return the form of an input that holds its padding, and the window to slide over that."""
    sizes, none = padded(window, src.shape[2:]), (0,) * len(window.before)
    whole = src.like(src.shape[:2] + sizes, channels_last(src.ndim))
    return whole, window._replace(before=none, after=none)


def _with_padding(p: Program, src: Tensor, like: Tensor, window: Window) -> Tensor:
    inside = whole = p.temporary(like, channels_last(src.ndim))
    for axis, before in enumerate(window.before[:-1], start=2):
        end = before + src.shape[axis]
        p.fill(inside.narrow(axis, 0, before), 0)
        p.fill(inside.narrow(axis, end, whole.shape[axis] - end), 0)
        inside = inside.narrow(axis, before, src.shape[axis])
    p.pad(src, inside, src.ndim - 1, window.before[-1])
    return whole


def _forward(
    p: Program, d: Convolution, layout: Layout, is_blocked: bool, may_leak: bool = False
) -> PrimitiveDesc:
    weight = p.any_layout(_grouped(_as_read(d), d.groups))
    desc = PrimitiveDesc(
        p.lib,
        "convolution_forward",
        Prop.forward_inference,
        Alg.convolution_direct,
        *(layout(d.src), weight, p.layout(d.epilogue.bias), layout(d.dst)),
        *geometry(d.window),
        post_ops=post_ops(p, d.epilogue),
    )
    return quirks.for_convolution(desc, d.src, _as_read(d), d.window, is_blocked, may_leak)


def _direct(p: Program, d: Convolution, may_leak: bool) -> PrimitiveDesc | None:
    """Return a kernel that is known to be fast, if any layout has one."""
    last, free, plain = _layouts(p, d.src.ndim)
    if d.epilogue.residual is not None:
        layouts = [last]
    elif d.dst.is_dense(channels_last(d.src.ndim)) or not d.dst.is_dense():
        layouts = [last, free]
    elif prod(d.weight.shape[1:]) <= _THIN_FILTER and d.groups == 1 and not d.epilogue.activation:
        layouts = [plain, free, last]
    else:
        layouts = [free, last]
    for layout in layouts:
        with suppress(UnsupportedError):
            desc = _forward(p, d, layout, layout is free, may_leak)
            if not desc.is_reference and (layout is plain or "gemm:" not in desc.implementation):
                return desc
    return None


def _add(p: Program, desc: PrimitiveDesc, d: Convolution) -> None:
    weight = _grouped(d.weight, d.groups)
    inputs = {
        Arg.SRC: d.src,
        Arg.WEIGHTS: p.packed(weight, desc.memory_desc(Arg.WEIGHTS)) if d.packed else weight,
        Arg.BIAS: d.epilogue.bias,
        post_op_operand(0): d.epilogue.residual,
    }
    p.add(desc, inputs, {Arg.DST: d.dst})


def _finish(p: Program, dst: Tensor, epilogue: Epilogue) -> None:
    """Apply an epilogue in place, after the convolution."""
    bias, residual, activation = epilogue
    addends = [t for t in (bias and bias.insert(1, dst.ndim - 2), residual) if t is not None]
    if activation is not None and not addends:
        apply(p, eltwise(activation), flat := dst.like((dst.size,)), flat)
    for addend in addends:
        fused = [eltwise(activation)] if activation and addend is addends[-1] else []
        combine(p, Alg.binary_add, dst, addend, dst, fused)


def _transposed(p: Program, d: Convolution) -> None:
    """Run the gradient of a convolution, then the epilogue.

    oneDNN's deconvolution does the same inside, where a leaking kernel could not be skipped.
    """
    is_depthwise = d.groups == d.src.shape[1] == d.dst.shape[1]
    if d.src.ndim == 3 and is_depthwise:
        d = _as_one_row(d)
    last, free, plain = _layouts(p, d.src.ndim)
    # Reorders take most of a depthwise filter's time, and are fastest from row-major to blocks.
    is_row_major = is_depthwise and d.groups > 1 and d.src.is_dense() and d.dst.is_dense()
    weight = _grouped(d.weight, d.groups)
    dst = reached = p.target(d.dst, None if is_row_major else channels_last(d.src.ndim))
    for axis, (k, step, dilation, before, _) in enumerate(zip(*d.window, strict=True), start=2):
        end = (d.src.shape[axis] - 1) * step + (k - 1) * dilation + 1 - before
        if dst.shape[axis] >= end + step:  # oneDNN refuses an output with room for a further step.
            reached = reached.narrow(axis, 0, max(end, 0))
    if reached != dst:
        p.fill(dst, 0)

    def chooser(layout: Layout) -> Chooser:
        weights = p.any_layout(_grouped(_as_read(d), d.groups))
        args = layout(reached), weights, layout(d.src), *geometry(d.window), None
        kind = "convolution_backward_data", Alg.convolution_direct
        return lambda: quirks.for_convolution(
            PrimitiveDesc(p.lib, *kind, *args), reached, _as_read(d), d.window
        )

    if reached.size:
        desc = best(map(chooser, (free, last, plain) if is_row_major else (last, free, plain)))
        packed = p.packed(weight, desc.memory_desc(Arg.WEIGHTS)) if d.packed else weight
        p.add(desc, {Arg.DIFF_DST: d.src, Arg.WEIGHTS: packed}, {Arg.DIFF_SRC: reached})
    _finish(p, dst, d.epilogue)


def weight_gradient(p: Program, d: WeightGradient) -> None:
    weight = _grouped(d.dst, d.groups)
    if quirks.spoils_gradient(d.dst, d.window):
        src, window = _unpadded(d.src, d.window)
        d = replace(d, src=_with_padding(p, d.src, src, d.window), window=window)

    def chooser(layout: Layout) -> Chooser:
        args = (
            layout(d.src),
            p.any_layout(weight),
            None,
            layout(d.grad_output),
            *geometry(d.window),
        )
        kind = "convolution_backward_weights", Alg.convolution_direct
        return lambda: quirks.for_convolution(
            PrimitiveDesc(p.lib, *kind, *args, None), d.src, d.dst, d.window
        )

    desc = best(map(chooser, _layouts(p, d.src.ndim)))
    p.add(desc, {Arg.SRC: d.src, Arg.DIFF_DST: d.grad_output}, {Arg.DIFF_WEIGHTS: weight})
