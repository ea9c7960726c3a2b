"""Recognize the activations and normalizations that models spell out."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from primitive_cache.graph.ir import Node

# A pattern is "x", which is one node throughout, or an operation with its options and inputs.
_CUBIC = "unary", ("affine", 0.044715, 0), ("unary", ("power", 1, 3), "x")
_INNER = "unary", ("affine", math.sqrt(2 / math.pi), 0), ("binary", ("add",), "x", _CUBIC)
_GATE = "unary", ("affine", 1, 1), ("unary", ("tanh", 0, 0), _INNER)
_MEAN_SQUARE = "reduce", ("mean", (-1,), True), ("unary", ("square", 0, 0), "x")
_INVERSE_ROOT = "unary", ("power", 1, -0.5), ("unary", ("affine", 1, "eps"), _MEAN_SQUARE)
_SIGMOID = "unary", ("sigmoid", 0, 0)
_FORMULAS: list[tuple[Any, Callable[..., Node | None]]] = [
    (
        ("binary", ("mul",), ("unary", ("affine", 0.5, 0), "x"), _GATE),
        lambda x: Node("unary", [x], ("gelu_tanh", 0.0, 0.0)),
    ),
    (("binary", ("mul",), "x", (*_SIGMOID, "x")), lambda x: Node("unary", [x], ("silu", 0.0, 0.0))),
    (
        ("binary", ("mul",), "x", (*_SIGMOID, ("unary", ("affine", "factor", 0), "x"))),
        lambda x, factor: Node("unary", [x], ("swish", factor, 0.0)),
    ),
    (
        ("binary", ("mul",), "x", _INVERSE_ROOT),
        lambda x, eps: (
            Node("rms_norm", [x, None], (x.shape[-1:], eps))
            if x.shape and type(x.shape[-1]) is int and eps > 0
            else None
        ),
    ),
]


def shorten_formulas(nodes: Sequence[Node], notes: Counter[str]) -> None:
    for node in nodes:
        for pattern, build in _FORMULAS:
            if (found := _match(pattern, node, {})) and (short := build(**found)):
                node.become(short)


def _match(pattern: Any, node: Node, found: dict[str, Any]) -> dict[str, Any] | None:
    if pattern == "x":
        return found | {"x": node} if found.get("x", node) is node else None
    op, options, *patterns = pattern
    if node.op != op:
        return None
    for at, (wanted, given) in enumerate(zip(options, node.options, strict=False)):
        if at and isinstance(wanted, str):
            found = found | {wanted: given}
        elif wanted != given:
            return None
    for inputs in itertools.permutations(node.inputs):  # Each binary operation here commutes.
        more: dict[str, Any] | None = found
        for inner, source in zip(patterns, inputs, strict=True):
            more = None if more is None else _match(inner, source, more)
        if more is not None:
            return more
    return None
