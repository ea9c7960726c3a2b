"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from primitive_cache.dispatch import arrays, checks
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.checks import read_activation
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import InputError
from primitive_cache.ir.descriptors import Descriptor, Epilogue, Fill, Linear, Matmul
from primitive_cache.ir.key import LinearOptions
from primitive_cache.ir.precision import for_linear, read_precision
from primitive_cache.ir.tensors import Dims, Tensor
from primitive_cache.ops import layout, reduction


def out_features(weight: Dims) -> int:
    if len(weight) != 2:
        raise InputError(f"weight must have shape (out_features, in_features), not {weight}")
    return weight[0]


def _result_shape(src: Dims, weight: Dims) -> Dims:
    outputs = out_features(weight)
    if src[-1:] != weight[1:]:
        raise InputError(f"input of shape {src} must end in the {weight[1]} in_features of weight")
    return (*src[:-1], outputs)


@rule("linear", "input", "weight", "bias?", "residual?", options=LinearOptions)
def _linear(
    output: Output,
    src: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Any,
    packed: bool,
    precision: Any,
) -> Descriptor:
    shape = _result_shape(src.shape, weight.shape)
    checks.shaped("bias", bias, shape[-1:])
    checks.shaped("residual", residual, shape)
    function = None if activation is None else read_activation(activation)
    may_lower = packed and src.dtype == "float32"
    lowered = for_linear(read_precision(precision), weight.shape) if may_lower else None
    return Linear(output(shape), src, weight, Epilogue(bias, residual, function), packed, lowered)


@rule("matmul", "input", "other")
def _matmul(output: Output, input: Tensor, other: Tensor) -> Descriptor:
    both = f"input of shape {input.shape} and other of shape {other.shape}"
    if not input.ndim or not other.ndim:
        raise InputError(f"{both} must each have at least one dimension")
    left = input.insert(0) if input.ndim == 1 else input
    right = other.insert(1) if other.ndim == 1 else other
    if left.shape[-1] != right.shape[-2]:
        raise InputError(f"{both} have different inner sizes")
    batch = checks.broadcast(left.shape[:-2], right.shape[:-2], f"{both} do not broadcast")
    dst = output((*batch, *input.shape[-2:-1], *(other.shape[-1:] if other.ndim > 1 else ())))
    if not left.shape[-1]:
        return Fill(dst, 0.0)
    dst = dst.insert(len(batch), input.ndim == 1)
    dst = dst.insert(dst.ndim, other.ndim == 1)
    return Matmul(dst, left.insert(0, dst.ndim - left.ndim), right.insert(0, dst.ndim - right.ndim))


def linear(input: Array, weight: Array, bias: Array = None, *, out: Array = None) -> Array:
    """Return `input @ weight.T + bias`. For fixed weights, the layer `Linear` is faster."""
    return run("linear", (None, False, None), (input, weight, bias, None), out)


def matmul(input: Array, other: Array, *, out: Array = None) -> Array:
    """Return `input @ other`, with NumPy's rules for vectors and batches."""
    return run("matmul", (), (input, other), out)


def linear_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    *,
    output_mask: Sequence[bool] = (True, True, True),
) -> tuple[Array, Array, Array]:
    """Return the gradients of `linear` for its input, weight and bias.

    Those that `output_mask` turns off are not computed, and are None.
    """
    grad = arrays.adopt("grad_output", grad_output)
    input, weight = arrays.adopt("input", input), arrays.adopt("weight", weight)
    wanted = checks.mask(output_mask)
    shape = _result_shape(input.shape, weight.shape)
    if grad.shape != shape:
        raise InputError(f"grad_output must have shape {shape}, not {grad.shape}")
    for name, array in (("grad_output", grad), ("weight", weight)):
        if array.dtype.name != input.dtype.name:
            raise TypeError(f"{name} has dtype {array.dtype}, but input has {input.dtype}")
    count = prod(shape[:-1])
    rows = layout.reshape(grad, (count, shape[-1]))
    return (
        matmul(grad, weight) if wanted[0] else None,
        matmul(rows.T, layout.reshape(input, (count, weight.shape[1]))) if wanted[1] else None,
        reduction.sum(rows, 0) if wanted[2] else None,
    )
