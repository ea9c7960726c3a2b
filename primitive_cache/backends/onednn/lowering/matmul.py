"""Linear layers and matrix products."""

from __future__ import annotations

import functools
from contextlib import suppress
from math import prod

import numpy as np

from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.library import Library
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc, data_type_of
from primitive_cache.backends.onednn.binding.primitive_desc import (
    PostOp,
    PrimitiveDesc,
    post_op_operand,
)
from primitive_cache.backends.onednn.lowering.pointwise import combine, post_ops
from primitive_cache.backends.onednn.lowering.quirks import best
from primitive_cache.backends.onednn.plan import Buffer
from primitive_cache.backends.onednn.program import Program
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.descriptors import Attention, Epilogue, Linear, Matmul
from primitive_cache.ir.tensors import Dims, Tensor, dense_strides

# The weight layout that oneDNN picks for this many rows is as fast for any other number, so a
# linear layer needs one packed copy.
TYPICAL_ROWS = 64
_MANY_ROWS, _LARGE = 8, 1 << 16
_FEW_ROWS = 8  # Up to here, an inner product beats a matmul on unpacked weights.


@functools.lru_cache(64)
def usual_layout(lib: Library, weight: Dims, dtype: str) -> MemoryDesc:
    shapes = (TYPICAL_ROWS, weight[1]), (TYPICAL_ROWS, weight[0])
    src, dst = (MemoryDesc.strided(lib, Tensor(s, dense_strides(s), dtype)) for s in shapes)
    args = src, MemoryDesc.tagged(lib, weight, data_type_of(dtype)), None, dst
    return PrimitiveDesc(lib, "inner_product_forward", Prop.forward_inference, *args).memory_desc(
        Arg.WEIGHTS
    )


@functools.lru_cache(64)
def _matmul_layout(lib: Library, weight: Dims) -> MemoryDesc | None:
    """In 3.2, the AVX-512 matmul reads an inner product's weights, and blocks many rows better.

    Later, the inner product is that matmul.
    """
    is_better = lib.version < (3, 4) and lib.lanes == 16 and prod(weight) >= _LARGE
    return usual_layout(lib, weight, "float32").transposed() if is_better else None


def inner_product(
    p: Program, src: Tensor, weights: MemoryDesc | None, dst: Tensor, epilogue: Epilogue
) -> PrimitiveDesc:
    args = Prop.forward_inference, p.layout(src), weights, p.layout(epilogue.bias), p.layout(dst)
    return PrimitiveDesc(p.lib, "inner_product_forward", *args, post_ops=post_ops(p, epilogue))


def _product(
    p: Program, src: Tensor, weights: MemoryDesc | None, dst: Tensor, epilogue: Epilogue
) -> PrimitiveDesc:
    """Return a matmul, which takes its bias as a row."""
    args = p.layout(src), weights, p.layout(epilogue.bias), p.layout(dst)
    return PrimitiveDesc(p.lib, "matmul", *args, post_ops=post_ops(p, epilogue))


def add_product(
    p: Program,
    desc: PrimitiveDesc,
    src: Tensor,
    weights: Tensor | Buffer,
    dst: Tensor,
    epilogue: Epilogue,
) -> None:
    operands = {Arg.BIAS: epilogue.bias, post_op_operand(0): epilogue.residual}
    p.add(desc, {Arg.SRC: src, Arg.WEIGHTS: weights, **operands}, {Arg.DST: dst})


def linear(p: Program, d: Linear) -> None:
    outputs, inputs = d.weight.shape
    rows = d.dst.size // outputs
    dst = p.target(d.dst).like((rows, outputs))
    bias = d.epilogue.bias and p.source(d.epilogue.bias)
    residual = d.epilogue.residual and p.source(d.epilogue.residual).like(dst.shape)
    src, weight = p.factors(d.src, d.weight)
    after = Epilogue(bias, residual, d.epilogue.activation)
    with_row = after._replace(bias=bias and bias.like((1, outputs)))

    def add(desc: PrimitiveDesc, weights: Tensor | Buffer) -> None:
        add_product(p, desc, src, weights, dst, with_row if desc.kind == "matmul" else after)

    if d.packed and inputs:
        usual = usual_layout(p.lib, weight.shape, src.dtype)
        is_many = rows >= _MANY_ROWS and src.dtype == "float32"
        if is_many and (layout := _matmul_layout(p.lib, weight.shape)):
            with suppress(UnsupportedError):
                desc = _product(p, src, layout, dst, with_row)
                if desc.implementation.startswith("brg"):
                    return add(desc, p.packed(weight, usual)._replace(layout=layout))
        choose = functools.partial(inner_product, p, src, dst=dst, epilogue=after)
        read = weight._replace(dtype=src.dtype)
        desc = best([lambda: choose(usual), lambda: choose(p.any_layout(read))])
        layout = usual if desc.takes(Arg.WEIGHTS, usual) else desc.memory_desc(Arg.WEIGHTS)
        return add(desc, p.packed(weight, layout))
    if rows <= _FEW_ROWS and weight.is_dense():
        weight = p.source(weight)
        return add(inner_product(p, src, p.layout(weight), dst, after), weight)
    weight = _matrix(p, weight.swap(0, 1), False)
    return add(_product(p, src, p.layout(weight), dst, with_row), weight)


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
    desc = PrimitiveDesc(p.lib, "matmul", p.layout(left), p.layout(right), None, p.layout(dst))
    if desc.is_reference:
        left, right, dst = p.source(left), p.source(right), p.target(dst)
        desc = PrimitiveDesc(p.lib, "matmul", p.layout(left), p.layout(right), None, p.layout(dst))
    p.add(desc, {Arg.SRC: left, Arg.WEIGHTS: right}, {Arg.DST: dst})


def attention(p: Program, d: Attention) -> None:
    """Compute all scores at once, with kernels for this shape alone. That suits short inputs.

    A row that sees no key gives NaN here.
    """
    keep = [axis for axis, n in enumerate(d.dst.shape) if n > 1 or axis >= d.dst.ndim - 2]
    dst, query, key, value = (
        t.unbroadcast().permute(keep) for t in (d.dst, d.query, d.key, d.value)
    )
    scores = p.temporary(dst.like((*dst.shape[:-1], key.shape[-2])))
    mask = d.mask and d.mask.unbroadcast().permute(keep)
    if d.is_causal:
        mask = p.constant(np.where(np.tri(scores.shape[-2], key.shape[-2]), 0, -np.inf), dst.dtype)

    def multiply(left: Tensor, right: Tensor, result: Tensor, after: list[PostOp]) -> None:
        layouts = p.layout(left), p.layout(right), None, p.layout(result)
        desc = PrimitiveDesc(p.lib, "matmul", *layouts, post_ops=after)
        if desc.is_reference:
            raise UnsupportedError("oneDNN has no fast product for these heads")
        p.add(desc, {Arg.SRC: left, Arg.WEIGHTS: right}, {Arg.DST: result})

    scaling: list[PostOp] = [] if d.scale == 1 else [(Alg.eltwise_linear, d.scale, 0.0)]
    multiply(query, key.swap(-2, -1), scores, scaling)
    if mask:
        combine(p, Alg.binary_add, scores, mask, scores)
    rows = scores.like((scores.size // scores.shape[-1], scores.shape[-1]))
    args = Prop.forward_inference, Alg.softmax_accurate, p.layout(rows), p.layout(rows), 1
    p.add(PrimitiveDesc(p.lib, "softmax_forward", *args), {Arg.SRC: rows}, {Arg.DST: rows})
    multiply(scores, value, dst, [])
