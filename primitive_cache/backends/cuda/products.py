"""Convolutions, linear layers and matrix products, as GEMMs."""

from __future__ import annotations

from math import prod

from primitive_cache.backends.cuda.program import NO_ACTIVATION, TILED_BLOCK, Program, float_word
from primitive_cache.backends.cuda.windows import slide
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.tensors import Dims, Tensor, channels_last, coalesce

_UNFOLD_BYTES = 64 << 20  # A convolution's matrix is made and multiplied in parts of this size.
_MOST_TILED_OUTPUTS = 256  # With more in a group, cuBLAS gains more than writing the matrix costs.
_FEWEST_GROUPED_OUTPUTS = 8  # With fewer, a tile is nearly all padding.
# Where tiles are too few to fill a large GPU, cuBLAS is quicker on a deeper filter than this.
_ENOUGH_TILES, _DEEPEST_ALONE = 128, 4608
_TILE_POSITIONS, _TILE_OUTPUTS = 128, 64  # As in convolve.cu.


def _finish(p: Program, dst: Tensor, epilogue: ds.Epilogue, spatial: int = 0) -> None:
    bias, residual, activation = epilogue
    if bias or residual or activation:
        p.activate(
            activation, dst, dst, *(t for t in (bias and bias.insert(1, spatial), residual) if t)
        )


def _dense_epilogue(p: Program, d: ds.Convolution) -> ds.Epilogue:
    bias, residual, activation = d.epilogue
    order = channels_last(d.dst.ndim)
    return ds.Epilogue(bias and p.source(bias), residual and p.source(residual, order), activation)


def _tiles(d: ds.Convolution) -> int:
    positions, outputs = d.dst.size // d.dst.shape[1], d.dst.shape[1] // d.groups
    return -(-positions // _TILE_POSITIONS) * d.groups * -(-outputs // _TILE_OUTPUTS)


def _gains_from_tiles(d: ds.Convolution) -> bool:
    outputs, fewest = d.dst.shape[1] // d.groups, _FEWEST_GROUPED_OUTPUTS if d.groups > 1 else 1
    is_spread = _tiles(d) >= _ENOUGH_TILES or prod(d.weight.shape[1:]) <= _DEEPEST_ALONE
    return d.src.dtype == "float16" and fewest <= outputs <= _MOST_TILED_OUTPUTS and is_spread


def _convolve(p: Program, d: ds.Convolution, dst: Tensor, src: Tensor, weight: Tensor) -> None:
    bias, residual, activation = _dense_epilogue(p, d)
    name, alpha, beta = activation or NO_ACTIVATION
    positions, outputs, window = dst.size // dst.shape[1], dst.shape[1] // d.groups, d.window
    counts = positions, d.groups, weight.shape[1], outputs, prod(window.kernel)
    maps = *src.shape[2:], *dst.shape[2:], *window.before
    filters = *window.kernel, *window.stride, *window.dilation
    p.launch(
        "convolve",
        _tiles(d) * TILED_BLOCK,
        (dst, src, weight, bias, residual),
        (float_word(alpha), float_word(beta), *counts, *maps, *filters),
        TILED_BLOCK,
        HALVES=0b11111,  # Absent tensors too, so that one compile serves with and without them.
        RANK=src.ndim - 2,
        FINISH=f"act_{name}",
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
        epilogue = _dense_epilogue(p, d)
        slide(p, "DEPTHWISE", d.window, (dst, src, weight), sizes, positions, epilogue)
        return
    weight, depth = p.weights(d.weight, order, d.packed), prod(d.weight.shape[1:])
    if p.has_tiles and _gains_from_tiles(d):
        _convolve(p, d, dst, src, weight)
        return
    right = weight.like((groups, outputs // groups, depth)).swap(1, 2)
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
