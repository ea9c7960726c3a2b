"""Bounds and counters over a policy. The live cache and the simulator both run on this."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from primitive_cache import limits
from primitive_cache.caching import auto_size
from primitive_cache.caching.events import Bounds
from primitive_cache.caching.parts import Part, Parts
from primitive_cache.errors import PolicyError
from primitive_cache.policies import Entry, Policy, registry
from primitive_cache.policies.base import hit_receiver, restart

Size = int | Literal["auto"]

#: Hits wait in a buffer until there are this many, or until the next miss.
BATCH = 256
# `auto` stays small while shapes never return, which is when parts matter the most.
_FEWEST_IDLE_UNDER_AUTO = 1024


@dataclass(frozen=True)
class Stats:
    """A cache's counters since it was made, and its state now."""

    hits: int
    misses: int
    evictions: int
    entries: int
    nbytes: int
    peak_nbytes: int
    creation_seconds: float
    #: The present bound on entries, also under `auto`. -1 is unbounded.
    size: int
    max_bytes: int | None
    #: Primitives that serve many shapes. Their bytes and time are part of the totals above.
    shared_entries: int = 0
    shared_nbytes: int = 0
    shared_hits: int = 0
    shared_misses: int = 0
    #: Entries that left those for a primitive of their own.
    promotions: int = 0


class EntryInfo(NamedTuple):
    """A cached key, with what it took to create and what it holds."""

    key: Hashable
    cost_seconds: float
    nbytes: int


