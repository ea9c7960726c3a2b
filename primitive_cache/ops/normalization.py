"""Softmax, and layer, RMS, group and batch normalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from primitive_cache.dispatch import checks
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import InputError, UnsupportedError
from primitive_cache.ir.descriptors import (
    BatchNorm,
    Descriptor,
    GroupNorm,
    LayerNorm,
    RmsNorm,
    Softmax,
)
from primitive_cache.ir.tensors import Tensor

_FLOAT32_EPS = 2.0**-23


@rule("softmax", "input")
def _softmax(output: Output, src: Tensor, dim: Any, log: bool) -> Descriptor:
    axis, scalar = checks.axis("dim", dim, src.ndim), not src.ndim
    return Softmax(output(src.shape, src.order).insert(0, scalar), src.insert(0, scalar), axis, log)


def _normalized_axes(src: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None) -> int:
    shape = checks.integers("normalized_shape", shape, 0)
    if not shape or src.shape[-len(shape) :] != shape:
        raise InputError(f"normalized_shape={shape} must be the end of input's shape, {src.shape}")
    checks.shaped("weight", weight, shape)
    checks.shaped("bias", bias, shape)
    return len(shape)


def _check_channels(src: Tensor, **vectors: Tensor | None) -> None:
    if src.ndim < 2:
        raise InputError(
            f"input must have a batch and a channel axis, but its shape is {src.shape}"
        )
    for name, vector in vectors.items():
        checks.shaped(name, vector, src.shape[1:2])


@rule("layer_norm", "input", "weight?", "bias?")
def _layer_norm(
    output: Output, src: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Any, eps: Any
) -> Descriptor:
    axes = _normalized_axes(src, shape, weight, bias)
    return LayerNorm(output(src.shape), src, axes, weight, bias, checks.number("eps", eps, 0))


@rule("rms_norm", "input", "weight?")
def _rms_norm(
    output: Output, src: Tensor, weight: Tensor | None, shape: Any, eps: Any
) -> Descriptor:
    axes = _normalized_axes(src, shape, weight, None)
    eps = _FLOAT32_EPS if eps is None else checks.number("eps", eps, 0)
    return RmsNorm(output(src.shape), src, axes, weight, eps)


@rule("group_norm", "input", "weight?", "bias?")
def _group_norm(
    output: Output, src: Tensor, weight: Tensor | None, bias: Tensor | None, groups: Any, eps: Any
) -> Descriptor:
    _check_channels(src, weight=weight, bias=bias)
    groups = checks.integer("num_groups", groups, 1)
    if src.shape[1] % groups:
        raise InputError(f"num_groups={groups} does not divide the {src.shape[1]} channels")
    dst = output(src.shape, src.order).split(1, groups)
    weight, bias = (t and t.split(0, groups).insert(2, src.ndim - 2) for t in (weight, bias))
    return GroupNorm(dst, src.split(1, groups), weight, bias, checks.number("eps", eps, 0))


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
    _check_channels(src, running_mean=mean, running_var=variance, weight=weight, bias=bias)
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


def rms_norm(
    input: Array,
    normalized_shape: int | Sequence[int],
    weight: Array = None,
    eps: float | None = None,
    *,
    out: Array = None,
) -> Array:
    """Divide by the root mean square over the last axes, then scale. `eps` defaults to 2**-23."""
    return run("rms_norm", (normalized_shape, eps), (input, weight), out)


def group_norm(
    input: Array,
    num_groups: int,
    weight: Array = None,
    bias: Array = None,
    eps: float = 1e-5,
    *,
    out: Array = None,
) -> Array:
    """Normalize each sample over groups of its channels, then scale and shift each channel."""
    return run("group_norm", (num_groups, eps), (input, weight, bias), out)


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
