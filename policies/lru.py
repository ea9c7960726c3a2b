from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Sequence

from primitive_cache.policies.base import Entry, Policy


class LeastRecentlyUsed(Policy):
    """Evict the entry that has gone unused the longest, as oneDNN does."""

    def __init__(self) -> None:
        self._order: OrderedDict[Entry, None] = OrderedDict()

    def on_insert(self, entry: Entry) -> None:
        self._order[entry] = None

    def on_hit(self, entry: Entry) -> None:
        self._order.move_to_end(entry)

    def _on_hits(self, entries: list[Entry]) -> None:
        deque(map(self._order.move_to_end, entries), 0)

    def on_remove(self, entry: Entry) -> None:
        del self._order[entry]

    def evict(self) -> Sequence[Entry]:
        return (self._order.popitem(last=False)[0],)
