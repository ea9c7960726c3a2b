"""A model's weights as plans read them. All its graphs share one packed copy of each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primitive_cache import accounting
from primitive_cache.backends.onednn.plan import address
from primitive_cache.backends.protocol import Packing


class Source:
    """An array of the model's, as it is now. It owns what was made of it, and not the array."""

    def __init__(self) -> None:
        self.made: dict[Hashable, _Made] = {}

    def retire(self) -> None:
        """Drop what was made of the array, which has changed or gone."""
        for key, made in self.made.copy().items():
            for source in made.sources:
                source.made.pop(key, None)

    def rest(self) -> None:
        """Hear that the array has been read, and may not be needed again."""


class Recipe(NamedTuple):
    """`function(*arguments)`, where an argument may be a recipe, a source, or a tuple of such.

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


def _sources(value: Any) -> Iterator[Source]:
    if isinstance(value, Source):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _sources(item)


class _Made:
    def __init__(self, recipe: Recipe, packing: Packing | None, read: Reader) -> None:
        self.sources = list(_sources(recipe))
        given: list[Any] = []

        def leaf(value: Any) -> Any:
            if isinstance(value, Source):
                given.append(value := read(value))
            return value

        with np.errstate(all="ignore"):
            array: NDArray[Any] = np.asarray(substituted(recipe, leaf, True), order="C")
            self.least, self.most = float(array.min()), float(array.max())
        self._held: object = None
        if packing is not None:
            self._held = packed = packing.pack(array)
            array = packed.array
        elif len(given) > 1 or address(array) != getattr(self.sources[0], "address", None):
            array = array.copy()  # A view would keep its source alive.
            self._held = array, accounting.Charge(accounting.WEIGHTS, array.nbytes)
        self.address = address(array)
        for source in self.sources:
            source.rest()


#: Returns a source's array, in the form that its recipes take.
Reader = Callable[[Source], Any]


class Wanted(NamedTuple):
    """The weights that a plan reads, each with its layout and the least value that it may hold."""

    name: str
    each: Sequence[tuple[int, Packing | None, float]]
    most: float


class Weights:
    """The weights of one graph in one model. Make another when a source retires."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        self._recipes = recipes
        self._held: set[_Made] = set()
        #: By the name of what is wanted. None if a weight is out of bounds.
        self.addresses: dict[str, tuple[int, ...] | None] = {}

    def make(self, wanted: Wanted, read: Reader) -> tuple[int, ...] | None:
        found, is_bounded = [], True
        for index, packing, least in wanted.each:
            recipe = self._recipes[index]
            key = recipe, packing.name if packing else None
            if (made := next(_sources(recipe)).made.get(key)) is None:
                made = _Made(recipe, packing, read)
                for source in made.sources:
                    made = source.made.setdefault(key, made)
            self._held.add(made)
            found.append(made.address)
            is_bounded &= wanted.most == np.inf or least <= made.least <= made.most <= wanted.most
        return self.addresses.setdefault(wanted.name, tuple(found) if is_bounded else None)
