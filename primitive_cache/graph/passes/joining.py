"""Make linear layers with one input, such as query, key and value, slices of one product."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from primitive_cache.graph.ir import Node
from primitive_cache.graph.ops import PRODUCTS
from primitive_cache.graph.weights import Recipe
from primitive_cache.ir.precision import for_linear


def join_linear_layers(nodes: Sequence[Node], notes: Counter[str], precision: str | None) -> None:
    for _, alike in itertools.groupby((n for n in nodes if n.op in PRODUCTS), _joinable_by):
        if len(group := list(alike)) > 1 and not _stay_apart(group, precision):
            _join(group)
            notes[f"{len(group)} linear layers with one input"] += 1


def _stay_apart(group: list[Node], precision: str | None) -> bool:
    """Layers that skip padding do so in a lower precision.

    Attention by sequences would copy each slice, which takes longer than joining saves there.
    """
    is_lowered = any(for_linear(precision, node.inputs[1].shape) for node in group)
    return is_lowered and all(node.unneeded for node in group)


def _joinable_by(node: Node) -> object:
    is_bare = node.op == "linear" and node.inputs[3] is None and node.options.activation is None
    return (node.inputs[0], "input") if is_bare else node


def _join(group: list[Node]) -> None:
    x, weights, biases, _ = zip(*(node.inputs for node in group), strict=True)
    widths, dtype = tuple(weight.shape[0] for weight in weights), group[0].dtype
    recipe = Recipe(np.concatenate, (tuple(w.recipe for w in weights),))
    weight = Node.weight((sum(widths), weights[0].shape[1]), recipe, dtype)
    recipe = Recipe(_joined, (tuple(b and b.recipe for b in biases), widths))
    bias = Node.weight((sum(widths),), recipe, dtype) if any(biases) else None
    whole = Node("linear", [x[0], weight, bias, None])
    whole.unneeded = tuple(a for a in group[0].unneeded if all(a in n.unneeded for n in group))
    for node, end, width in zip(group, itertools.accumulate(widths), widths, strict=True):
        node.become(Node("slice", [whole], (-1, end - width, end, 1)))


def _joined(biases: tuple[Any, ...], widths: tuple[int, ...]) -> Any:
    dtype = next(bias.dtype for bias in biases if bias is not None)
    pairs = zip(biases, widths, strict=True)
    return np.concatenate([np.zeros(n, dtype) if bias is None else bias for bias, n in pairs])
