"""How a graph's weights are made of a model's arrays, and in which layouts a plan wants them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from primitive_cache.backends.protocol import Packing
from primitive_cache.graph.analysis.nan_checks import Check


class Recipe(NamedTuple):
    """`function(*arguments)`, where an argument may be a recipe, a leaf, or a tuple of such.

    Equal recipes give equal arrays. So the function must compare by value, or be the only one.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def substituted(value: Any, leaf: Callable[[Any], Any], is_evaluated: bool = False) -> Any:
    """Pass each leaf of a recipe through `leaf`."""
    if isinstance(value, Recipe):
        arguments = substituted(value.arguments, leaf, is_evaluated)
        return value.function(*arguments) if is_evaluated else Recipe(value.function, arguments)
    if type(value) is tuple:
        return tuple(substituted(item, leaf, is_evaluated) for item in value)
    return leaf(value)


class Wanted(NamedTuple):
    """The weights that a plan reads: the position of each, its layout, and its check."""

    #: Equal for plans of one graph that want the same.
    name: str
    each: Sequence[tuple[int, Packing | None, Check | None]]
