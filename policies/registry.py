"""Policies by name: ours, and those of the entry-point group `primitive_cache.policies`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cachetools

from primitive_cache.policies.adaptive import Adaptive
from primitive_cache.policies.base import Policy
from primitive_cache.policies.clear_all import ClearAll
from primitive_cache.policies.evict_one import EvictOne
from primitive_cache.policies.from_cachetools import FromCachetools
from primitive_cache.policies.greedy_dual import GreedyDual
from primitive_cache.policies.lru import LeastRecentlyUsed
from primitive_cache.policies.s3_fifo import S3Fifo

DEFAULT = "adaptive"
BUILT_IN: dict[str, Callable[[], Policy]] = {
    "evict-one": EvictOne,
    "clear-all": ClearAll,
    "lru": LeastRecentlyUsed,
    "adaptive": Adaptive,
    "s3-fifo": S3Fifo,
    "greedy-dual": GreedyDual,
    "lfu": lambda: FromCachetools(cachetools.LFUCache),
    "fifo": lambda: FromCachetools(cachetools.FIFOCache),
}


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "-").replace(" ", "-")


def _plugins() -> dict[str, Any]:
    from importlib import metadata

    points = metadata.entry_points(group="primitive_cache.policies")
    return {_plain(point.name): point for point in points}


def names() -> list[str]:
    """Return every name that `create` takes."""
    return list(BUILT_IN | _plugins())


def canonical(name: str) -> str:
    """Return the registered spelling of a name."""
    if _plain(name) not in BUILT_IN and _plain(name) not in _plugins():
        raise ValueError(f"unknown policy {name!r}: choose from {', '.join(names())}")
    return _plain(name)


def create(name: str) -> Policy:
    name = canonical(name)
    if name in BUILT_IN:
        return BUILT_IN[name]()
    point = _plugins()[name]
    try:
        policy = point.load()()
    except Exception as error:
        raise ValueError(f"policy {name!r} ({point.value}) failed to load: {error!r}") from error
    if not isinstance(policy, Policy):
        raise ValueError(f"policy {name!r} ({point.value}) is not a subclass of Policy")
    return policy
