"""A cache's values, its lock, and single-flight creation. This is the internal interface."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from time import perf_counter
from typing import Any, TypeVar

from primitive_cache import forking
from primitive_cache.caching.events import listeners
from primitive_cache.caching.flights import Flight
from primitive_cache.caching.ledger import (
    BATCH,
    EntryInfo,
    Ledger,
    Size,
    Stats,
    checked_size,
    whole_number,
)
from primitive_cache.caching.parts import Part
from primitive_cache.errors import PolicyError
from primitive_cache.policies import Entry, Policy

T = TypeVar("T")
Slot = tuple[Any, Entry]


def byte_count(value: Any) -> int:
    return whole_number("nbytes", value, 0, "a count of bytes, or a function that gives one")


class Store:
    """Works on after an exception at any point, Ctrl-C included, if need be without its entries."""

    def __init__(self, size: Size, max_bytes: int | str | None, policy: str | Policy) -> None:
        self._ledger = Ledger(size, max_bytes, policy)
        #: For reading without the lock. Whoever uses a value appends its entry to `pending`.
        self.slots: dict[Hashable, Slot] = {}
        self.pending = self._ledger.pending
        self.parts = self._ledger.parts
        self._flights: dict[Hashable, Flight] = {}
        # A finalizer or signal handler may use the cache on a thread that holds the lock. It gets
        # through the lock, finds `_busy` set, and leaves the half-updated ledger alone.
        self._lock = forking.new_lock(forking.Rank.CACHE)
        self._busy = False
        self._torn = False  # Whether a change began and did not finish.

    @property
    def count(self) -> int:
        return len(self._ledger.entries)  # `slots` lets victims go only after an insertion.

    @property
    def is_off(self) -> bool:
        return not self._ledger.size

    @property
    def policy_name(self) -> str:
        return type(self._ledger.policy).__name__

    def stats(self) -> Stats:
        with self._lock:
            return self._ledger.stats()

    def entries(self) -> list[EntryInfo]:
        with self._lock:
            held = list(self._ledger.entries)
        return [
            EntryInfo(
                e.key, e.cost_seconds, e.nbytes + sum(p.nbytes for p in e._parts if p.key is None)
            )
            for e in held
        ]

    def find(self, key: Hashable, missing: Any = None) -> Any:
        """Return the value and count a hit, or return `missing` and count nothing."""
        slot = self.slots.get(key)
        if slot is None:
            return missing
        pending = self.pending
        pending.append(slot[1])
        if len(pending) >= BATCH or listeners:
            self.after_hit(slot[1])
        return slot[0]

    def after_hit(self, entry: Entry) -> None:
        for listener in tuple(listeners):
            listener.hit(entry.key)
        if len(self.pending) >= BATCH and not self._is_reentered():
            self._change(self._ledger.flush)

    def create(
        self,
        key: Hashable,
        factory: Callable[[], T],
        nbytes: int | Callable[[T], int],
        cost_seconds: float | None = None,
        spent_seconds: float = 0.0,
        parts: Collection[Part] = (),
    ) -> T:
        """Return the value of a key that was not found: a new one, or another thread's.

        `spent_seconds` is what the caller has already spent on this creation. By the end of
        `factory`, `parts` are those that the value uses.
        """
        mine = Flight()
        try:
            while True:
                with self._lock:
                    slot = self.slots.get(key)
                    flight = mine if slot or self._busy else self._join(key, mine)
                if slot is None and flight is mine:
                    return self._fly(mine, key, factory, nbytes, cost_seconds, spent_seconds, parts)
                if slot := slot or self._await(flight, key):
                    self.pending.append(slot[1])
                    self.after_hit(slot[1])
                    return slot[0]  # type: ignore[no-any-return]
        finally:
            mine.owner = None  # This ends the flight. It comes before any call, and so any Ctrl-C.
            mine.running.release()
            with self._lock:
                if self._flights.get(key) is mine:
                    del self._flights[key]

    def promote(
        self, key: Hashable, value: Any, nbytes: int, seconds: float, parts: Collection[Part]
    ) -> None:
        """Give an entry a better value, of `nbytes`. Its policy sees no change."""

        def swap() -> None:
            self.parts.tally(parts)
            if slot := self.slots.get(key):
                own = Part(None, value, max(nbytes - slot[1].nbytes, 0))
                if self._ledger.promote(slot[1], (own, *parts), seconds):
                    gone.append(slot)
                    self.slots[key] = value, slot[1]

        gone: list[Slot] = []
        if not self._is_reentered():
            self._change(swap)

    def discard(self, key: Hashable) -> bool:
        hash(key)  # An error during the change would cost all entries.
        found = False

        def drop() -> None:
            nonlocal found
            self._flights.pop(key, None)
            if slot := self.slots.get(key):
                found = True
                self._ledger.discard(slot[1])

        self._change(drop, evicting=False)
        return found

    def clear(self) -> None:
        def drop_all() -> None:
            self._flights.clear()
            self._ledger.clear()

        self._change(drop_all, evicting=False)

    def resize(self, size: Size) -> None:
        checked = checked_size(size)
        self._change(lambda: self._ledger.resize(checked))

    def reserve(self, count: int) -> None:
        """Under `auto`, grow at once to hold `count` entries."""
        self._change(lambda: self._ledger.reserve(count))

    def set_par_size(self, size: int) -> None:
        """Say how readily `auto` grows: see `auto_size.PAR_SIZE`."""
        self._change(lambda: self._ledger.set_par_size(size))

    def touch(self, keys: Iterable[Hashable]) -> None:
        """Tell the policy that these keys were used, without counting hits."""
        slots = self.slots
        self._change(lambda: self._ledger.tell_hits([slots[k][1] for k in keys if k in slots]))

    def _join(self, key: Hashable, mine: Flight) -> Flight:
        """Return the flight for `key`, which is `mine` unless another is under way."""
        if not self._ledger.size:
            return mine
        flight = self._flights.get(key)
        if flight is None or not flight.is_under_way:
            flight = self._flights[key] = mine
        return flight

    def _await(self, flight: Flight, key: Hashable) -> Slot | None:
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
        nbytes: int | Callable[[T], int],
        cost_seconds: float | None,
        spent_seconds: float,
        parts: Collection[Part],
    ) -> T:
        start = perf_counter() - spent_seconds
        try:
            value = factory()
            end = perf_counter()
            size = byte_count(nbytes(value)) if callable(nbytes) else nbytes
        except Exception as error:
            flight.error = error
            with self._lock:
                self._ledger.miss()
            raise
        entry = Entry(key, end - start if cost_seconds is None else cost_seconds, size)
        flight.result = slot = value, entry

        def keep() -> None:
            self._ledger.miss(entry.cost_seconds)
            if parts:
                entry._parts = tuple(parts)
                self.parts.tally(parts)
            if self._flights.get(key) is flight:  # `clear` and `discard` disown flights.
                del self._flights[key]
                if self._ledger.admit(entry):
                    self.slots[key] = slot

        if self._is_reentered():
            self._ledger.miss(entry.cost_seconds)
        else:
            self._change(keep)
        for listener in tuple(listeners):
            listener.created(key, start, end, entry.cost_seconds, size, self._ledger.bounds)
        return value

    def _is_reentered(self) -> bool:
        with self._lock:
            return self._busy

    def _change(self, action: Callable[[], object], evicting: bool = True) -> None:
        """Run `action` on the ledger, and drop the values of the entries that it lets go."""
        gone: list[Slot] = []  # This outlives the lock, so that no value's finalizer runs under it.
        loose: list[Part] = []
        with self._lock:
            if self._busy:
                raise RuntimeError("a cache cannot be changed from inside its own bookkeeping")
            try:
                self._busy = True
                self._apply(action, gone)
            finally:
                self._busy = False
                if self.parts.dropped:
                    loose, self.parts.dropped = self.parts.dropped, loose
        if listeners and evicting:
            for listener in tuple(listeners):
                for _, entry in gone:
                    listener.evicted(entry.key)

    def _apply(self, action: Callable[[], object], gone: list[Slot]) -> None:
        if self._torn:  # The last repair was interrupted in its turn.
            self._start_over(gone)
        try:
            self._torn = True
            action()
            self._finish(gone)
        except PolicyError:  # The ledger raises this one only between whole steps.
            if self._ledger.has_room(0, 0):
                self._finish(gone)
            raise
        finally:
            if self._torn:
                self._start_over(gone)

    def _finish(self, gone: list[Slot]) -> None:
        dropped = self._ledger.dropped
        if dropped:
            gone += [self.slots.pop(entry.key, (None, entry)) for entry in dropped]
            dropped.clear()
        self._torn = False

    def _start_over(self, gone: list[Slot]) -> None:
        gone += self.slots.values()
        self.slots.clear()
        self._ledger.start_over()
        self._torn = False
