"""cachetools' caches as policies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import cachetools

from primitive_cache.policies.base import Entry, Policy


class FromCachetools(Policy):
    """Ask an unbounded cachetools cache which item it would drop next.

    It holds insertion numbers, not entries: its LFU breaks ties by hash, and the hash of an entry
    is an address, which differs from run to run.
    """

    def __init__(self, kind: Callable[[float], cachetools.Cache[int, Entry]]) -> None:
        self._cache = kind(math.inf)
        self._numbers: dict[Entry, int] = {}
        self._inserted = 0

    def on_insert(self, entry: Entry) -> None:
        self._inserted += 1
        self._numbers[entry] = self._inserted
        self._cache[self._inserted] = entry

    def on_hit(self, entry: Entry) -> None:
        self._cache[self._numbers[entry]]

    def on_remove(self, entry: Entry) -> None:
        del self._cache[self._numbers.pop(entry)]

    def evict(self) -> Sequence[Entry]:
        victim = self._cache.popitem()[1]
        del self._numbers[victim]
        return (victim,)
