"""Copy nodes into a new graph. Sizes, views and weights are computed only where they are needed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from primitive_cache.torch.reading import example, size_of


class Emitter:
    def __init__(self, supply: Callable[[Any], fx.Node]) -> None:
        """`supply` gives the node for a symbol, and for a placeholder that is not known yet."""
        self.graph = fx.Graph()
        self.known: dict[Any, Any] = {}
        self._supply = supply
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)

    def size(self, size: Any) -> Any:
        if type(size) is int:
            return size
        if size not in self.known:
            symbols = {s: fx.Proxy(self._supply(s), self._tracer) for s in size.free_symbols}
            result = sympy_interp(PythonReferenceAnalysis, symbols, size)
            self.known[size] = result.node if isinstance(result, fx.Proxy) else result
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
        """The examples are left behind, so that the new graph holds no fake tensor."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.need)
        self.known[node] = self.graph.create_node(node.op, node.target, args, kwargs, node.name)
