"""Make a second graph, which computes only those positions of a batch that count.

A linear layer whose padded positions nothing needs takes its rows as one long sequence. What
follows it and treats positions alike does so too. Any other node gets its padding back, as copies
of a real position.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from primitive_cache.graph import ops
from primitive_cache.graph.ir import Graph, Node, in_order
from primitive_cache.graph.ops import Positions


def can_unpad(graph: Graph) -> bool:
    return any(node.unneeded for node in graph.with_op("linear"))


class Options(NamedTuple):
    #: These name the count of the positions that are kept, and the padded length.
    kept: ops.Named
    longest: ops.Named
    #: The numbers of the masks that hide padding and do nothing else.
    plain: Collection[int]
    #: Whether padded tokens are looked up all the same, so that a bad one fails as in PyTorch.
    looks_up_all: bool


def unpadded(graph: Graph, options: Options) -> Graph:
    """The new graph has the same weights, and three more inputs.

    They give the flat index of each kept position, each position's place among those, and each
    sequence's counts of kept positions and of keys. Any kept past the last sequence are spare.
    """
    (new := Graph(in_order(_Unpadding(graph, options).nodes))).verify()
    return new


class _Unpadding:
    def __init__(self, graph: Graph, options: Options) -> None:
        self._count, self._longest, self._plain, self._looks_up_all = options
        #: The new nodes, by the old one and the axes that are unpadded, if any.
        self._made: dict[tuple[Node, Positions | None], Node] = {}
        #: Those of the nodes that are computed without padding.
        self._axes: dict[Node | None, Positions] = {}
        self._kept, self._places, self._counts = indices = [Node("input") for _ in range(3)]
        for node in graph.nodes:
            if axes := self._axes_of(node):
                self._axes[node] = axes
                self._made[node, axes] = self._without_padding(node, axes)
            else:
                self._made[node, None] = Node(
                    node.op, [*map(self._whole, node.inputs)], node.options
                )
        made = list(self._made.values())
        self.nodes = [*(self._made[node, None] for node in graph.inputs), *indices, *made]

    def _whole(self, node: Node | None) -> Node | None:
        if node is not None and (node, None) not in self._made:
            axes = self._axes[node]
            self._made[node, None] = Node("repad", [self._made[node, axes], self._places], axes)
        return node and self._made[node, None]

    def _part(self, node: Node | None, axes: Positions) -> Node | None:
        if node is None or (node not in self._axes and _is_alike_everywhere(node, axes)):
            return self._whole(node)
        if (node, axes) not in self._made:
            is_lookup = self._is_lookup(node, axes)
            new = self._without_padding(node, axes) if is_lookup else self._unpad(node, axes)
            self._made[node, axes] = new
        return self._made[node, axes]

    def _unpad(self, node: Node, axes: Positions) -> Node:
        return Node("unpad", [self._whole(node), self._kept, self._places], axes)

    def _is_lookup(self, node: Node, axes: Positions) -> bool:
        return node.op == "embedding" and not self._looks_up_all and _spares(axes, -1)

    def _axes_of(self, node: Node) -> Positions | None:
        """Return the axes without whose padding a node should be computed."""
        if node.op == "linear":
            return next((axes for axes in node.unneeded if _spares(axes, -1)), None)
        if node.op == "embedding":
            return next((axes for axes in node.unneeded if self._is_lookup(node, axes)), None)
        if node.op == "attention":
            wanted = Positions(4, 0, 2), Positions(4, None, 2)
            found = (axes for axes in wanted if axes in node.unneeded)
            return next(found, None) if node.mask in self._plain else None
        if node.op in ("binary", "cat"):
            given = (self._axes.get(source) for source in node.inputs)
            found = (axes for axes in given if axes is not None and axes in node.unneeded)
            return next(
                (a for a in found if node.op != "cat" or _spares(a, node.options.axis)), None
            )
        axes = self._axes.get(node.inputs[0]) if node.inputs else None
        return axes and _following(node, axes)

    def _without_padding(self, node: Node, axes: Positions) -> Node:
        inputs, options = list(node.inputs), node.options
        if node.op == "embedding":
            indices = self._unpad(inputs[1], axes._replace(rank=axes.rank - 1))
            return Node("embedding", [self._whole(inputs[0]), indices])
        if node.op == "attention":
            heads = [self._part(source, axes) for source in inputs[:3]]
            return Node("ragged_attention", [*heads, self._counts], (options.scale, self._longest))
        if node.op in ("binary", "cat"):
            return Node(node.op, [self._part(source, axes) for source in inputs], options)
        if node.op == "linear":
            x, weight, bias, residual = inputs
            fixed = self._whole(weight), self._whole(bias)
            return Node(
                "linear", [self._part(x, axes), *fixed, self._part(residual, axes)], options
            )
        new = [self._made[inputs[0], self._axes[inputs[0]]], *map(self._whole, inputs[1:])]
        if node.op == "reshape":
            sizes: dict[int | None, Any] = {axes.batch: 1, axes.token: self._count}
            options = (tuple(sizes.get(axis, size) for axis, size in enumerate(options.shape)),)
        return Node(node.op, new, options)


def _is_alike_everywhere(node: Node, axes: Positions) -> bool:
    """Whether an operand is broadcast over both the batch and the tokens."""
    if node.shape is None:
        return False
    shape = (1,) * (axes.rank - len(node.shape)) + node.shape
    return all(shape[axis] == 1 for axis in (axes.batch, axes.token) if axis is not None)


def _spares(axes: Positions, *others: int) -> bool:
    return not {axes.batch, axes.token} & {axis % axes.rank for axis in others}


def _following(node: Node, axes: Positions) -> Positions | None:
    """Return the axes of a node with one unpadded operand, if it treats each position alone."""
    o, (rank, batch, token) = node.options, axes
    if node.op in ("unary", "cast"):
        return axes
    if node.op in ("layer_norm", "rms_norm"):
        return axes if _spares(axes, *range(-len(o.shape), 0)) else None
    if node.op in ("slice", "softmax"):
        return axes if _spares(axes, o.axis) else None
    if node.op == "reduce":
        return axes if o.keeps_axes and _spares(axes, *o.axes) else None
    if node.op == "permute":
        return Positions(
            rank, None if batch is None else o.order.index(batch), o.order.index(token)
        )
    if node.op == "select" and _spares(axes, o.axis):
        gone = o.axis % rank
        return Positions(rank - 1, batch and batch - (batch > gone), token - (token > gone))
    # The operand's axes were found from those of its result, so a single pair must be its own.
    return node.unneeded[0] if node.op == "reshape" and len(node.unneeded) == 1 else None
