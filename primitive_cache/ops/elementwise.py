"""Activations and broadcast binary operators."""

from __future__ import annotations

from numbers import Real
from typing import Any

from primitive_cache.dispatch import arrays, checks, nan
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import InputError
from primitive_cache.ir.descriptors import Binary, Descriptor, Unary
from primitive_cache.ir.tensors import Tensor


@rule("unary", "input", in_place=True)
def _unary(output: Output, src: Tensor, *spec: Any) -> Descriptor:
    return Unary(output(src.shape, src.order), src, checks.read_activation(spec))


@rule("binary", "input", "other", in_place=True, broadcasts=True)
def _binary(output: Output, left: Tensor, right: Tensor, kind: str) -> Descriptor:
    message = f"input of shape {left.shape} and other of shape {right.shape} do not broadcast"
    shape = checks.broadcast(left.shape, right.shape, message)
    leader = next((t for t in (left, right) if t.shape == shape), None)
    order = leader.order if leader and leader.is_regular else None
    return Binary(output(shape, order), kind, left.unbroadcast(), right.unbroadcast())


def relu(input: Array, *, out: Array = None) -> Array:
    """Return `max(input, 0)`."""
    return nan.run_elementwise("unary", ("relu",), (input,), out)


def leaky_relu(input: Array, negative_slope: float = 0.01, *, out: Array = None) -> Array:
    """Return `input` where it is positive, and `negative_slope * input` elsewhere."""
    is_relu = isinstance(negative_slope, Real) and negative_slope == 0
    return (nan.run_elementwise if is_relu else run)(
        "unary", ("leaky_relu", negative_slope), (input,), out
    )


def elu(input: Array, alpha: float = 1.0, *, out: Array = None) -> Array:
    """Return `input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return run("unary", ("elu", alpha), (input,), out)


def gelu(input: Array, approximate: str = "none", *, out: Array = None) -> Array:
    """Return the exact GELU, or with `approximate="tanh"` its approximation."""
    if approximate not in ("none", "tanh"):
        raise InputError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return run("unary", ("gelu" if approximate == "none" else "gelu_tanh",), (input,), out)


def silu(input: Array, *, out: Array = None) -> Array:
    """Return `input * sigmoid(input)`."""
    return run("unary", ("silu",), (input,), out)


def hardswish(input: Array, *, out: Array = None) -> Array:
    """Return `input * clamp(input / 6 + 1 / 2, 0, 1)`."""
    return run("unary", ("hardswish",), (input,), out)


def sigmoid(input: Array, *, out: Array = None) -> Array:
    """Return `1 / (1 + exp(-input))`."""
    return run("unary", ("sigmoid",), (input,), out)


def tanh(input: Array, *, out: Array = None) -> Array:
    """Return the hyperbolic tangent."""
    return run("unary", ("tanh",), (input,), out)


def clamp(
    input: Array, min: float | None = None, max: float | None = None, *, out: Array = None
) -> Array:
    """Limit each element to the range from `min` to `max`."""
    if min is None and max is None:
        raise InputError("clamp needs min, max or both")
    return nan.run_elementwise("unary", ("clamp", min, max), (input,), out)


def _combine(kind: str, left: Array, right: Array, out: Array) -> Array:
    if isinstance(right, int | float):
        right = arrays.scalar(right, arrays.adopt("input", left))
    elif isinstance(left, int | float):
        left = arrays.scalar(left, arrays.adopt("other", right))
    is_choice = kind in ("maximum", "minimum")
    return (nan.run_elementwise if is_choice else run)("binary", (kind,), (left, right), out)


def add(input: Array, other: Array, *, out: Array = None) -> Array:
    """Return `input + other`. They broadcast, and one may be a Python number."""
    return _combine("add", input, other, out)


def sub(input: Array, other: Array, *, out: Array = None) -> Array:
    """Return `input - other`, with operands as for `add`."""
    return _combine("sub", input, other, out)


def mul(input: Array, other: Array, *, out: Array = None) -> Array:
    """Return `input * other`, with operands as for `add`."""
    return _combine("mul", input, other, out)


def div(input: Array, other: Array, *, out: Array = None) -> Array:
    """Return `input / other`, with operands as for `add`."""
    return _combine("div", input, other, out)


def maximum(input: Array, other: Array, *, out: Array = None) -> Array:
    """Return the larger of each pair of elements, with operands as for `add`."""
    return _combine("maximum", input, other, out)


def minimum(input: Array, other: Array, *, out: Array = None) -> Array:
    """Return the smaller of each pair of elements, with operands as for `add`."""
    return _combine("minimum", input, other, out)
