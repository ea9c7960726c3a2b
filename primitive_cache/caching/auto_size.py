"""Size `auto`: grow while old keys come back, shrink when entries go unused."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from primitive_cache.policies import Entry
from primitive_cache.policies.helpers.fingerprints import fingerprint

#: Without `max_bytes`, the cache takes at most this share of the memory that the process may use.
MEMORY_SHARE = 1 / 32
START, FLOOR, CEILING = 256, 64, 65_536

# Entries must earn their place. At this size, growth takes one return per new key, and the price
# goes with the cube of the size: with ever new shapes, a large cache saves little and pins the
# heap.
PAR_SIZE = 1536
_LEAST_PRICE = 0.2
_REACH = 2  # A key that was away for more than this many times the size counts for less.
_GHOSTS_PER_ENTRY, _FEWEST_GHOSTS = 8, 8192
_EPOCH_PER_ENTRY, _SHORTEST_EPOCH = 6, 8192
_QUIET = 2048  # After this many hits in a row, no more keys are expected.
_BURST = 32  # Uses fewer than this many insertions apart belong to one request.


class AutoSize:
    """Watches insertions and hits, whatever the policy. Its clock counts insertions.

    A *return* is a miss on a key that was evicted, or a hit on an entry that had idled through a
    quarter of the cache's size in insertions. The latter lets the cache grow before it loses
    anything. Returns earn credit, new keys spend it, and a full cache grows while there is some.
    """

    def __init__(self, par_size: int) -> None:
        self.par_size = par_size
        self.size = START
        self._clock = 0
        self._quiet = 0  # Hits since the last miss.
        self._credit = 0.0
        # The fingerprints of evicted keys, with the clock at their eviction.
        self._ghosts: dict[int, int] = {}
        self._older_ghosts: dict[int, int] = {}
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._lookups = 0
        self._comebacks = 0.0
        self._epoch_began = self._clock
        self._reused: set[Entry] = set()
        self._stamped: set[Entry] = set()  # Those hit since the clock last moved.

    def on_hits(self, entries: list[Entry]) -> None:
        self._lookups += len(entries)
        self._quiet += len(entries)
        clock, reused = self._clock, self._reused
        deep, settled = clock - self.size // 4, max(clock - _BURST, self._epoch_began)
        if self._stamped.issuperset(entries):
            return
        fresh = set(entries) - self._stamped
        self._stamped |= fresh
        for entry in fresh:
            if entry._used <= settled:
                reused.add(entry)
                if entry._used <= deep:
                    self._credit += 1
            entry._used = clock

    def on_miss(self, entry: Entry, full: bool) -> None:
        """Note a key that is about to be inserted, and perhaps make room for it."""
        self._clock += 1
        self._stamped.clear()
        self._quiet = 0
        self._lookups += 1
        entry._used = self._clock
        price = max((self.size / self.par_size) ** 3, _LEAST_PRICE)
        mark = fingerprint(entry)
        if evicted := self._ghosts.get(mark) or self._older_ghosts.get(mark):
            worth = min(_REACH * self.size / (self._clock - evicted), 1)
            self._comebacks += worth
            self._credit += worth
        else:
            self._credit -= price
        # The debt outlasts a request's burst of returns and a run of luck, and no more.
        self._credit = min(max(self._credit, -(_BURST + self.size / 8) * price), self.size / 8)
        if full and self._credit > 0:
            self.size = min(self.size + 1, CEILING)

    def forget(self, entry: Entry) -> None:
        self._reused.discard(entry)
        self._stamped.discard(entry)

    def on_drop(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.forget(entry)
            self._ghosts[fingerprint(entry)] = self._clock
        if len(self._ghosts) >= max(_FEWEST_GHOSTS, _GHOSTS_PER_ENTRY * self.size):
            self._ghosts, self._older_ghosts = {}, self._ghosts

    def review(self, entries: Collection[Entry]) -> list[Entry]:
        """At the end of an epoch, shrink if little was reused. Return the entries to drop."""
        if self._lookups < max(_SHORTEST_EPOCH, _EPOCH_PER_ENTRY * len(entries)):
            return []
        if self._quiet < _QUIET and self._clock - self._epoch_began < _SHORTEST_EPOCH:
            return []  # Keys are still arriving, and have not had the time to come back.
        reused = self._reused
        needed = max(FLOOR, 4 * (len(reused) + int(self._comebacks)))
        self._begin_epoch()
        if needed > self.size // 2:
            return []
        self.size = needed
        self._credit = 0
        by_worth = sorted(entries, key=lambda entry: (entry in reused, entry._used))
        return by_worth[: max(len(entries) - needed, 0)]
