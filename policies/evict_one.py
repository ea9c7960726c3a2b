from __future__ import annotations

import random
from collections.abc import Sequence

from primitive_cache.policies.base import Entry, Policy


class EvictOne(Policy):
    """Evict one entry at random, as MXNet does. The generator is seeded, so runs repeat."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._places: dict[Entry, int] = {}
        self._random = random.Random(0)

    def on_insert(self, entry: Entry) -> None:
        self._places[entry] = len(self._entries)
        self._entries.append(entry)

    def _on_hits(self, entries: list[Entry]) -> None:
        """Hits change nothing."""

    def on_remove(self, entry: Entry) -> None:
        place, last = self._places.pop(entry), self._entries.pop()
        if last is not entry:
            self._entries[place] = last
            self._places[last] = place

    def evict(self) -> Sequence[Entry]:
        victim = self._random.choice(self._entries)
        self.on_remove(victim)
        return (victim,)
