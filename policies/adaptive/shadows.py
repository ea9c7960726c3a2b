"""Caches of keys alone, which the adaptive policy runs side by side."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterable

from primitive_cache.policies.base import Entry
from primitive_cache.policies.helpers.heap import Heap

_LONGEST_RUN = 0.04  # In half-lives. After that, the keys of a run are no longer new.


class Trace:
    """What is known of a key. It holds the key only through `entry`, while that is cached."""

    __slots__ = ("born", "cost", "creations", "entry", "nbytes", "popularity")

    def __init__(self) -> None:
        self.entry: Entry | None = None
        self.born = -1
        self.creations = 0
        self.cost = 0.0
        self.nbytes = 0
        #: The logarithm of its visits, each weighted by how late it came.
        self.popularity = -math.inf


class Shadow:
    """Plain LRU. It also keeps what its misses have cost lately."""

    def __init__(self) -> None:
        self.recent: OrderedDict[Trace, int] = OrderedDict()
        self.nbytes = 0
        self.loss = 0.0
        #: What this shadow has evicted and the real cache still holds, oldest first.
        self.dropped: OrderedDict[Trace, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self.recent)

    def use(self, traces: Iterable[Trace], size: float, max_bytes: float) -> None:
        recent = self.recent
        for trace in traces:
            if trace in recent:
                recent.move_to_end(trace)
            else:
                self._admit(trace, size, max_bytes)

    def _admit(self, trace: Trace, size: float, max_bytes: float) -> None:
        self.loss += trace.cost
        self.dropped.pop(trace, None)
        while len(self) > 0 and (len(self) >= size or self.nbytes + trace.nbytes > max_bytes):
            self.drop()
        self.recent[trace] = trace.nbytes
        self.nbytes += trace.nbytes

    def _victim(self) -> tuple[Trace, int]:
        return self.recent.popitem(last=False)

    def drop(self) -> None:
        trace, nbytes = self._victim()
        self.nbytes -= nbytes
        if trace.entry is not None:
            self.dropped[trace] = None


class ValueShadow(Shadow):
    """Keeps the last few keys, and of the others those with the most decayed visits times cost.

    A request uses a primitive once per layer, in a burst, which says nothing of whether another
    request will. So a key is visited only when it enters the window of recent keys.
    """

    def __init__(self) -> None:
        super().__init__()
        self.window = 1
        self.half_life = 1.0
        self._per_byte = False
        self._ranked: Heap[Trace] = Heap()
        self._sizes: dict[Trace, int] = {}
        # In half-lives. Old visits do not shrink: new ones grow, so ranks never need updating.
        self._now = 0.0
        # Keys are numbered as they first appear. A run of new ones began at this number and time.
        self._births, self._run_start, self._run_began = 0, 0, 0.0

    def __len__(self) -> int:
        return len(self.recent) + len(self._sizes)

    @property
    def is_lost(self) -> bool:
        """Whether a windowful of new keys has come, with no visit to an older one among them."""
        return self._births - self._run_start >= self.window

    def weigh_per_byte(self) -> None:
        if not self._per_byte:
            self._per_byte = True
            for trace in self._sizes:
                self._rank(trace)

    def use(self, traces: Iterable[Trace], size: float, max_bytes: float) -> None:
        recent, sizes = self.recent, self._sizes
        for trace in traces:
            if trace in recent:
                recent.move_to_end(trace)
                continue
            self._now = now = self._now + 1 / self.half_life
            trace.popularity = now + math.log2(1 + math.exp2(trace.popularity - now))
            if trace.born < 0:
                trace.born = self._births
                self._births += 1
            elif trace.born < self._run_start or now - self._run_began > _LONGEST_RUN:
                self._run_start, self._run_began = self._births, now
            if trace in sizes:
                recent[trace] = sizes.pop(trace)
                self._ranked.discard(trace)
            else:
                self._admit(trace, size, max_bytes)
            while len(recent) > self.window:
                older, sizes[older] = recent.popitem(last=False)
                self._rank(older)

    def _rank(self, trace: Trace) -> None:
        worth = trace.cost / (trace.nbytes + 1) if self._per_byte else trace.cost
        self._ranked.put(trace, trace.popularity + math.log2(worth))

    def _victim(self) -> tuple[Trace, int]:
        if not self._sizes:
            return super()._victim()
        trace = self._ranked.pop()[0]
        return trace, self._sizes.pop(trace)
