"""A graph of operations, with its verifier and its printer."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from primitive_cache.errors import InputError
from primitive_cache.graph import ops
from primitive_cache.graph.ops import FUNCTIONS, OPERATIONS, PRODUCTS, Function
from primitive_cache.ir.activations import Activation
from primitive_cache.ir.precision import SPEEDS
from primitive_cache.ir.windows import Window
from primitive_cache.ops.convolution import Filter, read_filter

#: The operator in the key of a graph's entry.
OPERATOR = "graph"
T = TypeVar("T")


@dataclass(eq=False)
class Node:
    """`op` is a row of `ops.OPERATIONS`, and `options` has the type that it names."""

    op: str
    inputs: list[Any] = field(default_factory=list)
    options: Any = ()
    #: The rest serves the passes, and is no part of a graph's text.
    #: Each size is a number, or else something that is equal for sizes that always are.
    shape: tuple[Any, ...] | None = None
    dtype: str = "float32"
    #: How a weight is made: see `weights.Recipe`.
    recipe: Any = None
    #: The axes on which nothing needs the values at padded positions.
    unneeded: tuple[ops.Positions, ...] = ()
    #: For an attention that could run on each sequence alone, the number of its mask.
    mask: int | None = None

    def __post_init__(self) -> None:
        self.options = ops.options_of(self.op, self.options)

    @classmethod
    def weight(cls, shape: Any, recipe: Any, dtype: str = "float32") -> Node:
        return cls("weight", [], (shape, dtype), shape, dtype, recipe)

    def become(self, other: Node) -> None:
        """Compute what `other` does, for the same users."""
        self.op, self.inputs, self.options = other.op, other.inputs, other.options

    @property
    def function(self) -> Activation | None:
        """The elementwise function that it ends with."""
        if self.op in ("unary", "binary"):
            return Activation(*self.options)
        return self.options.activation if self.op in PRODUCTS else None

    @property
    def traits(self) -> Function:
        """What its last step does to magnitudes and to NaN."""
        if function := self.function:
            return FUNCTIONS[function.name]
        return Function(OPERATIONS[self.op].growth, OPERATIONS[self.op].nan)

    @property
    def filter(self) -> Filter:
        """That of a convolution."""
        form = read_filter(self.inputs[1].options.shape, self.options.geometry)
        return form._replace(window=lopsided(form.window, self.options))


def lopsided(window: Window, options: ops.Convolution) -> Window:
    if options.lopsided is None:
        return window
    return window._replace(after=tuple(map(sum, zip(window.after, options.lopsided, strict=True))))


class Graph:
    """Nodes that no longer change, each after its inputs."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = tuple(nodes)
        self.inputs, self.outputs = self.with_op("input"), self.with_op("output")
        self._analyses: dict[object, Any] = {}

    def with_op(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]

    def verify(self) -> None:
        """Raise `InputError` for a node that its operation does not allow."""
        earlier, users = set[Node](), Counter(n for node in self.nodes for n in node.inputs)
        for node in self.nodes:
            if problem := _problem(node, earlier, users):
                raise InputError(f"node {len(earlier)}, a {node.op}, {problem}")
            earlier.add(node)

    def __str__(self) -> str:
        names = {node: f"%{at}" for at, node in enumerate(self.nodes)}
        lines = []
        for node, name in names.items():
            given = [names[source] if source else "_" for source in node.inputs]
            defaults = type(node.options)._field_defaults
            given += [
                f"{option}={tuple(value) if isinstance(value, tuple) else value}"
                for option, value in node.options._asdict().items()
                if option not in defaults or value != defaults[option]
            ]
            lines.append(f"{name} = {node.op}({', '.join(given)})")
        return "\n".join(lines)


def _problem(node: Node, earlier: set[Node], users: Counter[Node]) -> str:
    operation, count = OPERATIONS[node.op], len(node.inputs)
    least = len(operation.operands) - (operation.is_variadic and operation.operands[-1].is_optional)
    if count < least or (count > least and not operation.is_variadic):
        return f"has {count} operands"
    for at, source in enumerate(node.inputs):
        operand = operation.operand(at)
        if source is None:
            if not operand.is_optional:
                return f"lacks its {operand.name}"
        elif source not in earlier or source.op == "output":
            return f"has for its {operand.name} no value that comes before it"
        elif OPERATIONS[source.op].has_results != (node.op == "result"):
            return f"mistakes how many results its {operand.name} has"
        elif operand.is_written and (source.op != "input" or users[source] > 1):
            return f"needs an input of its own for its {operand.name}"
        elif operand.is_packed and source.op != "weight":
            return f"needs a weight for its {operand.name}"
        elif source.op == "weight" and source.options.dtype not in operand.dtypes:
            return f"takes no {source.options.dtype} as its {operand.name}"
    if node.function and node.function.name not in FUNCTIONS:
        return f"names the unknown function {node.function.name!r}"
    if node.op in PRODUCTS and node.options.precision not in SPEEDS:
        return f"names the unknown precision {node.options.precision!r}"
    return ""


def analysis(function: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Keep what a function finds with each graph."""

    @functools.wraps(function)
    def kept(graph: Graph) -> T:
        if function not in graph._analyses:
            graph._analyses[function] = function(graph)
        found: T = graph._analyses[function]
        return found

    return kept


def in_order(nodes: Sequence[Node]) -> list[Node]:
    """Return what has an effect and what that needs, each node after its own inputs."""
    needed, stack = set[Node](), [node for node in nodes if OPERATIONS[node.op].has_effect]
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
