"""Convolutions, linear layers and matrix products, as GEMMs."""

from __future__ import annotations

from math import prod

from primitive_cache.backends.cuda.program import Program
from primitive_cache.backends.cuda.windows import slide
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.tensors import Dims, Tensor, channels_last, coalesce

_UNFOLD_BYTES = 64 << 20  # A convolution's matrix is made and multiplied in parts of this size.


def _finish(p: Program, dst: Tensor, epilogue: ds.Epilogue, spatial: int = 0) -> None:
    bias, residual, activation = epilogue
    if bias or residual or activation:
        p.activate(
            activation, dst, dst, *(t for t in (bias and bias.insert(1, spatial), residual) if t)
        )


def convolution(p: Program, d: ds.Convolution) -> None:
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
        slide(p, "DEPTHWISE", d.window, (dst, src, weight), sizes, positions, epilogue)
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
            slide(p, "UNFOLD", d.window, (matrix, src, None), sizes, run, groups=groups)
            p.gemm(
                products.narrow(1, start, len(run)), matrix.narrow(0, 0, len(run)).swap(0, 1), right
            )
    _finish(p, dst, d.epilogue, len(sizes))


def _matrices(p: Program, tensor: Tensor) -> Tensor:
    """Return a stack of matrices that cuBLAS can read, by rows or by columns."""
    if 1 in tensor.strides[-2:] and 1 not in tensor.shape[-2:] and 0 not in tensor.strides[-2:]:
        return tensor
    return p.source(tensor)


def linear(p: Program, d: ds.Linear) -> None:
    src, weight = p.factors(d.src, d.weight)
    dst = p.target(d.dst)
    p.gemm(dst.like((src.shape[0], dst.shape[-1])), src, _matrices(p, weight.swap(0, 1)))
    _finish(p, dst, d.epilogue)


def stack(p: Program, operand: Tensor, batch: Dims) -> Tensor:
    """Return an operand's matrices along one axis, since cuBLAS takes one stride between them."""
    matrices = _matrices(p, operand)
    steps = matrices.view(matrices.shape[:-2], matrices.strides[:-2]).broadcast(batch)
    steps = coalesce(steps.like(batch), steps)[1]
    if steps.ndim > 1:
        matrices = p.source(operand.broadcast(batch + operand.shape[-2:]))
        steps = matrices.view((1,), (prod(matrices.shape[-2:]),))
    return matrices.view((prod(batch), *operand.shape[-2:]), steps.strides + matrices.strides[-2:])


def matmul(p: Program, d: ds.Matmul) -> None:
    dst, batch = p.target(d.dst), d.dst.shape[:-2]
    factors = stack(p, d.left, batch), stack(p, d.right, batch)
    p.gemm(dst.like((prod(batch), *dst.shape[-2:])), *factors)
