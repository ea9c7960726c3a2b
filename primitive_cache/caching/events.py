"""Who is watching the caches. While nobody is, a lookup pays one test of an empty list."""

from __future__ import annotations

from collections.abc import Hashable


class Listener:
    """Called on the thread that did the work, outside every lock. Times are `perf_counter`'s."""

    def hit(self, key: Hashable) -> None: ...

    def created(
        self, key: Hashable, start: float, end: float, cost: float, nbytes: int
    ) -> None: ...

    def executed(self, key: Hashable, start: float, end: float) -> None: ...

    def evicted(self, key: Hashable) -> None: ...


listeners: list[Listener] = []
