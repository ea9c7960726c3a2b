"""A run of nodes in a graph from Dynamo, and the same as a graph of ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import fx

from primitive_cache.graph import ops
from primitive_cache.graph.ir import Node
from primitive_cache.graph.ops import OPERATIONS
from primitive_cache.graph.planner import Request
from primitive_cache.graph.weights import Recipe
from primitive_cache.ir.tensors import Tensor
from primitive_cache.torch.lowering.calls import Stretches
from primitive_cache.torch.lowering.converters import Fixed, Made, Table
from primitive_cache.torch.lowering.members import Members, Views
from primitive_cache.torch.lowering.nodes import (
    dense_order,
    dtype_of,
    example,
    shape_of,
    size_of,
    symbols_of,
)
from primitive_cache.torch.runtime.loader import Call, Given
from primitive_cache.torch.weights.arrays import as_array

UNLIKELY = 100_003


def recipe_of(value: Any, position: Callable[[fx.Node], int]) -> Any:
    """Return how a value is made of weights, each of which has a `position` among the graph's."""
    if isinstance(value, slice):
        return Recipe(slice, (value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        items = tuple(recipe_of(item, position) for item in value)
        return Recipe(list, (items,)) if isinstance(value, list) else items
    if not isinstance(value, fx.Node):
        return value
    if value.op == "placeholder":
        return Given(position(value))
    arguments = recipe_of((*value.args, *value.kwargs.values()), position)
    return Recipe(Call(value.target, tuple(value.kwargs)), arguments)


class Builder:
    """Makes our nodes of a subgraph, and finds its inputs."""

    def __init__(self, members: Members, views: Views, position: Callable[[fx.Node], int]) -> None:
        self.nodes: dict[Any, Node] = {}
        self.inputs: list[fx.Node] = []
        #: The expressions that the options name.
        self.sizes: list[Any] = []
        self.stretches = Stretches(members, views)
        self._members, self._views, self._position = members, views, position
        for node in members.within:
            if node in members.ours:
                self.value(node)
            elif (stretch := self.stretches.of[node]) not in self.nodes:
                self.nodes[stretch] = Node("call", list(map(self.value, stretch.operands)), ((),))

    def state_results(self, leaving: list[fx.Node]) -> None:
        """Give each call the forms of the results that our nodes have asked for."""
        for stretch in self.stretches.each:
            forms = []
            for node in stretch.results:
                shape = shape_of(node)
                order: Any = dense_order(node)
                alike = (
                    at
                    for at, operand in enumerate(stretch.operands)
                    if operand in node.all_input_nodes and dense_order(operand) == order
                )
                is_free = order and node in self.stretches.of
                if is_free and not self.stretches.shows_layout(node, leaving):
                    order = next(alike, order)
                layout = tuple(range(len(shape))) if order is None else order
                forms.append(ops.Form(self._named(shape), str(dtype_of(node)), layout))
            self.nodes[stretch].options = ops.Call(tuple(forms))

    def value(self, given: Any) -> Any:
        if given is None or isinstance(given, Node):
            return given and self._adopted(given)
        if isinstance(given, fx.Node) and given.meta.get("is_fixed"):
            given = Fixed(given)
        if given not in self.nodes:
            if isinstance(given, Table):
                is_held = given.node.meta.get("is_fixed")
                self.nodes[given] = self._input(given.node) if is_held else self.value(given.node)
            else:
                is_weight = isinstance(given, Fixed | Made)
                self.nodes[given] = self._weight(given) if is_weight else self._computed(given)
        return self.nodes[given]

    def other_request(self) -> Request | None:
        """Return the inputs' forms and the named sizes, with an unlikely value for each symbol."""
        given = [(shape_of(n), tuple(map(size_of, example(n).stride()))) for n in self.inputs]
        numbers = [*self.sizes, *(n for shape, strides in given for n in shape + strides)]
        symbols = sorted(symbols_of(*numbers), key=str)
        values = {symbol: UNLIKELY * (2 * at + 3) for at, symbol in enumerate(symbols)}
        try:
            found = {n: n if type(n) is int else int(n.subs(values)) for n in numbers}
        except (ArithmeticError, TypeError, AssertionError):  # The planner then finds out itself.
            return None

        def known(sizes: Any) -> tuple[int, ...]:
            return tuple(map(found.__getitem__, sizes))

        forms = [Tensor(known(shape), known(strides), "") for shape, strides in given]
        return forms, known(self.sizes)

    def names_of(self, *sizes: Any) -> Any:
        """Let each call state these sizes too."""
        return self._named(sizes)

    def _weight(self, fixed: Fixed | Made) -> Node:
        if isinstance(fixed, Made):
            parts = tuple(
                Recipe(as_array, (recipe_of(node, self._position),)) for node in fixed.nodes
            )
            return Node.weight(fixed.shape, Recipe(fixed.function, parts))
        shape, recipe = (
            shape_of(fixed.node),
            Recipe(as_array, (recipe_of(fixed.node, self._position),)),
        )
        if fixed.is_transposed:
            shape, recipe = shape[::-1], Recipe(np.transpose, (recipe,))
        return Node.weight(shape, recipe, str(dtype_of(fixed.node)))

    def _input(self, given: fx.Node) -> Node:
        self.inputs.append(given)
        return Node("input", [], (), shape_of(given), str(dtype_of(given)))

    def _computed(self, given: fx.Node) -> Node:
        members, base = self._members, self._views.base(given)
        tree = members.ours.get(given)
        if given in self._views and (
            base in members.ours
            or (dtype_of(base) in ops.FLOATS and symbols_of(*shape_of(base)) <= members.symbols)
        ):
            tree = self._views[given]
        if tree is not None:
            node = self._adopted(tree)
            if node.op == "reshape" and node.inputs[0].shape == shape_of(given):
                source: Node = node.inputs[0]
                return source
        elif stretch := self.stretches.of.get(base):
            node = Node("result", [self.nodes[stretch]], (len(stretch.results),))
            stretch.results.append(given)
        else:
            return self._input(given)
        if dtype_of(given):
            node.shape, node.dtype = shape_of(given), str(dtype_of(given))
            node.unneeded, node.mask = given.meta.get("unneeded", ()), given.meta.get("mask")
        return node

    def _adopted(self, tree: Node) -> Node:
        options = self._named(tree.options) if OPERATIONS[tree.op].names_sizes else tree.options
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
