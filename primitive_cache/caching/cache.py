"""The public face of a cache. Its work is done by a `Store`."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from numbers import Real
from typing import Any, NoReturn, TypeVar

from primitive_cache.caching.events import listeners
from primitive_cache.caching.ledger import BATCH, EntryInfo, Size, Stats
from primitive_cache.caching.store import Store, byte_count
from primitive_cache.policies import Policy, registry

T = TypeVar("T")


class PrimitiveCache:
    """A bounded, thread-safe cache for objects that are costly to create.

    `size` is a number of entries, "auto", -1 (unbounded) or 0 (off). `max_bytes` bounds the sum
    of the entries' sizes, and may be a text such as "256MiB". `policy` is a name, "module:Class"
    or an instance of `policies.Policy`.
    """

    def __init__(
        self,
        *,
        size: Size = "auto",
        max_bytes: int | str | None = None,
        policy: str | Policy = registry.DEFAULT,
    ) -> None:
        self._store = Store(size, max_bytes, policy)
        self._slots, self._pending = self._store.slots, self._store.pending

    def get_or_create(
        self,
        key: Hashable,
        factory: Callable[[], T],
        *,
        cost_seconds: float | None = None,
        nbytes: int | Callable[[T], int] = 0,
    ) -> T:
        """Return the value for `key`, calling `factory()` if there is none.

        Threads that miss one key together share one call, and its exception if it fails.
        `cost_seconds` replaces the measured creation time. `nbytes` is the value's size, or a
        function of the value that gives it.
        """
        slot = self._slots.get(key)  # `Store.find`, written out: a call would add a third.
        if slot is None:
            cost = None if cost_seconds is None else _seconds(cost_seconds)
            size = nbytes if callable(nbytes) else byte_count(nbytes)
            return self._store.create(key, factory, size, cost)
        pending = self._pending
        pending.append(slot[1])
        if len(pending) >= BATCH or listeners:
            self._store.after_hit(slot[1])
        return slot[0]  # type: ignore[no-any-return]

    def stats(self) -> Stats:
        """Return the counters and the present state."""
        return self._store.stats()

    def entries(self) -> list[EntryInfo]:
        """Return each entry's `key`, `cost_seconds` and `nbytes`, oldest first. This is no use."""
        return self._store.entries()

    def discard(self, key: Hashable) -> bool:
        """Drop `key`, and say whether it was there. A creation that has begun is not stored."""
        return self._store.discard(key)

    def clear(self) -> None:
        """Drop every entry, and store none whose creation has begun. The counters stay."""
        self._store.clear()

    def resize(self, size: Size) -> None:
        """Change the bound on entries, evicting at once if need be."""
        self._store.resize(size)

    def __len__(self) -> int:
        return self._store.count

    def __bool__(self) -> bool:
        """Always true, so that `cache or other` does not pass over an empty cache."""
        return True

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slots

    def __repr__(self) -> str:
        return f"<PrimitiveCache {self._store.policy_name} {self.stats()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PrimitiveCache cannot be copied or pickled: make one in each process")


def store_of(cache: object) -> Store:
    """Return the side of a cache that the rest of this package uses."""
    if not isinstance(cache, PrimitiveCache):
        raise TypeError(f"cache must be a PrimitiveCache, not {cache!r}")
    return cache._store


def _seconds(value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"cost_seconds must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"cost_seconds must be finite and not negative, not {value!r}")
    return float(value)
