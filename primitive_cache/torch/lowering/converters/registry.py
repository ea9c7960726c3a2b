"""The table of converters, and the readers of arguments that they share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx

from primitive_cache.errors import RefusalError
from primitive_cache.graph.ir import Node
from primitive_cache.torch.lowering.nodes import example, name_of, shape_of, size_of

Converter = Callable[..., Node]
_CONVERTERS: dict[str, tuple[Converter, inspect.Signature]] = {}
RESHAPES = "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"
SPLITS = "split", "chunk", "unbind"


class Fixed(NamedTuple):
    """An operand that must be made of weights alone. A plan reads it packed, or transposed."""

    node: fx.Node
    is_transposed: bool = False


class Made(NamedTuple):
    """A weight that a function of arrays makes of several."""

    function: Callable[..., Any]
    nodes: tuple[fx.Node, ...]
    shape: tuple[int, ...]


class Table(NamedTuple):
    """An operand that a plan reads where it lies, even if it is a weight."""

    node: fx.Node


def is_converted(node: fx.Node) -> bool:
    return name_of(node) in _CONVERTERS


def convert(node: fx.Node) -> Node:
    require(is_converted(node), "plans lack it")
    function, signature = _CONVERTERS[name_of(node)]
    try:
        signature.bind(node, *node.args, **node.kwargs)
    except TypeError:
        raise RefusalError("plans lack it with these arguments") from None
    return function(node, *node.args, **node.kwargs)


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        _CONVERTERS.update(dict.fromkeys(names, (function, inspect.signature(function))))
        return function

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise RefusalError(reason)


def number(value: Any) -> float:
    require(type(value) in (int, float) and abs(value) < 1e30, "a number in it varies or is huge")
    return float(value)


def integers(value: Any, count: int | None = None) -> tuple[int, ...]:
    values = tuple(map(size_of, value if isinstance(value, tuple | list) else (value,)))
    require(all(type(n) is int for n in values), "an option of it depends on a size")
    return values * count if count and len(values) == 1 else values


def axis_of(x: fx.Node, axis: Any) -> int:
    require(type(axis) is int and shape_of(x), "it has no fixed axis")
    return int(axis % len(shape_of(x)))


def is_tensor(value: Any) -> bool:
    return isinstance(example(value), Tensor)
