from __future__ import annotations

from collections.abc import Sequence

from primitive_cache.policies.base import Entry, Policy
from primitive_cache.policies.helpers.heap import Heap


class GreedyDual(Policy):
    """LRU in which costly entries age more slowly (Young; per byte, Cao and Irani)."""

    def __init__(self) -> None:
        self._heap: Heap[Entry] = Heap()
        self._floor = 0.0

    def on_insert(self, entry: Entry) -> None:
        size = 1 if self.max_bytes is None else max(entry.nbytes, 1)
        self._heap.put(entry, self._floor + entry.cost_seconds / size)

    on_hit = on_insert

    def on_remove(self, entry: Entry) -> None:
        self._heap.discard(entry)

    def evict(self) -> Sequence[Entry]:
        victim, self._floor = self._heap.pop()
        return (victim,)