def whole_number(name: str, value: Any, least: int, allowed: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{name} must be {allowed}, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {allowed}, not {value!r}")
    return operator.index(value)


def checked_size(size: Any) -> Size:
    if isinstance(size, str) and size == "auto":
        return "auto"
    return whole_number("size", size, -1, '"auto", a count, -1 (unbounded) or 0 (off)')


def checked_max_bytes(value: Any) -> int | None:
    if isinstance(value, str):
        from primitive_cache.envconfig import parse_bytes

        try:
            return parse_bytes(value)
        except ValueError as error:
            raise ValueError(f"max_bytes={value!r}: {error}") from None
    allowed = 'a positive integer, a text such as "256MiB", or None'
    return None if value is None else whole_number("max_bytes", value, 1, allowed)


class Ledger:
    """Decides what a cache holds. It has no values and no lock.

    The owner appends the entry of each hit to `pending`, and calls `flush` at `BATCH` of them.
    Then it drops whatever has gathered in `dropped` and in `parts.dropped`, which it must also do
    after every other call.
    """

    def __init__(self, size: Size, max_bytes: int | str | None, policy: str | Policy) -> None:
        given = policy
        if isinstance(policy, str):
            policy = registry.create(policy)
        elif not isinstance(policy, Policy):
            raise TypeError(f"policy must be a name or an instance of Policy, not {policy!r}")
        if policy._in_use:
            raise ValueError("this policy instance already serves a cache: make a new one")
        max_bytes = checked_max_bytes(max_bytes)
        size = checked_size(size)
        self.policy = policy
        self._policy_name = registry.name_of(given)
        self.tell_hits = hit_receiver(policy)
        self.pending: list[Entry] = []
        self.dropped: list[Entry] = []
        self.entries: dict[Entry, None] = {}
        self.parts = Parts()
        self.hits = self.misses = self.evictions = self.promotions = 0
        self.nbytes = self.peak_nbytes = 0
        self.creation_seconds = 0.0
        self.size = 0
        self.max_bytes = self._given_max_bytes = max_bytes
        self._par_size = auto_size.PAR_SIZE
        self.auto: auto_size.AutoSize | None = None
        self.resize(size)
        policy._in_use = True

    @property
    def bounds(self) -> Bounds:
        return Bounds(self._policy_name, self.auto is not None, self._given_max_bytes, self.size)

    def stats(self) -> Stats:
        return Stats(
            self.hits + len(self.pending),
            self.misses,
            self.evictions,
            len(self.entries),
            self.nbytes,
            self.peak_nbytes,
            self.creation_seconds,
            self.size,
            self.max_bytes,
            self.parts.count,
            self.parts.nbytes,
            self.parts.hits,
            self.parts.misses,
            self.promotions,
        )

    def flush(self) -> None:
        """Hand the buffered hits to the policy."""
        batch = self.pending[:]
        if batch:
            count = len(batch)
            del self.pending[:count]  # Other threads may have appended meanwhile.
            self.hits += count
            # An entry can be evicted between a thread's finding it and its appending it.
            batch = [entry for entry in batch if entry._cached]
            self.tell_hits(batch)
            if self.auto:
                self.auto.on_hits(batch)
        if self.auto:
            for entry in self.auto.review(self.entries):
                self.policy.on_remove(entry)
                self._evict((entry,))
            self._follow(self.auto)

    def miss(self, cost_seconds: float = 0.0) -> None:
        self.misses += 1
        self.creation_seconds += cost_seconds

    def has_room(self, count: int, nbytes: int) -> bool:
        return not 0 <= self.size < len(self.entries) + count and (
            self.max_bytes is None or self.nbytes + nbytes <= self.max_bytes
        )

    def admit(self, entry: Entry) -> bool:
        """Make room for a new entry and add it, unless it cannot fit."""
        if not self.size:
            return False
        if not self._could_hold(entry, entry._parts):
            if entry._parts:
                self.parts.overflowed()
            return False
        self.flush()
        if self.auto:
            fits = self.max_bytes is None or self.nbytes + entry.nbytes <= self.max_bytes
            self.auto.on_miss(entry, full=fits and len(self.entries) >= self.size)
            self._follow(self.auto)
        if entry._parts:
            self._make_room_with(entry._parts, 1, entry.nbytes)
        else:
            self._make_room(1, entry.nbytes)
        self.entries[entry] = None
        entry._cached = True
        self.nbytes += entry.nbytes
        self.peak_nbytes = max(self.peak_nbytes, self.nbytes)
        self.policy.on_insert(entry)
        return True

    def promote(self, entry: Entry, parts: tuple[Part, ...], cost_seconds: float) -> bool:
        """Let an entry hold `parts` in place of its own, unless they cannot fit."""
        self.creation_seconds += cost_seconds
        if not self._could_hold(entry, parts):
            return False
        self.flush()
        self._make_room_with(parts, 0, 0)
        self.peak_nbytes = max(self.peak_nbytes, self.nbytes)
        if entry._cached:  # It may have been the victim itself.
            parts, entry._parts = entry._parts, parts
            self.promotions += 1
        self._release(parts)
        return entry._cached

    def resize(self, size: Size) -> None:
        self.flush()
        if size == "auto":
            limit = self._given_max_bytes or int(limits.memory_limit() * auto_size.MEMORY_SHARE)
            auto = self.auto or auto_size.AutoSize(self._par_size)
            if self.auto is None:
                for entry in self.entries:
                    entry._used = 0
            self.auto, self.size, self.max_bytes = auto, auto.size, limit
        else:
            self.auto, self.size, self.max_bytes = None, size, self._given_max_bytes
        self.policy.max_bytes = self.max_bytes
        self.policy.on_resize(self.size)
        self._make_room(0, 0)
        self._release(())

    def reserve(self, count: int) -> None:
        """Under `auto`, grow at once to hold `count` entries."""
        if self.auto:
            self.auto.size = max(self.auto.size, min(count, auto_size.CEILING))
            self._follow(self.auto)

    def set_par_size(self, size: int) -> None:
        self._par_size = size
        if self.auto:
            self.auto.par_size = size

    def discard(self, entry: Entry) -> None:
        """Drop one entry. This is no eviction."""
        self.flush()
        if entry._cached:
            self.policy.on_remove(entry)
            self._drop(entry)
            if self.auto:
                self.auto.forget(entry)

    def clear(self) -> None:
        """Drop every entry. These are not evictions."""
        self.flush()
        if self.auto:
            self.auto = auto_size.AutoSize(self._par_size)
        for entry in list(self.entries):
            self.policy.on_remove(entry)
            self._drop(entry)
        self.parts.start_over(())
        self.nbytes = 0
        if self.auto:
            self._follow(self.auto)

    def start_over(self) -> None:
        """Drop every entry and all that the policy knows, from any state. The counts stay."""
        for entry in self.entries:
            entry._cached = False
        known = [*self.entries, *self.dropped]
        self.parts.start_over(part for entry in known for part in entry._parts)
        self.entries.clear()
        self.dropped.clear()
        self.nbytes = 0
        if self.auto:
            self.auto = auto_size.AutoSize(self._par_size)
            self.size = self.auto.size
        for entry in known:  # For what a policy keeps where its `__init__` does not reach.
            with suppress(Exception):
                self.policy.on_remove(entry)
        restart(self.policy)
        self.policy.max_bytes = self.max_bytes
        self.policy.on_resize(self.size)

    def _follow(self, auto: auto_size.AutoSize) -> None:
        if auto.size != self.size:
            self.size = auto.size
            self.policy.on_resize(self.size)

    def _could_hold(self, entry: Entry, parts: Sequence[Part]) -> bool:
        nbytes = entry.nbytes
        for part in parts:
            nbytes += part.nbytes
        return self.max_bytes is None or nbytes <= self.max_bytes

    def _make_room_with(self, parts: Sequence[Part], count: int, nbytes: int) -> None:
        self.nbytes += self.parts.hold(parts)
        try:
            self._make_room(count, nbytes)
        except PolicyError:
            self._release(parts)
            while self.parts.idle and not self.has_room(0, 0):
                self.nbytes -= self.parts.drop_idle()
            raise

    def _release(self, parts: Sequence[Part]) -> None:
        self.nbytes -= self.parts.release(parts)
        most = max(self.size, _FEWEST_IDLE_UNDER_AUTO) if self.auto else self.size
        while 0 <= most < len(self.parts.idle):
            self.nbytes -= self.parts.drop_idle()

    def _make_room(self, count: int, nbytes: int) -> None:
        while not self.has_room(count, nbytes):
            if self.parts.idle and not 0 <= self.size < len(self.entries) + count:
                self.nbytes -= self.parts.drop_idle()  # It is bytes that ran out.
                continue
            victims = self.policy.evict()
            if not victims or isinstance(victims, Entry):
                name = type(self.policy).__name__
                raise PolicyError(f"{name}.evict() must return a sequence of one or more entries")
            self._evict(tuple(victims))

    def _evict(self, victims: Sequence[Entry]) -> None:
        for victim in victims:
            if not isinstance(victim, Entry) or victim not in self.entries:
                name = type(self.policy).__name__
                raise PolicyError(f"{name}.evict() returned {victim!r}, which is not in the cache")
            self._drop(victim)
            self.evictions += 1
        if self.auto:
            self.auto.on_drop(victims)

    def _drop(self, entry: Entry) -> None:
        del self.entries[entry]
        entry._cached = False
        self.nbytes -= entry.nbytes
        self.dropped.append(entry)
        if entry._parts:
            parts, entry._parts = entry._parts, ()
            self._release(parts)
