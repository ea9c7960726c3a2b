"""Copy nodes into a new graph. Sizes, views and weights are computed only where they are needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from primitive_cache.torch.lowering.nodes import example, size_of


def _formula(size: Any, symbols: list[Any]) -> Any:
    """Return a function that computes a size as Dynamo's guards do, rounding included."""
    from torch.fx.experimental.symbolic_shapes import SymExprPrinter

    names = ", ".join(map(str, symbols))
    return size_function(f"lambda {names}: int({SymExprPrinter().doprint(size)})")


def size_function(formula: str) -> Any:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    function = eval(formula, {**SYMPY_INTERP, "__name__": __name__})
    function.__name__, function.formula = "size", formula
    return function


class Emitter:
    def __init__(self, supply: Callable[[Any], fx.Node]) -> None:
        """`supply` gives the node for a symbol, and for a placeholder that is not known yet."""
        self.graph = fx.Graph()
        self.known: dict[Any, Any] = {}
        self._supply = supply

    def size(self, size: Any) -> Any:
        if type(size) is int:
            return size
        if size not in self.known:
            symbols = sorted(size.free_symbols, key=str)
            given = tuple(map(self._supply, symbols))
            self.known[size] = (
                given[0]
                if size.is_Symbol
                else self.graph.call_function(_formula(size, symbols), given)
            )
        return self.known[size]

    def need(self, node: fx.Node) -> Any:
        if node not in self.known:
            value = example(node)
            if node.op == "placeholder" and isinstance(value, torch.Tensor):
                self.known[node] = self._supply(node)
            elif node.op != "placeholder" and not node.meta.get("is_size"):
                self.copy(node)
            elif isinstance(value, torch.Size):
                sizes = tuple(self.size(size_of(size)) for size in value)
                self.known[node] = self.graph.call_function(torch.Size, (sizes,))
            else:
                self.known[node] = self.size(size_of(value))
        return self.known[node]

    def copy(self, node: fx.Node) -> None:
        """Copy a node without its example, so that the new graph holds no fake tensor."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.need)
        self.known[node] = self.graph.create_node(node.op, node.target, args, kwargs, node.name)
