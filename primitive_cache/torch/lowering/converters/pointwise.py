"""Activations and arithmetic."""

from __future__ import annotations

import math
from typing import Any

from torch import fx

from primitive_cache.graph.ir import Node
from primitive_cache.torch.lowering.converters.registry import (
    converts,
    is_tensor,
    number,
    require,
)
from primitive_cache.torch.lowering.nodes import name_of


def _unary(x: Any, name: str, alpha: float = 0.0, beta: float = 0.0) -> Node:
    return Node("unary", [x], (name, alpha, beta))


@converts("relu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "abs", "square")
@converts("exp", "log", "mish", "erf", "sin", "cos")
def _activation(node: fx.Node, input: Any, inplace: Any = False) -> Node:
    return _unary(input, name_of(node))


@converts("softplus")
def _softplus(node: fx.Node, input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Node:
    return _unary(input, "softplus", number(beta), number(threshold))


@converts("gelu")
def _gelu(node: fx.Node, input: Any, approximate: str = "none") -> Node:
    return _unary(input, "gelu_tanh" if approximate == "tanh" else "gelu")


@converts("leaky_relu")
def _leaky(node: fx.Node, input: Any, negative_slope: Any = 0.01, inplace: Any = False) -> Node:
    return _unary(input, "leaky_relu", _nonzero(negative_slope))


@converts("elu")
def _elu(node: fx.Node, input: Any, alpha: Any = 1.0, inplace: Any = False) -> Node:
    return _unary(input, "elu", number(alpha))


@converts("clamp", "clip", "relu6", "hardtanh")
def _clamp(
    node: fx.Node, input: Any, min: Any = None, max: Any = None, inplace: Any = False
) -> Node:
    if name_of(node) == "relu6":
        min, max = 0, 6
    require(name_of(node) != "hardtanh" or None not in (min, max), "it leaves a bound out")
    least, most = (
        -math.inf if min is None else number(min),
        math.inf if max is None else number(max),
    )
    require(least <= most, "its bounds are reversed")
    return _unary(input, "clamp", least, most)


@converts("neg")
def _negative(node: fx.Node, input: Any) -> Node:
    return _unary(input, "affine", -1.0, -0.0)


@converts("pow", "rsqrt", "sqrt")
def _power(node: fx.Node, input: Any, exponent: Any = None) -> Node:
    exponent = {"rsqrt": -0.5, "sqrt": 0.5}.get(name_of(node), exponent)
    require(is_tensor(input), "its base is a number")
    exponent = number(exponent)
    return (
        _unary(input, "square") if exponent == 2 else _unary(input, "power", 1.0, float(exponent))
    )


def _nonzero(value: Any) -> float:
    require(abs(number(value)) > 1e-30, "its factor is zero or tiny")
    return float(value)


@converts("add", "sub", "mul", "div", "maximum", "minimum")
def _binary(node: fx.Node, input: Any, other: Any) -> Node:
    kind = name_of(node)
    if is_tensor(input) and is_tensor(other):
        return Node("binary", [input, other], (kind,))
    is_first = is_tensor(input)
    x, scalar = (input, other) if is_first else (other, input)
    if kind == "mul" or (kind == "div" and is_first):
        factor = _nonzero(scalar)
        return _unary(x, "affine", factor if kind == "mul" else 1 / factor, -0.0)
    require(kind in ("add", "sub"), "its first operand is a number")
    if kind == "sub" and not is_first:
        return _unary(x, "affine", -1.0, number(scalar))
    return _unary(x, "affine", 1.0, number(scalar) * (-1 if kind == "sub" else 1))
