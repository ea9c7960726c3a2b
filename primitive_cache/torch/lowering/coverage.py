"""What the report learns of one graph: who multiplies by each weight, and what cuts its plans."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from torch import Tensor, fx

from primitive_cache.torch.lowering.nodes import (
    called,
    dtype_of,
    example,
    is_built_in,
    is_view,
    shape_of,
    storages,
)
from primitive_cache.torch.report import Report

_PRODUCT = re.compile("linear|^conv|attention|layer_fwd|mm$|mv$|dot$|lstm|gru|rnn|matmul|einsum")


class Coverage:
    def __init__(self, graph: fx.Graph, weights: dict[fx.Node, str]) -> None:
        """`weights` has the name of each placeholder that is a matrix or a filter."""
        self.fusions = Counter[str]()
        self._weights = weights
        self._keepers: dict[fx.Node, str | None] = dict.fromkeys(weights)
        self._cuts, self._since_plan = Counter[str](), Counter[str]()
        self._within_plans = Counter[str]()
        self._has_plan = False
        #: For each node that is made of weights alone, those weights.
        self._roots = {weight: {weight} for weight in weights}
        for node in graph.nodes:
            operands = [n for n in node.all_input_nodes if _is_data(n)]
            is_lookup = "embedding" in called(node)
            if operands and not is_lookup and all(n in self._roots for n in operands):
                self._roots[node] = set().union(*map(self._roots.__getitem__, operands))

    def _see(self, operands: Iterable[fx.Node], keeper: str) -> None:
        for operand in operands:
            for weight in self._roots.get(operand, ()):
                if self._keepers[weight] != "":
                    self._keepers[weight] = keeper

    def planned(self, members: Iterable[fx.Node]) -> None:
        for node in members:
            if _PRODUCT.search(called(node)):
                self._see(node.all_input_nodes, "")
        self._cuts += self._since_plan
        self._since_plan, self._has_plan = Counter(), True

    def kept(self, node: fx.Node) -> None:
        """Note a node that PyTorch runs. One on an empty batch says nothing about its weights."""
        operands = node.all_input_nodes
        may_multiply = _PRODUCT.search(called(node)) or not is_built_in(node)
        if may_multiply and not any(dtype_of(n) and 0 in shape_of(n) for n in operands):
            self._see(operands, called(node))

    def hosted(self, node: fx.Node, reason: str) -> None:
        """Note a node that PyTorch runs within a plan."""
        self.kept(node)
        if storages(node) and not is_view(node) and called(node) != "getitem":
            self._within_plans[_described(node, reason)] += 1

    def cut(self, node: fx.Node, reason: str) -> None:
        """Note a cut at a node. The first between two plans is reported."""
        if self._has_plan and not self._since_plan:
            self._since_plan[_described(node, reason)] += 1

    def tell(self, report: Report, name: str) -> None:
        for weight, keeper in self._keepers.items():
            report.saw(self._weights[weight], example(weight).numel(), keeper)
        report.lowered(name, self.fusions, self._cuts, self._within_plans)


def _described(node: fx.Node, reason: str) -> str:
    return f"{called(node).lstrip('.')}, because {reason}"


def _is_data(node: fx.Node) -> bool:
    """Whether a node is more than a size or an index."""
    value = example(node)
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, Tensor) and first.is_floating_point()
