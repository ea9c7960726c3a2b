from __future__ import annotations

from collections.abc import Sequence

from primitive_cache.policies.base import Entry, Policy


class ClearAll(Policy):
    """Evict everything when the cache is full."""

    def __init__(self) -> None:
        self._entries: dict[Entry, None] = {}

    def on_insert(self, entry: Entry) -> None:
        self._entries[entry] = None

    def _on_hits(self, entries: list[Entry]) -> None:
        """Hits change nothing."""

    def on_remove(self, entry: Entry) -> None:
        del self._entries[entry]

    def evict(self) -> Sequence[Entry]:
        victims, self._entries = list(self._entries), {}
        return victims
