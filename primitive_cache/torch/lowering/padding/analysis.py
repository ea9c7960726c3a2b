"""Prove of each tensor in a graph that nothing needs its padded positions.

It goes back from the results. Positions become unneeded where an attention hides them as keys,
where a mask replaces them or multiplies them by 0, and where a single position is picked.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx

from primitive_cache.graph.ops import FLOATS
from primitive_cache.torch.lowering import nodes
from primitive_cache.torch.lowering.converters import RESHAPES, SPLITS
from primitive_cache.torch.lowering.nodes import dtype_of, name_of, shape_of
from primitive_cache.torch.lowering.padding import places
from primitive_cache.torch.lowering.padding.masks import Mask, Masks
from primitive_cache.torch.lowering.padding.places import Back, Digit, Place

_READING_NO_VALUE = {"size", "dim", "numel", "stride", ".shape", ".dtype", ".device"}
_READING_NO_VALUE |= {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


class Batch:
    """The sizes of a graph's first masked attention, and all attentions that have the same."""

    def __init__(self, graph: fx.Graph, masks: Masks) -> None:
        self.graph, self.masks = graph, masks
        self.size = self.length = None
        #: The masks of each attention, or of its softmax.
        self.attentions: dict[fx.Node, tuple[Mask, ...]] = {}
        for node in graph.nodes:
            if found := masks.of_attention(node):
                (size, _, _, length), hiding = found
                if not self.attentions:
                    self.size, self.length = size, length
                if (size, length) == (self.size, self.length):
                    self.attentions[node] = tuple(hiding)
        self.ways_back = functools.cache(_listed_ways)

    def place(self, batch: int, token: int) -> Place:
        digits = Digit(token, 1, self.length), Digit(batch, 1, self.size)
        return digits[: 1 if self.size == 1 else 2]

    def place_in(self, shape: tuple[Any, ...], token: int | None = None) -> Place | None:
        """Guess a place by the sizes. Fixed sizes may be equal by chance, so those go by order."""
        tokens = [axis for axis, size in enumerate(shape) if size == self.length]
        if token is None and tokens:
            is_leading = shape[:2] == (self.size, self.length) and type(self.length) is int
            token = 1 if is_leading else tokens[0] if len(tokens) == 1 else None
        batches = [axis for axis, size in enumerate(shape) if size == self.size and axis != token]
        if token is None or not (batches or self.size == 1):
            return None
        return self.place(batches[0] if batches else 0, token)

    def has_tokens(self, node: fx.Node, place: Place) -> bool:
        """Whether these are the positions of the first attention's keys, with no mask applied."""
        return not self._of_keys.isdisjoint(self._sources(node, place))

    @functools.cached_property
    def _of_keys(self) -> set[tuple[fx.Node, Place]]:
        first = next(iter(self.attentions))
        if name_of(first) == "softmax":
            return set(self._sources(self.ways_back(first)[0][0], self.place(0, 3)))
        return set(self._sources(self.ways_back(first)[1][0], self.place(0, 2)))

    def _sources(self, node: fx.Node, place: Place) -> Iterator[tuple[fx.Node, Place]]:
        """Yield a node and all from which it takes each position, but for what it fills in."""
        seen, waiting = {(node, place)}, [(node, place)]
        for node, place in waiting:
            if dtype_of(node) in FLOATS:
                yield node, place
            is_filled = name_of(node) != "mul" and self.masks.of_values(node)
            if is_filled and shape_of(node)[-2:] != (self.length,) * 2:
                continue
            for operand, back in self.ways_back(node):
                found = back and places.followed(place, back)
                if found and (operand, found) not in seen:
                    seen.add((operand, found))
                    waiting.append((operand, found))


def _listed_ways(node: fx.Node) -> list[tuple[fx.Node, Back | None]]:
    return list(places.ways_back(node))


