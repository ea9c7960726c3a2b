from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Sequence

from primitive_cache.policies.adaptive.shadows import Shadow, Trace, ValueShadow
from primitive_cache.policies.base import Entry, Policy
from primitive_cache.policies.helpers.fingerprints import fingerprint

_WINDOW, _WINDOW_SHARE = 32, 1 / 6  # The most keys in the window, and the most of the cache.
# These three are per entry of the cache.
_HALF_LIFE = 100  # Visits after which an earlier one counts half.
_LOSS_LIFE = 16  # Evictions over which a shadow's misses are weighed.
_REMEMBERED = 16  # Evicted keys whose history is kept.
# Until the shadows part, their losses are equal. Visits times cost then gets the benefit of the
# doubt, except in a run of new keys, which may be a new phase in which old visits mean nothing.
_DOUBT = 1.01
_BACKLOG, _FOLD = 1 << 15, 256
_LEAST_COST = 1e-9


class Adaptive(Policy):
    """Evict by visits times cost, or by recency while that does better.

    Both rules run as shadow caches of keys, and the victim is an entry that the one whose misses
    have lately cost less has already dropped. Uses are only logged until a victim is needed, so a
    cache that has room pays next to nothing.
    """

    def __init__(self) -> None:
        self._log: deque[Entry] = deque(maxlen=_BACKLOG)
        self._fresh: list[Entry] = []
        self._traces: dict[Entry, Trace] = {}
        self._size: float = math.inf
        self._start_over()

    def _start_over(self) -> None:
        self._evicted: OrderedDict[int, Trace] = OrderedDict()
        self._recency, self._value = Shadow(), ValueShadow()

    def on_insert(self, entry: Entry) -> None:
        self._fresh.append(entry)
        self._log.append(entry)

    def on_hit(self, entry: Entry) -> None:
        self._log.append(entry)

    def _on_hits(self, entries: list[Entry]) -> None:
        self._log.extend(entries)

    def on_resize(self, size: int) -> None:
        self._size = math.inf if size < 0 else size

    def on_remove(self, entry: Entry) -> None:
        self._catch_up()
        self._forget(entry)
        if not self._traces:
            self._start_over()

    def evict(self) -> Sequence[Entry]:
        recency, value = self._recency, self._value
        if len(self._traces) + len(self._fresh) < self._size:  # So it is bytes that ran out.
            value.weigh_per_byte()
        self._catch_up()
        leader = value if value.loss < recency.loss * (1 if value.is_lost else _DOUBT) else recency
        while not leader.dropped:
            leader.drop()
        victim = next(iter(leader.dropped)).entry
        assert victim is not None
        fading = 1 - 1 / (_LOSS_LIFE * len(self._traces) + 1)
        recency.loss *= fading
        value.loss *= fading
        self._forget(victim)
        return (victim,)

    def _catch_up(self) -> None:
        log, traces = list(self._log), self._traces
        if len(log) == _BACKLOG:  # The log has lost its oldest uses, perhaps an entry's only one.
            log = self._fresh + log
        for entry in self._fresh:
            traces[entry] = self._recall(entry)
        self._log.clear()
        self._fresh.clear()
        self._value.window = min(_WINDOW, int(len(traces) * _WINDOW_SHARE) + 1)
        self._value.half_life = _HALF_LIFE * len(traces)
        size = min(self._size, 4 * len(traces))
        max_bytes = math.inf if self.max_bytes is None else self.max_bytes
        for start in range(0, len(log), _FOLD):
            # Of an entry's uses in one stretch, only the last counts.
            latest = dict.fromkeys(reversed(log[start : start + _FOLD]))
            used = list(map(traces.__getitem__, reversed(latest)))
            self._recency.use(used, size, max_bytes)
            self._value.use(used, size, max_bytes)

    def _recall(self, entry: Entry) -> Trace:
        trace = self._evicted.pop(fingerprint(entry), None) or Trace()
        trace.entry, trace.nbytes = entry, entry.nbytes
        # One timing is noisy, so average the last few.
        trace.creations = min(trace.creations + 1, 4)
        trace.cost += (max(entry.cost_seconds, _LEAST_COST) - trace.cost) / trace.creations
        return trace

    def _forget(self, entry: Entry) -> None:
        trace = self._evicted[fingerprint(entry)] = self._traces.pop(entry)
        trace.entry = None
        self._recency.dropped.pop(trace, None)
        self._value.dropped.pop(trace, None)
        while len(self._evicted) > _REMEMBERED * (len(self._traces) + 1):
            self._evicted.popitem(last=False)
