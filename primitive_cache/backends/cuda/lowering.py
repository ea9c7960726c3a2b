"""Descriptors as kernel launches and GEMMs."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from primitive_cache.backends import assembly
from primitive_cache.backends.cuda.program import BLOCK, NO_ACTIVATION, Program, float_word, packets
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir import taps
from primitive_cache.ir.tensors import Dims, Tensor, channels_last, coalesce
from primitive_cache.ir.windows import Window

_FORMULAS = {
    "add": "x[0] + x[1]",
    "sub": "x[0] - x[1]",
    "mul": "x[0] * x[1]",
    "div": "x[0] / x[1]",
    "maximum": "maximum(x[0], x[1])",
    "minimum": "minimum(x[0], x[1])",
}
_WARP, _LARGEST_TEAM, _MOST_HELD = 32, 1024, 32  # The last counts floats in a thread's registers.
_UNFOLD_BYTES = 64 << 20  # A convolution's matrix is made and multiplied in parts of this size.


def _batch_norm(p: Program, d: ds.BatchNorm) -> None:
    vectors = [d.mean, d.variance]
    formula = "(x[0] - x[1]) * rsqrtf(x[2] + alpha)"
    for sign, vector in (("*", d.weight), ("+", d.bias)):
        if vector is not None:
            vectors.append(vector)
            formula += f" {sign} x[{len(vectors)}]"
    p.map(formula, d.dst, d.src, *(v.insert(1, d.src.ndim - 2) for v in vectors), alpha=d.eps)


def _along_rows(
    p: Program,
    mode: str,
    matrices: tuple[Tensor, Tensor],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
) -> None:
    """Rows whose lengths round up to the same power of two share one compiled kernel."""
    src, dst = matrices
    rows, columns = src.shape
    needed = 1 << (packets(src, columns) - 1).bit_length()
    team = min(max(needed // 4, _WARP), _LARGEST_TEAM)
    held = max(needed // team, 1)
    p.launch(
        "rows",
        rows * team,
        (dst, src, weight and p.source(weight), bias and p.source(bias)),
        (rows, columns, float_word(eps)),
        BLOCK if team == _WARP else team,
        MODE=mode,
        TEAM=team,
        HELD=held if held * 16 // src.itemsize <= _MOST_HELD else 0,
        WEIGHT=int(weight is not None),
        BIAS=int(bias is not None),
    )


def _softmax(p: Program, d: ds.Softmax) -> None:
    _along_rows(p, "LOG_SOFTMAX" if d.log else "SOFTMAX", p.rows(d.src, d.dst, [d.axis]))


def _layer_norm(p: Program, d: ds.LayerNorm) -> None:
    matrices = p.rows(d.src, d.dst, range(d.src.ndim - d.axes, d.src.ndim))
    _along_rows(p, "LAYER_NORM", matrices, d.weight, d.bias, d.eps)


def _slide(
    p: Program,
    mode: str,
    window: Window,
    tensors: tuple[Tensor, Tensor, Tensor | None],
    sizes: Dims,
    positions: range,
    epilogue: ds.Epilogue = ds.Epilogue(),  # noqa: B008
    groups: int = 1,
) -> None:
    """Launch `window.cu` on (dst, src, weight), for some of the output positions."""

    def three(values: Dims, filler: int = 1) -> Dims:
        return (filler,) * (3 - len(values)) + values

    def listed(values: Dims) -> str:
        return ", ".join(map(str, three(values)))

    src = tensors[1]
    total = len(positions) * packets(src, src.shape[1] // groups)
    if mode == "UNFOLD":
        total *= groups * prod(window.kernel)
    name, alpha, beta = epilogue.activation or NO_ACTIVATION
    words = float_word(alpha), float_word(beta), total, positions.start, src.shape[1], groups
    p.launch(
        "window",
        total,
        (*tensors, epilogue.bias, epilogue.residual),
        (*words, *three(src.shape[2:]), *three(sizes), *three(window.before, 0)),
        MODE=mode,
        SIZE=listed(window.kernel),
        STRIDE=listed(window.stride),
        DILATION=listed(window.dilation),
        BIAS=int(epilogue.bias is not None),
        RESIDUAL=int(epilogue.residual is not None),
        FINISH=f"act_{name}",
    )


def _pooling(p: Program, d: ds.Pooling) -> None:
    order = channels_last(d.src.ndim)
    tensors = p.target(d.dst, order), p.source(d.src, order), None
    _slide(
        p, d.kind.upper(), d.window, tensors, d.dst.shape[2:], range(d.dst.size // d.dst.shape[1])
    )


def _finish(p: Program, dst: Tensor, epilogue: ds.Epilogue, spatial: int = 0) -> None:
    bias, residual, activation = epilogue
    if bias or residual or activation:
        p.activate(
            activation, dst, dst, *(t for t in (bias and bias.insert(1, spatial), residual) if t)
        )


def _convolution(p: Program, d: ds.Convolution) -> None:
    if d.transposed:
        raise UnsupportedError("CUDA has no transposed convolution, and no conv_backward")
    order, sizes = channels_last(d.src.ndim), d.dst.shape[2:]
    src, dst = p.source(d.src, order), p.target(d.dst, order)
    channels, outputs, groups = src.shape[1], dst.shape[1], d.groups
    positions = range(dst.size // outputs)
    if channels == outputs == groups:
        weight = p.weights(d.weight, (*order[1:], 0), d.packed)
        bias, residual, activation = d.epilogue
        epilogue = ds.Epilogue(
            bias and p.source(bias), residual and p.source(residual, order), activation
        )
        _slide(p, "DEPTHWISE", d.window, (dst, src, weight), sizes, positions, epilogue)
        return
    depth = prod(d.weight.shape[1:])
    right = p.weights(d.weight, order, d.packed).like((groups, outputs // groups, depth)).swap(1, 2)
    products = dst.like((len(positions), groups, outputs // groups)).swap(0, 1)
    if (
        depth * groups == channels
        and sizes == src.shape[2:]
        and not any(d.window.before + d.window.after)
    ):
        p.gemm(products, src.like((len(positions), groups, depth)).swap(0, 1), right)
    else:
        part = min(len(positions), max(_UNFOLD_BYTES // (groups * depth * src.itemsize), 1))
        matrix = p.temporary(src.like((part, groups, depth)))
        for start in positions[::part]:
            run = positions[start : start + part]
            _slide(p, "UNFOLD", d.window, (matrix, src, None), sizes, run, groups=groups)
            p.gemm(
                products.narrow(1, start, len(run)), matrix.narrow(0, 0, len(run)).swap(0, 1), right
            )
    _finish(p, dst, d.epilogue, len(sizes))


def _matrices(p: Program, tensor: Tensor) -> Tensor:
    """Return a stack of matrices that cuBLAS can read, by rows or by columns."""
    if 1 in tensor.strides[-2:] and 1 not in tensor.shape[-2:]:
        return tensor
    return p.source(tensor)


def _linear(p: Program, d: ds.Linear) -> None:
    src, weight = p.factors(d.src, d.weight)
    dst = p.target(d.dst)
    p.gemm(dst.like((src.shape[0], dst.shape[-1])), src, _matrices(p, weight.swap(0, 1)))
    _finish(p, dst, d.epilogue)


def _matmul(p: Program, d: ds.Matmul) -> None:
    dst, batch = p.target(d.dst), d.dst.shape[:-2]
    stacks = []
    for operand in (d.left, d.right):
        stack = _matrices(p, operand)
        steps = coalesce(
            dst.view(batch, dst.strides[:-2]),
            stack.view(stack.shape[:-2], stack.strides[:-2]).broadcast(batch),
        )[1]
        if steps.ndim > 1:  # cuBLAS takes one stride from matrix to matrix.
            stack = p.source(operand.broadcast(batch + operand.shape[-2:]))
            steps = stack.view((1,), (prod(stack.shape[-2:]),))
        stacks.append(
            stack.view((prod(batch), *stack.shape[-2:]), steps.strides + stack.strides[-2:])
        )
    p.gemm(dst.like((prod(batch), *dst.shape[-2:])), *stacks)


def _blend(p: Program, d: ds.Blend) -> None:
    order = d.dst.order
    tensor = p.source(d.src, order)
    for axis, along in enumerate(d.taps, start=2):
        if taps.keeps(along, tensor.shape[axis]):
            continue
        weights: list[float] = []
        places: dict[tuple[float, ...], int] = {}
        for tap in along:
            if places.setdefault(tap.weights, len(weights)) == len(weights):
                weights += tap.weights
        table = [(tap.start, len(tap.weights), places[tap.weights]) for tap in along]
        dst, inner = p.temporary(tensor.narrow(axis, 0, len(along)), order), tensor.strides[axis]
        total = dst.size // inner * packets(dst, inner)
        tensors = dst, tensor, p.constant(table, "int32"), p.constant(weights, "float32")
        p.launch("blend", total, tensors, (total, tensor.shape[axis], len(along), inner))
        tensor = dst
    p.copy(tensor, d.dst)


def _resample(p: Program, d: ds.Resample) -> None:
    def along(size: int, count: int) -> taps.Taps:
        if d.kind == "nearest":
            return taps.nearest(size, count, size / count, 0.5)
        return taps.interpolated(size, count, size / count, corners=False, cubic=False)

    _blend(p, ds.Blend(d.dst, d.src, tuple(map(along, d.src.shape[2:], d.dst.shape[2:]))))


_LOWERINGS: dict[type, Callable[[Program, Any], None]] = {
    ds.Fill: assembly.fill,
    ds.Copy: assembly.copy,
    ds.Unary: lambda p, d: p.activate(d.function, d.dst, d.src),
    ds.Binary: lambda p, d: p.map(_FORMULAS[d.kind], d.dst, d.left, d.right),
    ds.BatchNorm: _batch_norm,
    ds.Softmax: _softmax,
    ds.LayerNorm: _layer_norm,
    ds.Reduce: lambda p, d: _along_rows(p, d.kind.upper(), p.rows(d.src, d.dst, d.axes)),
    ds.Pooling: _pooling,
    ds.Convolution: _convolution,
    ds.Linear: _linear,
    ds.Matmul: _matmul,
    ds.Blend: _blend,
    ds.Resample: _resample,
}


def assemble(descriptor: ds.Descriptor) -> Program:
    if type(descriptor) not in _LOWERINGS:
        raise UnsupportedError("CUDA has no conv_backward")
    program = Program()
    _LOWERINGS[type(descriptor)](program, descriptor)
    program.deliver()
    return program
