"""The cache: lookup, single-flight creation and locking."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from time import perf_counter
from typing import Any, NoReturn, TypeVar

from primitive_cache.events import listeners
from primitive_cache.flights import Flight
from primitive_cache.ledger import BATCH, Ledger, Size, Stats, whole_number
from primitive_cache.policies import Entry, Policy, registry

T = TypeVar("T")


class PrimitiveCache:
    """A bounded, thread-safe cache for objects that are costly to create.

    `size` is a number of entries, "auto", -1 (unbounded) or 0 (off). `max_bytes` bounds the sum
    of the entries' sizes. `policy` is a name or an instance of `policies.Policy`.
    """

    def __init__(
        self,
        *,
        size: Size = "auto",
        max_bytes: int | None = None,
        policy: str | Policy = registry.DEFAULT,
    ) -> None:
        self._ledger = Ledger(size, max_bytes, policy)
        self._pending = self._ledger.pending
        self._slots: dict[Hashable, tuple[Any, Entry]] = {}
        self._flights: dict[Hashable, Flight] = {}
        # A finalizer or signal handler may use the cache on a thread that holds the lock. It gets
        # through the lock, finds `_busy` set, and leaves the half-updated ledger alone.
        self._lock = threading.RLock()
        self._busy = False
        with _registry_lock:
            _caches.add(self)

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
        slot = self._slots.get(key)
        if slot is None:
            return self._create(key, factory, cost_seconds, nbytes)
        pending = self._pending
        pending.append(slot[1])
        if len(pending) >= BATCH or listeners:
            self._after_hit(key)
        return slot[0]  # type: ignore[no-any-return]

    def stats(self) -> Stats:
        """Return the counters and the present state."""
        with self._lock:
            return self._ledger.stats()

    def clear(self) -> None:
        """Drop every entry, and store none whose creation has begun. The counters stay."""

        def drop_all() -> None:
            self._flights.clear()
            self._ledger.clear()

        self._change(drop_all, evicting=False)

    def resize(self, size: Size) -> None:
        """Change the bound on entries, evicting at once if need be."""
        self._change(lambda: self._ledger.resize(size))

    def __len__(self) -> int:
        return len(self._ledger.entries)  # `_slots` lets victims go only after an insertion.

    def __bool__(self) -> bool:
        """Always true, so that `cache or other` does not pass over an empty cache."""
        return True

    def __contains__(self, key: Hashable) -> bool:
        return key in self._slots

    def __repr__(self) -> str:
        return f"<PrimitiveCache {type(self._ledger.policy).__name__} {self.stats()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PrimitiveCache cannot be copied or pickled: make one in each process")

    def _find(self, key: Hashable) -> Any:
        """Do the hit half of `get_or_create`, for callers whose values are never None."""
        slot = self._slots.get(key)
        if slot is None:
            return None
        pending = self._pending
        pending.append(slot[1])
        if len(pending) >= BATCH or listeners:
            self._after_hit(key)
        return slot[0]

    def _reserve(self, count: int) -> None:
        self._change(lambda: self._ledger.reserve(count))

    def _touch(self, keys: Iterable[Hashable]) -> None:
        """Tell the policy that these keys were used, without counting hits."""

        def touch() -> None:
            self._ledger.policy._on_hits([self._slots[k][1] for k in keys if k in self._slots])

        self._change(touch)

    def _after_hit(self, key: Hashable) -> None:
        for listener in tuple(listeners):
            listener.hit(key)
        if len(self._pending) >= BATCH and not self._is_reentered():
            self._change(self._ledger.flush)

    def _is_reentered(self) -> bool:
        with self._lock:
            return self._busy

    def _change(self, action: Callable[[], object], evicting: bool = True) -> None:
        """Run `action` on the ledger, and drop the values of the entries that it lets go."""
        with self._lock:
            if self._busy:
                raise RuntimeError("a cache cannot be changed from inside its own bookkeeping")
            dropped = self._ledger.dropped
            try:
                self._busy = True
                action()
            finally:
                # This list outlives the lock, so that no value's finalizer runs under it.
                gone = [self._slots.pop(entry.key, (None, entry)) for entry in dropped]
                dropped.clear()
                self._busy = False
        if listeners and evicting:
            for listener in tuple(listeners):
                for _, entry in gone:
                    listener.evicted(entry.key)

    def _create(
        self,
        key: Hashable,
        factory: Callable[[], T],
        cost_seconds: float | None,
        nbytes: int | Callable[[T], int],
    ) -> T:
        if cost_seconds is not None:
            cost_seconds = _seconds(cost_seconds)
        if not callable(nbytes):
            nbytes = _byte_count(nbytes)
        mine = Flight()
        try:
            while True:
                with self._lock:
                    slot = self._slots.get(key)
                    alone = self._busy or not self._ledger.size
                    flight = mine if slot or alone else self._flights.setdefault(key, mine)
                if slot is None and flight is mine:
                    return self._fly(mine, key, factory, cost_seconds, nbytes)
                if slot := slot or self._await(flight, key):
                    self._pending.append(slot[1])
                    self._after_hit(key)
                    return slot[0]  # type: ignore[no-any-return]
        finally:
            with self._lock:
                if self._flights.get(key) is mine:
                    del self._flights[key]
            mine.finish()

    def _await(self, flight: Flight, key: Hashable) -> tuple[Any, ...] | None:
        flight.wait(key)
        if flight.error is not None:
            with self._lock:
                self._ledger.miss()
            raise flight.error
        return flight.result

    def _fly(
        self,
        flight: Flight,
        key: Hashable,
        factory: Callable[[], T],
        cost_seconds: float | None,
        nbytes: int | Callable[[T], int],
    ) -> T:
        start = perf_counter()
        try:
            value = factory()
            end = perf_counter()
            size = _byte_count(nbytes(value)) if callable(nbytes) else nbytes
        except Exception as error:
            flight.error = error
            with self._lock:
                self._ledger.miss()
            raise
        entry = Entry(key, end - start if cost_seconds is None else cost_seconds, size)
        flight.result = slot = value, entry

        def store() -> None:
            self._ledger.miss(entry.cost_seconds)
            if self._flights.get(key) is flight:  # `clear()` disowns the flights that it finds.
                del self._flights[key]
                if self._ledger.admit(entry):
                    self._slots[key] = slot

        if self._is_reentered():
            self._ledger.miss(entry.cost_seconds)
        else:
            self._change(store)
        for listener in tuple(listeners):
            listener.created(key, start, end, entry.cost_seconds, size)
        return value


def _seconds(value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"cost_seconds must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"cost_seconds must be finite and not negative, not {value!r}")
    return float(value)


def _byte_count(value: Any) -> int:
    return whole_number("nbytes", value, 0, "a count of bytes, or a function that gives one")


_caches: weakref.WeakSet[PrimitiveCache] = weakref.WeakSet()
_registry_lock = threading.RLock()
_held: list[PrimitiveCache] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for cache in list(_caches):
        cache._lock.acquire()
        _held.append(cache)


def _after_fork(in_child: bool) -> None:
    while _held:
        cache = _held.pop()
        if in_child:
            cache._flights.clear()  # Their owners do not exist here.
        cache._lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
