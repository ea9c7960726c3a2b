"""Find the masks in a graph that may hide padding. Only a call can show that they do."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, fx, nn

from primitive_cache.torch.lowering import effects
from primitive_cache.torch.lowering.nodes import (
    Symbolic,
    called,
    dtype_of,
    example,
    name_of,
    shape_of,
    storages,
)
from primitive_cache.torch.lowering.padding.places import conversion, is_functional
from primitive_cache.torch.runtime.padding import Kind

_HEAVY = re.compile(
    "linear|conv|attention|mm$|matmul|einsum|softmax|norm|embedding|pool|pad|lstm|gru"
)
_SAME_VALUES = "contiguous", "clone", "float"

#: A tensor that is known before any layer runs, and how to read it.
Mask = tuple[fx.Node, Kind]


class Masks:
    def __init__(self, graph: fx.Graph, hidden_from: float) -> None:
        """A score of `hidden_from` or less counts as hidden."""
        self._hidden_from = hidden_from
        public = (node for node in graph.nodes if not node.meta.get("is_private_write"))
        written = effects.written_storages(public)
        #: The nodes that need no weight and no layer, and so may be computed first.
        self.early: set[fx.Node] = set()
        for node in graph.nodes:
            if not storages(node) & written and self._is_early(node):
                self.early.add(node)

    def _is_early(self, node: fx.Node) -> bool:
        value = example(node)
        if node.op == "placeholder":
            return not isinstance(value, nn.Parameter)
        if not self.early.issuperset(node.all_input_nodes):
            return False
        if isinstance(value, int | Symbolic) or called(node) in ("size", ".shape"):
            return called(node) != "item"
        if node.meta.get("is_private_write") and len(node.all_input_nodes[0].users) > 1:
            return False
        is_plain = is_functional(node) and not effects.may_draw(node)
        return is_plain and isinstance(value, Tensor) and not _HEAVY.search(called(node))

    def _is_mask(self, node: Any, *dtypes: str) -> bool:
        return isinstance(node, fx.Node) and node in self.early and dtype_of(node) in dtypes

    def of_keys(self, node: Any) -> list[Mask]:
        """Return what hides keys in some scores, or in a mask of them."""
        if self._is_mask(node, "bool"):
            return [(node, "shows")]
        if self._is_mask(node, "float32", "bfloat16"):
            return [(node, "is added")]
        if not isinstance(node, fx.Node) or node.kwargs or not is_functional(node):
            return []
        name, args = name_of(node), node.args
        if name in _SAME_VALUES:
            return self.of_keys(args[0])
        if name == "add":
            addends = [n for n in args if dtype_of(n) != "bool"]
            return [mask for addend in addends for mask in self.of_keys(addend)]
        if len(args) == 3 and isinstance(args[2], int | float) and args[2] <= self._hidden_from:
            return [
                *(mask for x, mask in self.of_values(node) for mask in (mask, *self.of_keys(x)))
            ]
        return []

    def of_values(self, node: fx.Node) -> list[tuple[fx.Node, Mask]]:
        """Return each operand that a node takes only where a mask lets it, with that mask."""
        name, args = name_of(node), node.args
        options: list[tuple[Any, Any, Kind]] = []
        if node.kwargs or not is_functional(node):
            return []
        if name == "mul" and len(args) == 2:
            options = [(args[0], args[1], "shows"), (args[1], args[0], "shows")]
        elif name == "masked_fill" and len(args) == 3:
            options = [(args[0], args[1], "hides")]
        elif name == "where" and len(args) == 3 and node.op == "call_function":
            options = [(args[1], args[0], "shows"), (args[2], args[0], "hides")]
        return [
            (x, (mask, kind))
            for x, mask, kind in options
            if self._is_mask(mask, "bool", "uint8", "int32", "int64", "float32", "bfloat16")
            and isinstance(x, fx.Node)
            and dtype_of(x)
            and [x, *args].count(x) == 2
        ]

    def of_attention(self, node: fx.Node) -> tuple[tuple[Any, ...], list[Mask]] | None:
        """For an attention or its softmax, return the shape of the scores, and their masks."""
        name = name_of(node)
        tree = conversion(node) if name in ("softmax", "scaled_dot_product_attention") else None
        if tree is None or len(shape := shape_of(node)) != 4:
            return None
        if tree.op == "softmax":
            found = self.of_keys(tree.inputs[0]) if tree.options.axis == 3 else []
        else:
            shape = (*shape[:3], shape_of(tree.inputs[1])[-2])
            found = [] if tree.options.is_causal else self.of_keys(tree.inputs[3])
        return (shape, found) if found and shape[2] == shape[3] != 1 else None
