"""Values that entries share, and that outlive them. The policy never sees these."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

_EXACT_SIZES = 2  # A family shares nothing until it has had more sizes than this.
_MOST_FAMILIES = 4096
# Each idle part that must go adds 1 to a debt, and each miss that could share pays some of it. With
# this much, the cache has no room for the parts, and sharing would create more than it saves.
_MOST_DEBT, _PAID_SHARING, _PAID_WAITING = 16, 1, 1 / 16


class Part:
    """A value that entries hold. One without a key is private, and goes with its entry."""

    __slots__ = ("is_new", "key", "nbytes", "needs", "users", "value")

    def __init__(self, key: Hashable, value: Any, nbytes: int) -> None:
        self.key = key
        self.value = value
        self.nbytes = nbytes
        self.is_new = True
        #: The parts that the value is made of, by key. Whoever holds this one holds them too.
        self.needs: dict[Hashable, Part] | None = None
        #: The entries that hold it, or None while it is not in the cache.
        self.users: int | None = None


class Parts:
    """A ledger's parts. `by_key` and `varies` need no lock."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Part] = {}
        self.idle: OrderedDict[Part, None] = OrderedDict()
        #: What the owner must let go of, outside its lock.
        self.dropped: list[Part] = []
        #: These leave out the private ones.
        self.count = self.nbytes = self.hits = self.misses = 0
        #: What the operators have learned about families. It is dropped with the parts.
        self.notes: dict[Hashable, Any] = {}
        self._sizes: dict[Hashable, set[int]] = {}
        self._debt = 0.0

    @property
    def has_room(self) -> bool:
        return self._debt < _MOST_DEBT

    def varies(self, family: Hashable, size: int) -> bool:
        """Note a miss, and say whether it should be served by parts."""
        if (first := self._sizes.get(family)) is None:
            if len(self._sizes) >= _MOST_FAMILIES:
                self._sizes = {}
            first = self._sizes[family] = set()
        if len(first) < _EXACT_SIZES:
            first.add(size)
        if size in first:
            return False
        has_room = self.has_room
        self._debt = max(self._debt - (_PAID_SHARING if has_room else _PAID_WAITING), 0)
        return has_room

    def overflowed(self) -> None:
        """Note that one entry's parts alone exceed the byte limit."""
        self._debt = 2 * _MOST_DEBT

    def tally(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self.misses += part.is_new
            self.hits += not part.is_new
            part.is_new = False

    def hold(self, parts: Iterable[Part]) -> int:
        """Return the bytes that this adds to the cache."""
        added = 0
        for part in parts:
            if part.users is None:
                added += part.nbytes
                if part.key is not None:
                    self.by_key[part.key] = part
                    self.count += 1
                    self.nbytes += part.nbytes
            elif not part.users:
                del self.idle[part]
            part.users = (part.users or 0) + 1
        return added

    def release(self, parts: Iterable[Part]) -> int:
        """Return the bytes that this frees."""
        freed = 0
        for part in parts:
            part.users = (part.users or 0) - 1
            if part.key is None:
                freed += part.nbytes
                self.dropped.append(part)
            elif not part.users:
                self.idle[part] = None
        return freed

    def drop_idle(self) -> int:
        """Drop the part that has idled the longest, and return its bytes."""
        part = self.idle.popitem(False)[0]
        if self.by_key.get(part.key) is part:  # Two threads may each have made one.
            del self.by_key[part.key]
        part.users = None
        self.count -= 1
        self.nbytes -= part.nbytes
        self.dropped.append(part)
        self._debt = min(self._debt + 1, 2 * _MOST_DEBT)
        return part.nbytes

    def start_over(self, held: Iterable[Part]) -> None:
        """Drop every part, from any state. The counts of hits and misses stay."""
        self.dropped += (*held, *self.by_key.values(), *self.idle)
        for part in self.dropped:
            part.users = None
        self.by_key.clear()
        self.idle.clear()
        self.count = self.nbytes = 0
        self.notes, self._sizes, self._debt = {}, {}, 0.0
