"""Rewrite a graph so that fewer primitives compute it."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from primitive_cache.graph.nodes import PRODUCTS, Node, in_order
from primitive_cache.graph.weights import Recipe
from primitive_cache.ir.key import Geometry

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
# These activations cost less within a product's kernel than in a pass of their own.
_FUSED = {"relu", "leaky_relu", "elu", "gelu", "gelu_tanh", "silu", "swish", "sigmoid", "tanh"}
_FUSED |= {"hardswish", "hardsigmoid", "clamp"}


def fuse(nodes: Sequence[Node]) -> tuple[list[Node], Counter[str]]:
    """Return the new nodes, and how often each kind of product was fused."""
    nodes = in_order(nodes)
    for node in nodes:
        for pattern, build in _FORMULAS:
            if (found := _match(pattern, node, {})) and (short := build(**found)):
                node.become(short)
    nodes = in_order(nodes)
    users = Counter(source for node in nodes for source in node.inputs)
    names: dict[Node, list[str]] = {node: [node.op] for node in nodes if node.op in PRODUCTS}
    position = {node: at for at, node in enumerate(nodes)}
    for node in nodes:
        sole = [source for source in node.inputs if source and users[source] == 1]
        for source in sorted(sole, key=lambda n: position.get(n, -1), reverse=True):
            if absorbed := _absorb(source, node):
                node.become(absorbed[0])
                if source in names:
                    names[node] = [*names.pop(source), *absorbed[1:]]
                break
    notes = Counter(" + ".join(name) for name in names.values() if len(name) > 1)
    products = [node for node in in_order(nodes) if node.op in PRODUCTS]
    for _, alike in itertools.groupby(products, _joinable_by):
        if len(group := list(alike)) > 1:
            _join(group)
            notes[f"{len(group)} linear layers with one input"] += 1
    return in_order(nodes), notes


def _match(pattern: Any, node: Node, found: dict[str, Any]) -> dict[str, Any] | None:
    if pattern == "x":
        return found | {"x": node} if found.get("x", node) is node else None
    op, options, *patterns = pattern
    if node.op != op:
        return None
    for at, (wanted, given) in enumerate(zip(options, node.options, strict=True)):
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


def _absorb(source: Node, node: Node) -> tuple[Node] | tuple[Node, str] | None:
    """Return one node that does the work of both, and a name for what it took over."""
    other = next((n for n in node.inputs if n is not source), None)
    kind = node.options[0] if node.op in ("unary", "binary") else node.op
    if source.op == "rms_norm" and source.inputs[1] is None and kind == "mul":
        fits = other and other.op == "weight" and other.shape == source.options[0]
        return (Node("rms_norm", [source.inputs[0], other], source.options),) if fits else None
    if source.op not in PRODUCTS or source.options[-1] is not None:
        return None
    x, weight, bias, residual = source.inputs

    def product(*inputs: Any, activation: Any = None) -> Node:
        return Node(source.op, list(inputs), (*source.options[:-1], activation))

    if kind in _FUSED:
        return product(*source.inputs, activation=node.options), "activation"
    if residual is not None:
        return None
    if kind == "reshape" and x.op == "reshape" and source.op == "linear":
        # The rows were flattened only for the product.
        whole = x.inputs[0]
        if whole.shape and node.shape == (*whole.shape[:-1], weight.shape[0]):
            return (product(whole, weight, bias, None),)
    if kind == "add" and other and node.shape and other.shape == source.shape == node.shape:
        return product(x, weight, bias, other), "residual add"
    if node.dtype != "float32":  # The folded weights would be rounded again.
        return None
    if kind == "batch_norm" and source.op == "convolution" and node.inputs[0] is source:
        mean, variance, scale, shift = (n and n.recipe for n in node.inputs[1:])
        factors = Recipe(_factors, (variance, scale, node.options[0]))
        geometry = Geometry(*source.options[0])
        if len(source.shape or ()) != geometry.spatial + 2:
            return None
        groups = 0 if geometry.output_padding is None else geometry.groups
        weight = _weight(weight.shape, _scaled, weight.recipe, factors, groups)
        bias = _weight(node.inputs[1].shape, _shifted, bias and bias.recipe, mean, factors, shift)
        return product(x, weight, bias, None), "batch norm"
    if source.op == "linear":
        is_vector = other and other.op == "weight" and other.shape == weight.shape[:1]
        if (kind == "mul" and is_vector) or (kind == "affine" and node.options[2] == 0):
            factor = other.recipe if other else node.options[1]
            scaled = (n and _weight(n.shape, _scaled, n.recipe, factor, 0) for n in (weight, bias))
            return product(x, *scaled, None), "scale"
    return None


def _weight(shape: Any, function: Callable[..., Any], *arguments: Any) -> Node:
    return Node("weight", shape=shape, recipe=Recipe(function, arguments))


def _factors(variance: Any, scale: Any, eps: float) -> Any:
    return (1 if scale is None else scale) / np.sqrt(variance + np.float32(eps))


def _scaled(weight: Any, factors: Any, transposed_groups: int) -> Any:
    """Multiply each output channel's weights. A transposed convolution has those second."""
    factors = np.asarray(factors, np.float32)
    if not transposed_groups:
        return weight * factors.reshape(-1, *[1] * (weight.ndim - 1))
    grouped = weight.reshape(transposed_groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
    return (grouped * factors.reshape(transposed_groups, 1, -1, 1)).reshape(weight.shape)


def _shifted(bias: Any, mean: Any, factors: Any, shift: Any) -> Any:
    return ((0 if bias is None else bias) - mean) * factors + (0 if shift is None else shift)


def _joinable_by(node: Node) -> object:
    is_bare = node.op == "linear" and node.inputs[3] is None and node.options[-1] is None
    return (node.inputs[0], "input") if is_bare else node


def _join(group: list[Node]) -> None:
    """Make linear layers with one input, such as query, key and value, slices of one product."""
    x, weights, biases, _ = zip(*(node.inputs for node in group), strict=True)
    widths = tuple(weight.shape[0] for weight in weights)
    weight = _weight(
        (sum(widths), weights[0].shape[1]), np.concatenate, tuple(w.recipe for w in weights)
    )
    bias = _weight((sum(widths),), _joined, tuple(b and b.recipe for b in biases), widths)
    weight.dtype = bias.dtype = group[0].dtype
    whole = Node("linear", [x[0], weight, bias if any(biases) else None, None], (None,))
    for node, end, width in zip(group, itertools.accumulate(widths), widths, strict=True):
        node.become(Node("slice", [whole], (-1, end - width, end, 1)))


def _joined(biases: tuple[Any, ...], widths: tuple[int, ...]) -> Any:
    dtype = next(bias.dtype for bias in biases if bias is not None)
    pairs = zip(biases, widths, strict=True)
    return np.concatenate([np.zeros(n, dtype) if bias is None else bias for bias, n in pairs])
