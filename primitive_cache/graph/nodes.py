"""A graph of operators: as nodes while it is built and fused, and as text in a key."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from primitive_cache.errors import InputError
from primitive_cache.ir import winograd
from primitive_cache.ir.tensors import Dims
from primitive_cache.ops.convolution import read_filter

#: The operator in the key of a graph's entry.
OPERATOR = "graph"
VIEWS = "reshape", "expand", "permute", "slice", "select"
PRODUCTS = "linear", "convolution"
#: The option of a filter that Winograd's method must leave alone.
DIRECT = "direct"
_LEAST_SHARE = 0.6  # The least share of all filters' weights that Winograd's method must take.


@dataclass(eq=False)
class Node:
    """`op` is "input", "weight", "output", one of `VIEWS`, or a row of `planning.OPERATIONS`.

    A view's options may name the sizes that come with each call: "#0", "#1" and so on.
    """

    op: str
    inputs: list[Any] = field(default_factory=list)
    options: tuple[Any, ...] = ()
    #: Each size is a number, or else something that is equal for sizes that always are.
    shape: tuple[Any, ...] | None = None
    dtype: str = "float32"
    #: How a weight is made: see `weights.Recipe`.
    recipe: Any = None

    def become(self, other: Node) -> None:
        """Compute what `other` does, for the same users."""
        self.op, self.inputs, self.options = other.op, other.inputs, other.options


class Row(NamedTuple):
    """A node whose inputs are the numbers of earlier rows."""

    op: str
    inputs: tuple[int | None, ...]
    options: tuple[Any, ...]


def in_order(nodes: Sequence[Node]) -> list[Node]:
    """Return the inputs, and what the outputs need, each node after its own inputs."""
    needed, stack = set[Node](), [node for node in nodes if node.op in ("input", "output")]
    while stack:
        if (node := stack.pop()) is not None and node not in needed:
            needed.add(node)
            stack += node.inputs
    ordered: dict[Node, None] = {}

    def visit(node: Node | None) -> None:
        if node is not None and node not in ordered:
            for source in node.inputs:
                visit(source)
            ordered[node] = None

    for node in filter(needed.__contains__, nodes):
        visit(node)
    return list(ordered)


def as_text(nodes: Sequence[Node]) -> str:
    """A row names each input by how far back it lies, so that equal layers compress well."""
    numbers = {node: number for number, node in enumerate(nodes)}
    rows = [
        (
            node.op,
            [source and numbers[node] - numbers[source] for source in node.inputs],
            (node.shape, node.dtype, *node.options) if node.op == "weight" else node.options,
        )
        for node in nodes
    ]
    return sys.intern(json.dumps(rows, separators=(",", ":")))


def with_direct(text: str, filters: Collection[int | None]) -> str:
    """Return a graph in which Winograd's method must leave the weights in these rows alone."""
    if not filters:
        return text
    rows = json.loads(text)
    for number in set(filters):
        rows[number][2][2:] = [DIRECT]
    return sys.intern(json.dumps(rows, separators=(",", ":")))


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


@functools.lru_cache(256)
def rows_of(text: str) -> tuple[Row, ...]:
    rows: list[Row] = []
    for op, distances, options in as_tuples(json.loads(text)):
        if not all(back is None or 0 < back <= len(rows) for back in distances):
            raise InputError("a row reads one that does not come before it")
        rows.append(Row(op, tuple(back and len(rows) - back for back in distances), options))
    return tuple(rows)


@functools.lru_cache(256)
def rows_with(text: str, op: str) -> tuple[int, ...]:
    return tuple(number for number, row in enumerate(rows_of(text)) if row.op == op)


@functools.lru_cache(256)
def last_uses(text: str) -> dict[int | None, int]:
    """Return the last row that reads each row."""
    return {source: at for at, row in enumerate(rows_of(text)) for source in row.inputs}


@functools.lru_cache(256)
def patches_of(text: str) -> dict[int, Dims]:
    """Return the patch of each row that Winograd's method may compute.

    Its maps are channels-last, which slows other convolutions. So there must be few of those.
    """
    rows, patches, sizes = rows_of(text), {}, {}
    for number, row in enumerate(rows):
        if row.op == "convolution" and row.inputs[1] is not None:
            shape, dtype, *marks = rows[row.inputs[1]].options
            form, sizes[number] = read_filter(shape, row.options[0]), prod(shape)
            is_free = dtype == "float32" and DIRECT not in marks and form.output_padding is None
            if is_free and (patch := winograd.patch_for(shape, form.window, form.groups)):
                patches[number] = patch
    taken = sum(map(sizes.__getitem__, patches))
    return patches if taken >= _LEAST_SHARE * sum(sizes.values()) else {}
