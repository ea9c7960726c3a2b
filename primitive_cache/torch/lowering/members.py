"""Sort a run of nodes from Dynamo: which a plan computes, and which PyTorch does, and when."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import fx

from primitive_cache.graph.ir import Node
from primitive_cache.graph.ops import PRODUCTS
from primitive_cache.torch.lowering.converters import Fixed, Made, Table
from primitive_cache.torch.lowering.nodes import dtype_of, example, shape_of, size_of, symbols_of

WITH_WEIGHTS = *PRODUCTS, "recurrence"
#: These are worth a plan's while wherever their operands come from. Others only follow them.
LEADING = {*WITH_WEIGHTS, "embedding", "pad", "attention", "max_pool", "avg_pool"}
LEADING |= {"layer_norm", "rms_norm", "group_norm", "batch_norm"}


def leaves(tree: Node) -> Iterator[fx.Node | Fixed | Made | Table]:
    for source in tree.inputs:
        if isinstance(source, Node):
            yield from leaves(source)
        elif source is not None:
            yield source


class Views(dict[fx.Node, Node | None]):
    """The conversion of each view. That is None for a split, whose pieces are views."""

    def base(self, node: fx.Node) -> fx.Node:
        while node in self:
            node = node.all_input_nodes[0]
        return node

    def sources(self, node: fx.Node) -> list[fx.Node]:
        return list(map(self.base, node.all_input_nodes))


def _operands(tree: Node) -> list[fx.Node]:
    return [n for n in leaves(tree) if isinstance(n, fx.Node) and not n.meta.get("is_mask")]


def _symbols(*nodes: fx.Node) -> frozenset[Any]:
    return symbols_of(*(size for node in nodes if dtype_of(node) for size in shape_of(node)))


class Members:
    """`run` has the conversion of each node, or None."""

    def __init__(self, run: dict[fx.Node, Node | None], views: Views) -> None:
        products = {n: tree for n, tree in run.items() if tree and tree.op in WITH_WEIGHTS}
        #: A plan's key holds these sizes. So that a decoder's growing length stays out of it, a
        #: node with a further size is PyTorch's.
        self.symbols = _symbols(*products, *(n for t in products.values() for n in _operands(t)))
        #: The nodes that the plan computes.
        self.ours: dict[fx.Node, Node] = {}
        self.before: list[fx.Node] = []
        #: Ours, and PyTorch's between them, in their order.
        self.within: dict[fx.Node, None] = {}
        for node, tree in run.items():
            if products and tree and self._takes(node, tree, views):
                self.ours[node] = tree
            # A write must not overtake a node that reads its target.
            earlier = self.within if node.meta.get("is_private_write") else views.sources(node)
            if node in self.ours or any(other in self.within for other in earlier):
                self.within[node] = None
            else:
                self.before.append(node)
        self.after: list[fx.Node] = []
        while self.within and next(reversed(self.within)) not in self.ours:
            self.after.insert(0, self.within.popitem()[0])
        for node in list(self.after):  # Only tensors leave a plan.
            if any(n in self.within and not dtype_of(n) for n in node.all_input_nodes):
                self.after.remove(node)
                self.within[node] = None

    def _takes(self, node: fx.Node, tree: Node, views: Views) -> bool:
        if tree.op in WITH_WEIGHTS:
            return True
        operands = _operands(tree)
        if any(not dtype_of(n) and views.base(n) not in self.ours for n in operands):
            return False  # It picks one of PyTorch's results.
        given = [n for n in operands if views.base(n) not in self.ours]
        strides = symbols_of(*(size_of(step) for n in given for step in example(n).stride()))
        fits = _symbols(node, *operands) | strides <= self.symbols
        # PyTorch is slow to join results that lie in different layouts.
        is_joining = tree.op == "cat" and any(views.base(n) in self.within for n in operands)
        return fits and (tree.op in LEADING or is_joining or len(given) < len(operands))
