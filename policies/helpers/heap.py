"""A priority queue whose items can be re-ranked and removed."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Heap(Generic[T]):
    """Pops the lowest rank first, and among equals the one ranked earliest.

    Outdated records stay in the array, holding no item, until they outnumber the live ones.
    """

    def __init__(self) -> None:
        self._records: list[tuple[float, int]] = []
        self._items: dict[int, T] = {}
        self._tickets: dict[T, int] = {}
        self._counter = itertools.count()

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, item: T) -> bool:
        return item in self._tickets

    def put(self, item: T, rank: float) -> None:
        self.discard(item)
        ticket = self._tickets[item] = next(self._counter)
        self._items[ticket] = item
        heapq.heappush(self._records, (rank, ticket))
        if len(self._records) > 2 * len(self._items) + 64:
            self._records = [record for record in self._records if record[1] in self._items]
            heapq.heapify(self._records)

    def discard(self, item: T) -> None:
        ticket = self._tickets.pop(item, None)
        if ticket is not None:
            del self._items[ticket]

    def pop(self) -> tuple[T, float]:
        while True:
            rank, ticket = heapq.heappop(self._records)
            if ticket in self._items:
                item = self._items.pop(ticket)
                del self._tickets[item]
                return item, rank
