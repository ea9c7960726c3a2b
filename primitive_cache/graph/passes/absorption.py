"""Let a node take over the work of its only user, as a product does with its activation."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from operator import add, ge, sub
from typing import Any

import numpy as np

from primitive_cache.graph.ir import Node
from primitive_cache.graph.ops import PRODUCTS
from primitive_cache.graph.weights import Recipe
from primitive_cache.ir.windows import reaches


def absorb_users(nodes: Sequence[Node], notes: Counter[str]) -> None:
    users = Counter(source for node in nodes for source in node.inputs)
    names: dict[Node, list[str]] = {node: [node.op] for node in nodes if node.op in PRODUCTS}
    position = {node: at for at, node in enumerate(nodes)}
    for node in nodes:
        sole = [source for source in node.inputs if source and users[source] == 1]
        sole.sort(key=lambda n: position.get(n, -1), reverse=True)
        tried = ((n, name, rule(n, node)) for n in sole for name, rule in _RULES)
        if found := next((each for each in tried if each[2]), None):
            source, name, both = found
            node.become(both)
            if source in names:
                names[node] = [*names.pop(source), *filter(None, [name])]
            elif name:
                names[node].append(name)
    notes.update(" + ".join(name) for name in names.values() if len(name) > 1)


def _other(node: Node, source: Node) -> Any:
    return next((n for n in node.inputs if n is not source), None)


def _name(node: Node) -> str:
    return node.options.name if node.op in ("unary", "binary") else node.op


def _is_bare(source: Node, *kinds: str) -> bool:
    """Whether this is a product with neither a residual nor an activation."""
    is_product = source.op in (kinds or PRODUCTS)
    return is_product and source.options.activation is None and source.inputs[3] is None


def _norms_weight(source: Node, node: Node) -> Node | None:
    if source.op != "rms_norm" or source.inputs[1] is not None or _name(node) != "mul":
        return None
    weight = _other(node, source)
    fits = weight and weight.op == "weight" and weight.shape == source.options.shape
    return Node("rms_norm", [source.inputs[0], weight], source.options) if fits else None


def _padding(source: Node, node: Node) -> Node | None:
    if source.op != "pad" or node.op != "convolution" or node.inputs[0] is not source:
        return None
    (widths, mode, value), geometry = source.options, node.options.geometry
    is_plain = geometry.output_padding is None and node.options.lopsided is None
    if (mode, value) != ("constant", 0) or not is_plain or isinstance(geometry.padding, str):
        return None
    if len(widths) > 2 * geometry.spatial or not all(type(n) is int and n >= 0 for n in widths):
        return None
    widths = (*widths, *[0] * (2 * geometry.spatial - len(widths)))[::-1]
    before, after = (tuple(map(add, geometry.padding, widths[at::2])) for at in (1, 0))
    # No window may lie in the padding alone.
    if any(map(ge, map(max, before, after), reaches(node.filter.window))):
        return None
    lopsided = None if before == after else tuple(map(sub, after, before))
    options = node.options._replace(geometry=geometry._replace(padding=before), lopsided=lopsided)
    return Node("convolution", [source.inputs[0], *node.inputs[1:]], options)


def _activation(source: Node, node: Node) -> Node | None:
    is_open = source.op in PRODUCTS and source.options.activation is None
    if not (is_open and node.op == "unary" and node.traits.is_fused):
        return None
    return Node(source.op, source.inputs, source.options._replace(activation=node.options))


def _unflattening(source: Node, node: Node) -> Node | None:
    """The rows were flattened only for the product."""
    if not _is_bare(source, "linear") or node.op != "reshape" or source.inputs[0].op != "reshape":
        return None
    (whole,), weight, bias, _ = source.inputs[0].inputs, *source.inputs[1:]
    fits = whole.shape and node.shape == (*whole.shape[:-1], weight.shape[0])
    return Node("linear", [whole, weight, bias, None]) if fits else None


def _residual(source: Node, node: Node) -> Node | None:
    if not _is_bare(source) or _name(node) != "add" or not (other := _other(node, source)):
        return None
    fits = node.shape and other.shape == source.shape == node.shape
    return Node(source.op, [*source.inputs[:3], other], source.options) if fits else None


def _batch_norm(source: Node, node: Node) -> Node | None:
    if not _is_bare(source, "convolution") or node.op != "batch_norm" or _would_round(node):
        return None
    (x, weight, bias, _), geometry = source.inputs, source.options.geometry
    if node.inputs[0] is not source or len(source.shape or ()) != geometry.spatial + 2:
        return None
    mean, variance, scale, shift = (n and n.recipe for n in node.inputs[1:])
    factors = Recipe(_factors, (variance, scale, node.options.eps))
    groups = 0 if geometry.output_padding is None else geometry.groups
    weight = _weight(weight.shape, _scaled, weight.recipe, factors, groups)
    bias = _weight(node.inputs[1].shape, _shifted, bias and bias.recipe, mean, factors, shift)
    return Node("convolution", [x, weight, bias, None], source.options)


def _scale(source: Node, node: Node) -> Node | None:
    if not _is_bare(source, "linear") or _would_round(node):
        return None
    (x, weight, bias, _), other = source.inputs, _other(node, source)
    if _name(node) == "mul" and other and other.op == "weight" and other.shape == weight.shape[:1]:
        factor = other.recipe
    elif _name(node) == "affine" and node.options.beta == 0:
        factor = node.options.alpha
    else:
        return None
    scaled = (n and _weight(n.shape, _scaled, n.recipe, factor, 0) for n in (weight, bias))
    return Node("linear", [x, *scaled, None])


def _would_round(node: Node) -> bool:
    """Whether weights that something is folded into would be rounded again."""
    return node.dtype != "float32"


def _weight(shape: Any, function: Callable[..., Any], *arguments: Any) -> Node:
    return Node.weight(shape, Recipe(function, arguments))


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


#: Each gives one node for a source and its user, or None. Its name is for the report.
_RULES: tuple[tuple[str, Callable[[Node, Node], Any]], ...] = (
    ("", _norms_weight),
    ("padding", _padding),
    ("activation", _activation),
    ("", _unflattening),
    ("residual add", _residual),
    ("batch norm", _batch_norm),
    ("scale", _scale),
)
