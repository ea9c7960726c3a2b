"""Copies, activations and binary operators."""

from __future__ import annotations

from collections.abc import Sequence

from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.binding.primitive_desc import PostOp, PrimitiveDesc
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir.activations import Activation
from primitive_cache.ir.descriptors import Binary, Epilogue, Unary
from primitive_cache.ir.tensors import Tensor, coalesce

# name: the algorithm, and its parameters if they are not the activation's own
_ELTWISE: dict[str, tuple[Alg, tuple[float, float] | None]] = {
    "relu": (Alg.eltwise_relu, None),
    "leaky_relu": (Alg.eltwise_relu, None),
    "elu": (Alg.eltwise_elu, None),
    "gelu": (Alg.eltwise_gelu_erf, None),
    "gelu_tanh": (Alg.eltwise_gelu_tanh, None),
    "silu": (Alg.eltwise_swish, (1.0, 0.0)),
    "sigmoid": (Alg.eltwise_logistic, None),
    "tanh": (Alg.eltwise_tanh, None),
    "hardswish": (Alg.eltwise_hardswish, (1 / 6, 0.5)),
    "clamp": (Alg.eltwise_clip, None),
    # Only graphs have these.
    "affine": (Alg.eltwise_linear, None),
    "swish": (Alg.eltwise_swish, None),
    "hardsigmoid": (Alg.eltwise_hardsigmoid, (1 / 6, 0.5)),
    "square": (Alg.eltwise_square, None),
    "abs": (Alg.eltwise_abs, None),
}
_BINARY = {
    "add": Alg.binary_add,
    "sub": Alg.binary_sub,
    "mul": Alg.binary_mul,
    "div": Alg.binary_div,
    "maximum": Alg.binary_max,
    "minimum": Alg.binary_min,
}
_MOST_BROADCAST_AXES = 5


def eltwise(function: Activation) -> tuple[Alg, float, float]:
    algorithm, fixed = _ELTWISE[function.name]
    alpha, beta = fixed or (function.alpha, function.beta)
    return algorithm, alpha, beta


def post_ops(p: Program, epilogue: Epilogue) -> list[PostOp]:
    ops: list[PostOp] = []
    if epilogue.residual is not None:
        ops.append((Alg.binary_add, MemoryDesc.strided(p.lib, epilogue.residual)))
    if epilogue.activation is not None:
        ops.append(eltwise(epilogue.activation))
    return ops


def unary(p: Program, d: Unary) -> None:
    order, flat = d.dst.order, (d.dst.size,)
    src, dst = p.source(d.src, order).like(flat), p.target(d.dst, order).like(flat)
    apply(p, eltwise(d.function), src, dst)


def apply(p: Program, function: tuple[Alg, float, float], src: Tensor, dst: Tensor) -> None:
    """Add an elementwise primitive, on dense tensors of one layout."""
    algorithm, alpha, beta = function
    layouts = p.layout(src), p.layout(dst)
    desc = PrimitiveDesc(
        p.lib, "eltwise_forward", Prop.forward_inference, algorithm, *layouts, alpha, beta
    )
    p.add(desc, {Arg.SRC: src}, {Arg.DST: dst})


def binary(p: Program, d: Binary) -> None:
    left, right = d.left, d.right
    if left.size < right.size and d.kind not in ("sub", "div"):
        left, right = right, left
    combine(p, _BINARY[d.kind], left, right, p.target(d.dst, d.dst.order))


def combine(
    p: Program,
    algorithm: Alg,
    left: Tensor,
    right: Tensor,
    dst: Tensor,
    after: Sequence[PostOp] = (),
) -> None:
    """Add a binary primitive that writes to the dense `dst`.

    oneDNN has fast code only where the right operand alone broadcasts, and in some patterns only.
    Anything else is first expanded.
    """
    order = dst.order
    left = p.source(left.broadcast(dst.shape), order)
    right = p.source(right.insert(0, dst.ndim - right.ndim), order)
    dst, left, wide = coalesce(dst, left, right.broadcast(dst.shape))
    right = wide.like(tuple(n if s else 1 for n, s in zip(wide.shape, wide.strides, strict=True)))

    def choose() -> PrimitiveDesc:
        return PrimitiveDesc(
            p.lib, "binary", algorithm, *map(p.layout, (left, right, dst)), post_ops=after
        )

    if dst.ndim > _MOST_BROADCAST_AXES or (desc := choose()).is_reference:
        left, right, dst = (t.like((dst.size,)) for t in (left, p.source(wide), dst))
        desc = choose()
    p.add(desc, {Arg.SRC: left, Arg.SRC_1: right}, {Arg.DST: dst})
