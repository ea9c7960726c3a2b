"""A run of nodes in a graph from Dynamo, and the same as a graph of ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import fx

from primitive_cache.graph.nodes import VIEWS, Node
from primitive_cache.graph.weights import Recipe
from primitive_cache.torch.lowering.converters import Fixed
from primitive_cache.torch.lowering.nodes import dtype_of, is_map, shape_of, symbols_of
from primitive_cache.torch.runtime.loader import Call, Given
from primitive_cache.torch.weights.arrays import as_array


class Views(dict[fx.Node, Node | None]):
    """The conversion of each view. That is None for a split, whose pieces are views."""

    def base(self, node: fx.Node) -> fx.Node:
        while node in self:
            node = node.all_input_nodes[0]
        return node


class Members:
    """The nodes of one subgraph. They follow each other, and depend on the same sizes."""

    def __init__(self, symbols: frozenset[Any] = frozenset()) -> None:
        self.symbols = symbols
        self.nodes: dict[fx.Node, Node] = {}
        self.products = self.convolutions = 0


class Builder:
    """Makes our nodes of a subgraph, and finds its inputs."""

    def __init__(self, members: Members, views: Views, position: Callable[[fx.Node], int]) -> None:
        """`position` says where a placeholder comes among the graph's weights."""
        self.nodes: dict[fx.Node | Fixed, Node] = {}
        self.inputs: list[fx.Node] = []
        #: The expressions that the views' options name.
        self.sizes: list[Any] = []
        self._members, self._views, self._position = members, views, position
        for node in members.nodes:
            self.value(node)

    def value(self, given: Any) -> Any:
        if given is None or isinstance(given, Node):
            return given and self._adopted(given)
        if isinstance(given, fx.Node) and given.meta.get("is_fixed"):
            given = Fixed(given)
        if given not in self.nodes:
            node = self._weight(given) if isinstance(given, Fixed) else self._computed(given)
            self.nodes[given] = node
        return self.nodes[given]

    def _weight(self, fixed: Fixed) -> Node:
        shape, recipe = shape_of(fixed.node), Recipe(as_array, (self._recipe(fixed.node),))
        if fixed.is_transposed:
            shape, recipe = shape[::-1], Recipe(np.transpose, (recipe,))
        return Node("weight", [], (), shape, str(dtype_of(fixed.node)), recipe)

    def _recipe(self, value: Any) -> Any:
        if isinstance(value, slice):
            return Recipe(slice, (value.start, value.stop, value.step))
        if isinstance(value, tuple | list):
            items = tuple(map(self._recipe, value))
            return Recipe(list, (items,)) if isinstance(value, list) else items
        if not isinstance(value, fx.Node):
            return value
        if value.op == "placeholder":
            return Given(self._position(value))
        arguments = tuple(map(self._recipe, (*value.args, *value.kwargs.values())))
        return Recipe(Call(value.target, tuple(value.kwargs)), arguments)

    def _computed(self, given: fx.Node) -> Node:
        members, base = self._members, self._views.base(given)
        tree = members.nodes.get(given)
        if given in self._views and (
            base in members.nodes
            or (symbols_of(*shape_of(base)) <= members.symbols and not is_map(given))
        ):
            tree = self._views[given]
        if tree is None:
            self.inputs.append(given)
            node = Node("input", [], ("map",) if members.convolutions and is_map(given) else ())
        else:
            node = self._adopted(tree)
            source: Node = node.inputs[0]
            if node.op == "reshape" and source.shape == shape_of(given):
                return source
        node.shape, node.dtype = shape_of(given), str(dtype_of(given))
        return node

    def _adopted(self, tree: Node) -> Node:
        options = self._named(tree.options) if tree.op in VIEWS else tree.options
        return Node(tree.op, list(map(self.value, tree.inputs)), options)

    def _named(self, option: Any) -> Any:
        if isinstance(option, tuple):
            return tuple(map(self._named, option))
        if not hasattr(option, "free_symbols"):
            return option
        if option.is_number:
            return int(option)
        if option not in self.sizes:
            self.sizes.append(option)
        return f"#{self.sizes.index(option)}"