class Analysis:
    """What it finds holds for a call whose masks hide the padding, if the `picks` are computed."""

    def __init__(self, batch: Batch, results: dict[fx.Node, Place]) -> None:
        """The padded positions of these `results` may hold anything."""
        self._batch = batch
        #: For each tensor, the places at whose padded positions nothing needs its elements.
        self.unneeded: dict[fx.Node, set[Place]] = {}
        self.picks: set[int] = set()
        #: The masks that must be 0 at padded positions, each with its tensor's rank and place.
        self.factors: list[tuple[Mask, int, Place]] = []
        #: The last node that mixes padded positions with others.
        self.obstacle: fx.Node | None = None
        for node in reversed(batch.graph.nodes):
            if node.op == "output":
                for result in node.all_input_nodes:
                    self._need(result, [results.get(result)])
            elif node in self.unneeded or not places.is_functional(node):
                is_read = name_of(node) not in _READING_NO_VALUE and node not in batch.masks.early
                if is_read and not self._is_passed_over(node):
                    self._visit(node, self.unneeded.get(node, set()))

    def _need(self, node: fx.Node, but_for: Iterable[Place | None]) -> None:
        spared = set(filter(None, but_for))
        self.unneeded[node] = self.unneeded.get(node, spared) & spared

    def _is_passed_over(self, node: fx.Node) -> bool:
        """Whether this is a split whose pieces have all spoken for themselves."""
        return name_of(node) in SPLITS and all(
            len(ways := self._batch.ways_back(user)) > 1 and ways[1][0] is node.args[0]
            for user in node.users
            if user in self.unneeded or not places.is_functional(user)
        )

    def _visit(self, node: fx.Node, own: set[Place]) -> None:
        ways = self._batch.ways_back(node)
        for position, (operand, back) in enumerate(ways):
            found = [places.followed(place, back) for place in own] if back else []
            if dtype_of(operand) and operand not in self._batch.masks.early:
                found += self._hidden_keys(node, position, operand)
                if not any(found):
                    found += self._left_out(node, operand)
                if not (any(found) or self.obstacle) and self._batch.place_in(shape_of(operand)):
                    self.obstacle = node
            self._need(operand, found)

    def _hidden_keys(
        self, node: fx.Node, position: int, operand: fx.Node
    ) -> Iterator[Place | None]:
        batch, shape = self._batch, shape_of(operand)
        if node in batch.attentions:
            if name_of(node) == "softmax":
                yield batch.place(0, 3)
            elif position in (1, 2) and len(shape) == 4 and shape[0] == batch.size:
                yield batch.place(0, 2)
        elif name_of(node) in ("matmul", "bmm") and position == 1 and len(shape) > 2:
            shares = batch.ways_back(node)[0][0]
            place = self._zeros_in(shares)
            is_aligned = len(shape_of(shares)) == len(shape) and shape_of(shares)[0] == shape[0]
            if place and is_aligned and place[0] == Digit(len(shape) - 1, 1, batch.length):
                is_outermost = all(digit.axis == 0 for digit in place[1:])
                yield (place[0]._replace(axis=len(shape) - 2), *place[1:]) if is_outermost else None

    def _zeros_in(self, shares: fx.Node) -> Place | None:
        """Return where the result of a masked softmax, in any shape, has its hidden keys."""
        source: Any = shares
        while name_of(source) in (*RESHAPES, "to", "type_as") and dtype_of(source.args[0]):
            source = source.args[0]
        if source not in self._batch.attentions or name_of(source) != "softmax":
            return None
        forwards = functools.partial(places.reshaped, shape_of(source), shape_of(shares))
        return places.followed(self._batch.place(0, 3), forwards)

    def _left_out(self, node: fx.Node, operand: fx.Node) -> Iterator[Place | None]:
        batch, shape = self._batch, shape_of(operand)
        if not node.op.startswith("call") or not node.args or batch.length not in shape:
            return
        if operand is node.args[0] and (picked := places.picked_position(node, batch.length)):
            self.picks.add(picked[1])
            yield batch.place_in(shape, picked[0])
        for x, mask in batch.masks.of_values(node):
            if x is operand and shape == shape_of(node) and (place := batch.place_in(shape)):
                spread = (1,) * (len(shape) - len(shape_of(mask[0]))) + shape_of(mask[0])
                if places.positions_of(place, spread):
                    self.factors.append((mask, len(shape), place))
                    yield place

    def share(self) -> float:
        """Return the share of the linear layers over tokens that need no padded position."""
        layers = [
            node
            for node in self.unneeded
            if nodes.called(node) in ("linear", "addmm") and self._batch.place_in(shape_of(node))
        ]
        return sum(bool(self.unneeded[node]) for node in layers) / max(len(layers), 1)
