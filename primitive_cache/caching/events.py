"""Who is watching the caches. While nobody is, a lookup pays one test of an empty list."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple


class Bounds(NamedTuple):
    """How a cache is set."""

    policy: str
    is_auto: bool
    max_bytes: int | None
    #: Under `auto`, this is what it has come to.
    size: int

    @property
    def setting(self) -> Hashable:
        """What only its user changes."""
        return self._replace(size=0) if self.is_auto else self


class Listener:
    """Called on the thread that did the work, outside every lock. Times are `perf_counter`'s."""

    def hit(self, key: Hashable) -> None: ...

    def created(
        self, key: Hashable, start: float, end: float, cost: float, nbytes: int, bounds: Bounds
    ) -> None: ...

    def executed(self, key: Hashable, start: float, end: float) -> None: ...

    def evicted(self, key: Hashable) -> None: ...


listeners: list[Listener] = []
