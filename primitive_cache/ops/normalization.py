"""Softmax, and layer and batch normalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from primitive_cache.dispatch import checks
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.descriptors import BatchNorm, Descriptor, LayerNorm, Softmax
from primitive_cache.ir.tensors import Tensor


@rule("softmax", "input")
def _softmax(output: Output, src: Tensor, dim: Any, log: bool) -> Descriptor:
    axis, scalar = checks.axis("dim", dim, src.ndim), not src.ndim
    return Softmax(output(src.shape, src.order).insert(0, scalar), src.insert(0, scalar), axis, log)


@rule("layer_norm", "input", "weight?", "bias?")
def _layer_norm(
    output: Output, src: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Any, eps: Any
) -> Descriptor:
    shape = checks.integers("normalized_shape", shape, 0)
    if not shape or src.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape={shape} must be the end of input's shape, {src.shape}")
    checks.shaped("weight", weight, shape)
    checks.shaped("bias", bias, shape)
    return LayerNorm(output(src.shape), src, len(shape), weight, bias, checks.number("eps", eps, 0))


@rule("batch_norm", "input", "running_mean", "running_var", "weight?", "bias?")
def _batch_norm(
    output: Output,
    src: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Any,
) -> Descriptor:
    if src.ndim < 2:
        raise ValueError(
            f"input must have a batch and a channel axis, but its shape is {src.shape}"
        )
    vectors = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
    for name, vector in vectors.items():
        checks.shaped(name, vector, src.shape[1:2])
    dst = output(src.shape, src.order)
    return BatchNorm(dst, src, mean, variance, weight, bias, checks.number("eps", eps, 0))


def softmax(input: Array, dim: int = -1, *, out: Array = None) -> Array:
    """Return `exp(input)`, scaled to sum to 1 along `dim`."""
    return run("softmax", (dim, False), (input,), out)


def log_softmax(input: Array, dim: int = -1, *, out: Array = None) -> Array:
    """Return the logarithm of `softmax`, computed without underflow."""
    return run("softmax", (dim, True), (input,), out)


def layer_norm(
    input: Array,
    normalized_shape: int | Sequence[int],
    weight: Array = None,
    bias: Array = None,
    eps: float = 1e-5,
    *,
    out: Array = None,
) -> Array:
    """Normalize over the last axes, whose sizes are `normalized_shape`, then scale and shift."""
    return run("layer_norm", (normalized_shape, eps), (input, weight, bias), out)


def batch_norm(
    input: Array,
    running_mean: Array,
    running_var: Array,
    weight: Array = None,
    bias: Array = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: Array = None,
) -> Array:
    """Normalize each channel by the given statistics. `momentum` has no effect in inference."""
    if training:
        raise UnsupportedError("batch_norm runs with training=False only")
    return run("batch_norm", (eps,), (input, running_mean, running_var, weight, bias), out)
