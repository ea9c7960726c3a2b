"""Policies by name: ours, entry points of `primitive_cache.policies`, and `module:Class`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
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
    if ":" in name:
        return name.strip()
    if _plain(name) not in BUILT_IN and _plain(name) not in _plugins():
        choices = ", ".join(names())
        raise ValueError(f"unknown policy {name!r}: choose from {choices}, or give module:Class")
    return _plain(name)


def name_of(policy: str | Policy) -> str:
    """Return a policy's registered name, or else that of its class."""
    if isinstance(policy, str):
        return policy if ":" in policy else _plain(policy)
    kind: object = type(policy)
    return next((name for name, own in BUILT_IN.items() if own is kind), type(policy).__name__)


def checked(name: str) -> str:
    """Return `canonical(name)`, once the policy has been seen to load."""
    create(name)
    return canonical(name)


def create(name: str) -> Policy:
    name = canonical(name)
    if name in BUILT_IN:
        return BUILT_IN[name]()
    point = None if ":" in name else _plugins()[name]
    label = f"policy {name!r}" + (f" ({point.value})" if point else "")
    try:
        policy = (point.load() if point else _imported(name))()
    except Exception as error:
        raise ValueError(f"{label} failed to load: {error!r}") from error
    if not isinstance(policy, Policy):
        raise ValueError(f"{label} is not a subclass of Policy")
    return policy


def _imported(name: str) -> Any:
    """Look in the working folder too, which an installed command does not have on its path."""
    import pkgutil

    module, _, inner = name.partition(":")
    sys.path.append(folder := str(Path.cwd()))
    try:
        return pkgutil.resolve_name(f"{module.removesuffix('.py')}:{inner}")
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
