"""Which cache the operators use."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from primitive_cache.cache import PrimitiveCache
from primitive_cache.ledger import Stats

if TYPE_CHECKING:
    from primitive_cache.envconfig.settings import CacheSettings

_chosen: ContextVar[PrimitiveCache | None] = ContextVar("primitive_cache", default=None)
_default: PrimitiveCache | None = None
_lock = threading.RLock()

#: Called with the default cache and its settings, once the environment has configured it.
on_configured: list[Callable[[PrimitiveCache, CacheSettings], None]] = []


def current() -> PrimitiveCache:
    cache = _chosen.get()
    if cache is None:
        cache = _default
    return _configure() if cache is None else cache


def _configure() -> PrimitiveCache:
    global _default
    with _lock:
        if _default is not None:
            return _default
        from primitive_cache.envconfig import cache_settings

        settings = cache_settings()
        size = settings.size if settings.enabled else 0
        _default = cache = PrimitiveCache(
            size=size, max_bytes=settings.max_bytes, policy=settings.policy
        )
    for hook in on_configured:
        hook(cache, settings)
    return cache


def _checked(cache: object) -> PrimitiveCache:
    if not isinstance(cache, PrimitiveCache):
        raise TypeError(f"cache must be a PrimitiveCache, not {cache!r}")
    return cache


@contextmanager
def use(cache: PrimitiveCache) -> Iterator[PrimitiveCache]:
    """Send the operators of this thread or asyncio task to `cache`, inside the `with` block."""
    token = _chosen.set(_checked(cache))
    try:
        yield cache
    finally:
        _chosen.reset(token)


def set_default(cache: PrimitiveCache) -> None:
    """Make `cache` the one that every thread uses outside a `use` block."""
    global _default
    with _lock:
        _default = _checked(cache)


def stats() -> Stats:
    """Return the statistics of the cache in use."""
    return current().stats()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
