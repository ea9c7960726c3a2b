"""A graph's entries in the cache. One call is one lookup, by its exact shapes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from time import perf_counter
from typing import Any

from primitive_cache.backends.onednn.arena import Lease
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.protocol import Supply
from primitive_cache.caching.context import current
from primitive_cache.caching.events import listeners
from primitive_cache.caching.store import Store
from primitive_cache.dispatch.sharing import CacheSupply, promote
from primitive_cache.errors import InputError, RefusalError, UnsupportedError
from primitive_cache.graph import buckets
from primitive_cache.graph.assembly import CREATION, PRODUCTS_PER_MICROSECOND
from primitive_cache.graph.nodes import OPERATOR, rows_of, rows_with
from primitive_cache.graph.planning import Planner
from primitive_cache.ir.key import Key
from primitive_cache.ir.tensors import Dims, Tensor, dense_strides
from primitive_cache.ir.tiles import round_up

_ENTRY_BYTES = 2048
_CONVOLUTION = 3 * CREATION
_FEWEST_CALLS, _MOST_CALLS = 2, 32
_FEWEST_BITS, _SMALL_SIDE = 3, 128
_MANY_FILTERS = 6
_MEMORY_IN_CALLS = 3  # An exact plan's memory is priced as the time of this many calls.


class Plan:
    """A schedule, with what a call must give it."""

    def __init__(
        self,
        text: str,
        forms: Sequence[Tensor | None],
        sizes: Dims,
        supply: Supply,
        is_exact: bool,
        maps: buckets.Maps | None = None,
    ) -> None:
        planner, rows = Planner(supply, is_exact, maps), rows_of(text)
        planner.plan(text, forms, sizes)
        self.schedule, self.wanted = planner.finish()
        if maps:
            self.schedule.bind_at_once()
        self.inputs = {n: t for n, t in planner.ends.items() if rows[n].op == "input"}
        self.outputs = {n: t for n, t in planner.ends.items() if rows[n].op == "output"}
        #: The convolutions that run by Winograd's method.
        self.patched = planner.patched
        self.parts, self.work, self.loss = len(planner.parts), planner.work, planner.loss
        self.nbytes = self.schedule.nbytes + planner.held_bytes


class Entry:
    """Runs one shape, on a plan of its own or on its bucket's."""

    def __init__(self, key: Key, supply: Supply) -> None:
        text, sizes, *given = key.options
        forms = [form and Tensor(tuple(form[0]), form[1], form[2]) for form in given]
        self._key, self._calls = key, 0
        self._sizes: buckets.Sizes | None = None
        self._earning = float("inf")
        self.nbytes = _ENTRY_BYTES
        varies = supply.varies(text, hash(key.options[1:]))
        if varies := varies or (supply.may_share() and _has_many_tiles(text)):
            with suppress(InputError, UnsupportedError):
                self._share(text, forms, sizes, supply)
        if self._sizes is None:
            self.plan = plan = Plan(text, forms, sizes, supply, is_exact=not varies)
            self.results = list(plan.outputs.values())
            self.nbytes += plan.nbytes
            if plan.loss and varies:
                price = CREATION * plan.parts + _MEMORY_IN_CALLS * plan.work
                self._earning = min(price / plan.loss, _MOST_CALLS)

    def _share(self, text: str, forms: list[Any], sizes: Dims, supply: Supply) -> None:
        if (maps := buckets.maps_of(text)) is None:
            return
        numbers = rows_with(text, "input")
        true = {n: form for n, form in zip(numbers, forms, strict=True) if n in maps.extent_of}
        if (extents := maps.extents(true)) is None or not all(t.size for t in true.values()):
            return
        first = next(iter(true.values()))
        work = maps.products * first.size / first.shape[1] / PRODUCTS_PER_MICROSECOND
        creation = _CONVOLUTION * maps.filters
        bits = _FEWEST_BITS + (work > 1.5 * creation) + (work > 6 * creation)
        padded = [
            _rounded(form, bits) if n in true else form
            for n, form in zip(numbers, forms, strict=True)
        ]
        make = functools.partial(Plan, text, padded, sizes, supply, True, maps)
        plan = supply.part((text, sizes, *padded), make)
        tensors = {n: form._replace(slot=plan.inputs[n].slot) for n, form in true.items()}
        for number, tensor in plan.outputs.items():
            if number in maps.extent_of:
                shape = tensor.shape[:2] + extents[maps.extent_of[number]]
                tensors[number] = tensor.like(shape, rows_of(text)[number].options[0])
        self.plan, self._sizes = plan, buckets.Sizes(extents, tensors)
        self.results = [tensors.get(number, tensor) for number, tensor in plan.outputs.items()]
        growth = prod(_rounded(first, bits).shape[2:]) / prod(first.shape[2:]) - 1
        self._earning = min(creation / (work * growth + 10 * maps.filters), _MOST_CALLS)

    def run(self, addresses: Sequence[int], weights: Sequence[int], lease: Lease) -> None:
        """`addresses` are those of the inputs that are not None, then of room for the `results`.

        `weights` are the addresses of what the plan has as `wanted`.
        """
        start = perf_counter() if listeners else 0.0
        self.plan.schedule.run(addresses, weights, self._sizes, lease)
        if start:
            end = perf_counter()
            for listener in tuple(listeners):
                listener.executed(self._key, start, end)
        self._calls += 1
        if self._calls >= self._earning and self._calls >= _FEWEST_CALLS:
            self._earning = float("inf")
            promote(self._key, Entry)


def rebuilt(key: Key, supply: Supply) -> Entry:
    """Return the entry for a key from a file, whose rows may hold anything."""
    try:
        return Entry(key, supply)
    except (AttributeError, StopIteration, AssertionError):
        raise InputError("a graph's rows do not fit together") from None


@functools.lru_cache(256)
def _has_many_tiles(text: str) -> bool:
    """Whether a graph should use tiles from its first call, lest a later call create them all."""
    rows = rows_of(text)
    return sum(row.op == "convolution" and row.options[0][0] == 1 for row in rows) >= _MANY_FILTERS


def _rounded(form: Tensor, bits: int) -> Tensor:
    # Small maps of a light model lose less to a coarse bucket than to the creation of a fine one.
    area = (round_up(n, bits - (bits == _FEWEST_BITS and n < _SMALL_SIDE)) for n in form.shape[2:])
    shape = *form.shape[:2], *area
    order = (0, 2, 3, 1) if form.strides[1] == 1 < form.shape[1] else None
    return Tensor(shape, dense_strides(shape, order), form.dtype)


def find(options: tuple[Any, ...]) -> Entry:
    """Return the entry for a graph's text, the sizes that it names, and each input's form.

    A form is a shape, its strides in elements and a dtype, or None for a mask that is left out.
    """
    store, key = current(), (OPERATOR, options, library.load().team_size(), (), None)
    entry: Entry = store.find(key) or _create(store, Key(*key))
    return entry


def _create(store: Store, key: Key) -> Entry:
    supply = CacheSupply(store, key)
    try:
        return store.create(key, lambda: Entry(key, supply), _nbytes, parts=supply.parts)
    except (InputError, UnsupportedError) as error:  # The rules and oneDNN refuse with these.
        raise RefusalError(f"no plan takes these shapes ({error})") from None


def _nbytes(entry: Entry) -> int:
    return entry.nbytes
