"""Which cache the operators use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from primitive_cache import forking
from primitive_cache.caching.cache import PrimitiveCache, store_of
from primitive_cache.caching.ledger import EntryInfo, Stats
from primitive_cache.caching.store import Store

_chosen: ContextVar[Store] = ContextVar("primitive_cache")

#: The package's root sets this to `startup.start`, which needs the operators, which need this file.
start: Callable[[bool], object] = bool
#: That function sets these two.
default: Store | None = None
is_started = False
# Other threads wait here, so that they find the cache warm and their lookups are recorded. So does
# a fork, whose child would wait forever for an import that was under way.
_starting = forking.new_lock(forking.Rank.STARTUP)


def current() -> Store:
    store = _chosen.get(default)
    if store is None or not is_started:
        with _starting:
            start(store is None)
        store = _chosen.get(default)
        assert store is not None
    return store


@contextmanager
def use(cache: PrimitiveCache) -> Iterator[PrimitiveCache]:
    """Send the operators of this thread or asyncio task to `cache`, inside the `with` block."""
    token = _chosen.set(store_of(cache))
    try:
        yield cache
    finally:
        _chosen.reset(token)


def set_default(cache: PrimitiveCache) -> None:
    """Make `cache` the one that every thread uses outside a `use` block."""
    global default
    default = store_of(cache)


def stats() -> Stats:
    """Return the statistics of the cache in use."""
    return current().stats()


def entries() -> list[EntryInfo]:
    """Return the entries of the cache in use, as `PrimitiveCache.entries` does."""
    return current().entries()
