"""Evict as whichever of the two shadows has lately lost less."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import attrgetter

from primitive_cache.policies.adaptive.shadows import Shadows, Trace
from primitive_cache.policies.base import Entry
from primitive_cache.policies.helpers.fingerprints import fingerprint

# These two are per entry of the cache.
_LEAD_LIFE = 16  # Misses over which the shadows are compared.
_REMEMBERED = 32  # Evicted keys whose history is kept.
# Worth may trail by this many misses, and this many per entry, and still choose the victims. But
# not after a run of new keys, which may be a new phase in which old visits mean nothing.
_DOUBT, _DOUBT_PER_ENTRY, _NEW_PHASE = 3, 0.03, 32
_LEAST_COST, _MOST_COST = 1e-9, 1e9
_LATEST_COST = 0.4  # One timing is noisy, so the latest has only this share in a key's cost.
_TRACE = attrgetter("_trace")


class Contest:
    def __init__(self, count: int, usual_cost: float) -> None:
        self.shadows = Shadows(count)
        self.count = 0
        self.usual_cost = min(usual_cost, _MOST_COST)
        #: What the real cache's misses have cost, and what worth has saved over age.
        self.spent = self.saved = 0.0
        self._evicted: OrderedDict[int | None, Trace] = OrderedDict()
        # What the leading shadow dropped for the last choice, and which shadow that was.
        self._ahead: list[Trace] = []
        self._by_worth = False
        self._misses = self._reviewed_misses = 0
        self._reviewed_lead = self._doubt = self._new_phase = 0.0

    def catch_up(self, fresh: Sequence[Entry], uses: Iterable[Entry]) -> None:
        """Take in new entries, and then uses, among which is the first of each new one."""
        for spared in self._ahead:
            if spared.entry:
                self.shadows.take_back(self._by_worth, spared)
        self._ahead = []
        for entry in fresh:
            cost = entry.cost_seconds + _LEAST_COST
            if cost > _MOST_COST:
                cost = _MOST_COST
            if trace := self._evicted.pop(fingerprint(entry), None):
                trace.entry = entry
                trace.cost += (cost - trace.cost) * _LATEST_COST
                if trace.nbytes != entry.nbytes:
                    self.shadows.set_nbytes(trace, entry.nbytes)
                entry._trace = trace
            else:
                entry._trace = Trace(entry, cost)
            self.spent += cost
        self.count += len(fresh)
        self._misses += len(fresh)
        self.shadows.use(map(_TRACE, uses))

    def review(self) -> None:
        """Do what need not be done at every eviction."""
        shadows, count = self.shadows, self.count
        self.saved += shadows.lead - self._reviewed_lead
        shadows.lead *= (1 - 1 / (_LEAD_LIFE * count)) ** (self._misses - self._reviewed_misses)
        self._reviewed_lead, self._reviewed_misses = shadows.lead, self._misses
        self.usual_cost = self.spent / self._misses
        self._doubt = -self.usual_cost * (_DOUBT + _DOUBT_PER_ENTRY * count)
        self._new_phase = min(_NEW_PHASE, count / 6)
        self.trim()

    def trim(self) -> None:
        for _ in range(len(self._evicted) - _REMEMBERED * self.count):
            self._evicted.popitem(False)

    def choose(self, count: int) -> list[Entry]:
        """Return up to `count` victims. Any not forgotten by the next `catch_up` is spared."""
        shadows = self.shadows
        self._by_worth = by_worth = shadows.lead > 0 or (
            shadows.lead > self._doubt and shadows.clock - shadows.last_return <= self._new_phase
        )
        if dropped := shadows.dropped_by_worth if by_worth else shadows.dropped_by_age:
            traces = list(islice(dropped, count))
        else:
            traces = self._ahead = shadows.drop_ahead(by_worth, count)
        return [trace.entry for trace in traces if trace.entry]

    def forget(self, entry: Entry) -> None:
        trace = self._evicted[entry._fingerprint] = entry._trace
        trace.entry = entry._trace = None
        self.count -= 1
        self.shadows.dropped_by_age.pop(trace, None)
        self.shadows.dropped_by_worth.pop(trace, None)

    def end(self) -> list[Entry]:
        """Let go of the entries, and return them, the least recently used first."""
        entries = self.shadows.by_age()
        for entry in entries:
            entry._trace = None
        return entries
