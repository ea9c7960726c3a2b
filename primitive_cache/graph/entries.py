"""A graph's entries in the cache. One call is one lookup, by its exact shapes."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.arena import Lease
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.protocol import Supply
from primitive_cache.caching.context import current
from primitive_cache.caching.events import listeners
from primitive_cache.caching.store import Store
from primitive_cache.dispatch.sharing import CacheSupply, promote
from primitive_cache.errors import InputError, RefusalError, UnsupportedError
from primitive_cache.graph.host import Host
from primitive_cache.graph.ir import OPERATOR, Graph, analysis
from primitive_cache.graph.planner import Call, Request, plan_for
from primitive_cache.graph.serialize import graph_of
from primitive_cache.ir.key import Key
from primitive_cache.ir.tensors import Tensor

_ENTRY_BYTES = 2048
_FEWEST_CALLS, _MOST_CALLS = 2, 32
_MANY_FILTERS = 6
_MEMORY_IN_CALLS = 3  # An exact plan's memory is priced as the time of this many calls.


class Entry:
    """Runs one shape, on shared primitives until it has earned its own."""

    def __init__(self, key: Key, supply: Supply, other: Request | None = None) -> None:
        text, sizes, *given = key.options
        forms = [form and Tensor(tuple(form[0]), form[1], form[2]) for form in given]
        varies = supply.varies(text, hash(key.options[1:]))
        varies = varies or (supply.may_share() and _has_many_tiles(graph_of(text)))
        self.plan = plan = plan_for(text, forms, sizes, supply, not varies, other)
        self.nbytes = _ENTRY_BYTES + plan.nbytes
        self._key, self._calls, self._earning = key, 0, float("inf")
        if varies and plan.loss > costs.STEP:
            price = costs.CREATION * plan.bound.parts + _MEMORY_IN_CALLS * plan.bound.work
            self._earning = min(price / plan.loss, _MOST_CALLS)

    def run(
        self, addresses: Sequence[int], weights: Sequence[int], host: Host, lease: Lease
    ) -> None:
        """`addresses` are those of the inputs that are not None, then of room for the outputs.

        `weights` are the addresses of what the plan has as `wanted`.
        """
        start = perf_counter() if listeners else 0.0
        plan = self.plan
        plan.bound.schedule.run(addresses, weights, plan.further, Call(host, plan.actions), lease)
        if start:
            end = perf_counter()
            for listener in tuple(listeners):
                listener.executed(self._key, start, end)
        self._calls += 1
        if self._calls >= self._earning and self._calls >= _FEWEST_CALLS:
            self._earning = float("inf")
            promote(self._key, Entry)


def rebuilt(key: Key, supply: Supply) -> Entry:
    """Return the entry for a key from a file, whose nodes may hold anything."""
    try:
        return Entry(key, supply)
    except (AttributeError, StopIteration, AssertionError):
        raise InputError("a graph's nodes do not fit together") from None


@analysis
def _has_many_tiles(graph: Graph) -> bool:
    """Whether a graph should use tiles from its first call, lest a later call create them all."""
    filters = graph.with_op("convolution")
    return sum(node.options.geometry.spatial == 1 for node in filters) >= _MANY_FILTERS


def find(options: tuple[Any, ...], other: Request | None = None) -> Entry:
    """Return the entry for a graph's text, the sizes that it names, and each input's form.

    A form is a shape, its strides in elements and a dtype, or None for a mask that is left out.
    `other` shows which sizes can vary: see `plan_for`.
    """
    store, key = current(), (OPERATOR, options, library.load().team_size(), (), None)
    entry: Entry = store.find(key) or _create(store, Key(*key), other)
    return entry


def _create(store: Store, key: Key, other: Request | None) -> Entry:
    supply = CacheSupply(store, key)
    try:
        return store.create(key, lambda: Entry(key, supply, other), _nbytes, parts=supply.parts)
    except (InputError, UnsupportedError) as error:  # The rules and oneDNN refuse with these.
        raise RefusalError(f"no plan takes these shapes ({error})") from None


def _nbytes(entry: Entry) -> int:
    return entry.nbytes
