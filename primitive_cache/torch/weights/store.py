"""Packed weights. All graphs and single layers that want one form of a weight share one copy."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from primitive_cache import accounting
from primitive_cache.backends.onednn.plan import address
from primitive_cache.backends.protocol import Packing
from primitive_cache.graph.weights import Recipe
from primitive_cache.torch.weights.tracker import Watch


def _watches_in(value: Any) -> Iterator[Watch]:
    if isinstance(value, Watch):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _watches_in(item)


class Stored:
    """What a recipe gives, in one layout. It lives for as long as a graph or layer holds it."""

    def __init__(self, recipe: Recipe, packing: Packing | None, array: Any) -> None:
        self.watches = set(_watches_in(recipe))
        self._held: object = None
        if packing is not None:
            self._held = packed = packing.pack(array)
            array = packed.array
        elif not any(address(array) == watch.address for watch in self.watches):
            array = array.copy()  # A view would keep the weight's storage alive.
            self._held = accounting.Charge(accounting.WEIGHTS, array.nbytes)
        else:  # Kernels read the weight where it lies.
            array = next(w.array for w in self.watches if w.address == address(array))
        self.array = array
        if self._held and array.ndim:  # After a mere measure, the packing is still to come.
            for watch in self.watches:
                watch.release()


_stored: weakref.WeakValueDictionary[Hashable, Stored] = weakref.WeakValueDictionary()


def find(recipe: Recipe, packing: Packing | None, compute: Callable[[], Any]) -> Stored:
    """The recipe's leaves are watches. `compute` gives its array, as the packing takes it."""
    key = recipe, packing.name if packing else None
    if (stored := _stored.get(key)) is None:
        with np.errstate(all="ignore"):
            stored = _stored.setdefault(key, Stored(recipe, packing, compute()))
    return stored
