"""Let a backend's plans share parts through the cache in use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from contextlib import suppress
from time import perf_counter

from primitive_cache.backends.protocol import Plan, Shared, Supply, Tiling
from primitive_cache.caching.context import current
from primitive_cache.caching.parts import Part
from primitive_cache.caching.store import Store
from primitive_cache.dispatch import plans
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.key import Key


class CacheSupply(Supply):
    """Serves the creation of one entry. With `is_exact`, its plan is made for its shape alone."""

    def __init__(self, store: Store, key: Key, is_exact: bool = False) -> None:
        self._kept = store.parts
        self._key = key
        self._is_exact = is_exact or store.is_off
        self._used: dict[Hashable, Part] = {}
        #: Those of the part that is being created.
        self._needs: dict[Hashable, Part] | None = None
        #: What made the plan, if it runs on tiles.
        self.tiling: Tiling | None = None
        #: Those handed out so far.
        self.parts = self._used.values()

    def part(self, key: Hashable, create: Callable[[], Shared]) -> Shared:
        key = self._key.place, key
        part = self._kept.by_key.get(key) or self._used.get(key)
        if part is None:
            part = self._created(key, create)
            self.created += 1
        part = self._used.setdefault(key, part)
        if part.needs:
            self._used.update(part.needs)
        if self._needs is not None:
            self._needs |= {key: part, **(part.needs or {})}
        shared: Shared = part.value
        return shared

    def _created(self, key: Hashable, create: Callable[[], Shared]) -> Part:
        outer, self._needs = self._needs, {}
        try:
            part = Part(key, value := create(), value.nbytes)
            part.needs = self._needs or None
        finally:
            self._needs = outer
        return part

    def varies(self, family: Hashable, size: int) -> bool:
        return not self._is_exact and self._kept.varies(family, size)

    def may_share(self) -> bool:
        return not self._is_exact and self._kept.has_room

    def remember(self, tiling: Tiling) -> None:
        self.tiling = tiling

    def promoter(self) -> Callable[[], object]:
        return functools.partial(promote, self._key, _exact_plan)


def _exact_plan(key: Key, supply: Supply) -> Plan:
    return plans.build(key, plans.describe(key), supply)


def promote(key: Key, build: Callable[[Key, Supply], Shared]) -> None:
    """Give an entry that is still cached a value for its shape alone."""
    store, start = current(), perf_counter()
    if key in store.slots:
        supply = CacheSupply(store, key, is_exact=True)
        with suppress(MemoryError, UnsupportedError):  # The parts go on serving it.
            value = build(key, supply)
            store.promote(key, value, value.nbytes, perf_counter() - start, supply.parts)
