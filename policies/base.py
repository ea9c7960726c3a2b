"""What a policy sees, and what it must do."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self


class Entry:
    """A cached key, its creation time and its size. Entries compare by identity."""

    __slots__ = (
        "_cached",
        "_fingerprint",
        "_parts",
        "_trace",
        "_used",
        "cost_seconds",
        "key",
        "nbytes",
    )

    def __init__(self, key: Hashable, cost_seconds: float, nbytes: int) -> None:
        self.key = key
        self.cost_seconds = cost_seconds
        self.nbytes = nbytes
        self._cached = False
        self._fingerprint: int | None = None
        self._parts: tuple[Any, ...] = ()
        self._trace: Any = None
        self._used = 0

    def __repr__(self) -> str:
        return f"Entry({self.key!r}, cost_seconds={self.cost_seconds}, nbytes={self.nbytes})"


class Policy(ABC):
    """Chooses victims. The cache owns values, bounds, counters and locking.

    The cache makes room before it inserts, and calls one method at a time. Hits arrive in order
    but late: always before the next insertion or eviction. An instance serves one cache.
    If an exception stops a call half-way, the cache drops its entries and runs `__init__` again.
    """

    #: The cache's byte limit, set before the first call.
    max_bytes: int | None = None
    _in_use = False
    _made_with: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        policy = super().__new__(cls)
        policy._made_with = args, kwargs
        return policy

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
        """Our policies override this with something faster that does the same."""
        for entry in entries:
            self.on_hit(entry)


def hit_receiver(policy: Policy) -> Callable[[list[Entry]], None]:
    """Return what takes a batch of hits. A subclass's `on_hit` outranks its parent's shortcut."""
    if "_on_hits" in vars(type(policy)) and "on_hit" not in vars(policy):
        return policy._on_hits
    return functools.partial(Policy._on_hits, policy)


def restart(policy: Policy) -> None:
    """Bring a policy back to how it was made."""
    args, kwargs = policy._made_with
    type(policy).__init__(policy, *args, **kwargs)
