"""What a policy sees, and what it must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence


class Entry:
    """A cached key, its creation time and its size. Entries compare by identity."""

    __slots__ = ("_cached", "_mark", "_used", "cost_seconds", "key", "nbytes")

    def __init__(self, key: Hashable, cost_seconds: float, nbytes: int) -> None:
        self.key = key
        self.cost_seconds = cost_seconds
        self.nbytes = nbytes
        self._cached = False
        self._mark: int | None = None
        self._used = 0

    def __repr__(self) -> str:
        return f"Entry({self.key!r}, cost_seconds={self.cost_seconds}, nbytes={self.nbytes})"


class Policy(ABC):
    """Chooses victims. The cache owns values, bounds, counters and locking.

    The cache makes room before it inserts, and calls one method at a time. Hits arrive in order
    but late: always before the next insertion or eviction. An instance serves one cache.
    """

    #: The cache's byte limit, set before the first call.
    max_bytes: int | None = None
    _in_use = False

    @abstractmethod
    def on_insert(self, entry: Entry) -> None:
        """A new entry is in the cache."""

    def on_hit(self, entry: Entry) -> None:  # noqa: B027
        """An entry was used again."""

    @abstractmethod
    def on_remove(self, entry: Entry) -> None:
        """The cache dropped an entry that `evict` did not choose, as `clear()` does."""

    def on_resize(self, size: int) -> None:  # noqa: B027
        """The cache now holds at most `size` entries (-1: any number). Also the first call."""

    @abstractmethod
    def evict(self) -> Sequence[Entry]:
        """Forget one or more entries and return them. The cache is never empty here."""

    def _on_hits(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.on_hit(entry)
