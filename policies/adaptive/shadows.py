"""Two caches of keys alone, which the adaptive policy runs side by side.

One evicts by age, and the other by worth: visits times cost. Both always hold a *window* of the
last few keys. A request uses a primitive once per layer, in a burst, which says nothing of whether
another request will. So a key is *visited* only when it enters the window.

This runs at every miss, mostly with cold CPU caches, so it is written with few calls and steps.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable
from heapq import heappop, heappush
from math import floor, log2

from primitive_cache.policies.base import Entry

_LEVELS = 6  # Worth is rounded to this many levels per doubling, so that ranking takes no sort.
_HALF_LIFE, _HALF_LIFE_PER_ENTRY = 20_000, 200  # Visits after which an earlier one counts half.
_FULL_VISIT = 0.4  # A key that returns within this share of the cache earns less than one visit.
# The window widens when a key is missed just after it left, and slowly narrows at other misses.
_FIRST_WINDOW, _JUST_AFTER, _WIDENING, _NARROWING = 11, 3, 0.6, 0.4
_MOST_PULL = 8  # In usual misses. A pause during a creation must not move the window far.


class Trace:
    """What is known of a key. It holds the key only through `entry`, while that is cached."""

    __slots__ = ("cost", "entry", "is_kept", "left", "nbytes", "queued_with", "visits")

    def __init__(self, entry: Entry, cost: float) -> None:
        self.entry: Entry | None = entry
        self.cost = cost
        self.nbytes = entry.nbytes
        self.visits = 0.0
        #: The clock when it last left the window, or would have if it had not left early.
        self.left = 0
        #: Whether the shadow by worth holds it.
        self.is_kept = False
        #: Its visits when it joined one of that shadow's queues, or 0 if it is in none.
        self.queued_with = 0.0


class Shadows:
    def __init__(self, count: int) -> None:
        #: How much less the misses by worth have cost than those by age.
        self.lead = 0.0
        #: The count of visits, and that count at the last one to a key which was known.
        self.clock = self.last_return = 0
        #: What a visit counts for now. It grows, so that earlier visits need not fade.
        self.weight = 1.0
        #: For each shadow, what it has evicted and the real cache still holds, oldest first.
        self.dropped_by_age: OrderedDict[Trace, None] = OrderedDict()
        self.dropped_by_worth: OrderedDict[Trace, None] = OrderedDict()
        self._window: OrderedDict[Trace, None] = OrderedDict()
        self._width = min(_FIRST_WINDOW, count / 6)
        # The rest of the shadow by age.
        self._older: OrderedDict[Trace, None] = OrderedDict()
        # The rest of the other, by level. A key that has risen moves only when its turn comes.
        self._queues: dict[int, deque[Trace]] = {}
        self._levels: list[int] = []
        self._per_byte = False
        # The entries and bytes that each shadow has room for.
        self._size = self._age_room = self._worth_room = 0
        self._max_bytes = self._age_bytes = self._worth_bytes = 0
        self._weighed_at = 0

    def follow(self, count: int, size: int, max_bytes: int, usual_cost: float) -> None:
        """Follow a real cache of `count` entries. This comes before any use, and now and then."""
        self._age_room += size - self._size
        self._worth_room += size - self._size
        self._age_bytes += max_bytes - self._max_bytes
        self._worth_bytes += max_bytes - self._max_bytes
        self._count, self._size, self._max_bytes = count, size, max_bytes
        self._width = min(max(self._width, 1), count / 2)
        self._usual_cost = usual_cost
        self._full_after = max(_FULL_VISIT * count - self._width, 0)
        half_life = _HALF_LIFE + _HALF_LIFE_PER_ENTRY * count
        self.weight *= 2 ** min((self.clock - self._weighed_at) / half_life, 64)
        self._weighed_at = self.clock

    def use(self, traces: Iterable[Trace]) -> None:
        window, older, clock = self._window, self._older, self.clock
        for trace in traces:
            if trace in window:
                window.move_to_end(trace)
                continue
            clock += 1
            if not trace.visits:
                trace.visits = self.weight
            else:
                self.last_return = clock
                away = clock - trace.left
                if away > self._full_after:
                    trace.visits += self.weight
                elif away > 0:
                    trace.visits += self.weight * (away + self._width) / (_FULL_VISIT * self._count)
                if not trace.is_kept:
                    self._missed(trace.cost, away)
            if older.pop(trace, True):
                self.lead += trace.cost
                if self.dropped_by_age:
                    self.dropped_by_age.pop(trace, None)
                self._age_bytes -= trace.nbytes
                while self._age_room <= 0 or (self._age_bytes < 0 and (older or window)):
                    if (victim := self.drop_oldest()).entry:
                        self.dropped_by_age[victim] = None
                self._age_room -= 1
            if not trace.is_kept:
                self.lead -= trace.cost
                if self.dropped_by_worth:
                    self.dropped_by_worth.pop(trace, None)
                self._worth_bytes -= trace.nbytes
                while self._worth_room <= 0 or (
                    self._worth_bytes < 0 and self._worth_room < self._size
                ):
                    if (victim := self.drop_cheapest()).entry:
                        self.dropped_by_worth[victim] = None
                self._worth_room -= 1
                trace.is_kept = True
            window[trace] = None
            while len(window) > self._width and window:  # `_leave_window`, written out.
                trace = window.popitem(False)[0]
                trace.left = clock
                older[trace] = None
                if not trace.queued_with:
                    self._enqueue(trace)
        self.clock = clock

    def drop_oldest(self) -> Trace:
        if not self._older:
            self._leave_window()
        trace = self._older.popitem(False)[0]
        self._age_room += 1
        self._age_bytes += trace.nbytes
        return trace

    def drop_cheapest(self) -> Trace:
        levels = self._levels
        while True:
            if not levels:
                self._leave_window()
            if not (queue := self._queues[levels[0]]):
                del self._queues[heappop(levels)]
            elif (trace := queue.popleft()) in self._window:
                trace.queued_with = 0.0
            elif trace.visits != trace.queued_with:
                self._enqueue(trace)
            else:
                trace.is_kept, trace.queued_with = False, 0.0
                self._worth_room += 1
                self._worth_bytes += trace.nbytes
                return trace

    def drop_ahead(self, by_worth: bool, count: int) -> list[Trace]:
        """Let one shadow drop as if up to `count` misses came now. Return the keys still cached."""
        victims: list[Trace] = []
        drop = self.drop_cheapest if by_worth else self.drop_oldest
        turn, count = 0, min(count, len(self._window) - 1)
        while turn < count or not victims:
            turn += 1
            if (trace := drop()).entry:
                victims.append(trace)
            if by_worth and turn < count and self._window:
                self._leave_window(turn)
        return victims

    def take_back(self, by_worth: bool, trace: Trace) -> None:
        """Undo the drop of a key that was then used before its turn came."""
        if by_worth:
            trace.is_kept = True
            self._worth_room -= 1
            self._worth_bytes -= trace.nbytes
            self._enqueue(trace)
        else:
            self._older[trace] = None
            self._older.move_to_end(trace, last=False)
            self._age_room -= 1
            self._age_bytes -= trace.nbytes

    def by_age(self) -> list[Entry]:
        """Return the real cache's entries, the least recently used first."""
        traces = *self.dropped_by_age, *self._older, *self._window
        return [trace.entry for trace in traces if trace.entry]

    def set_nbytes(self, trace: Trace, nbytes: int) -> None:
        """Note that a key's new value has another size."""
        if trace in self._window or trace in self._older:
            self._age_bytes += trace.nbytes - nbytes
        if trace.is_kept:
            self._worth_bytes += trace.nbytes - nbytes
        trace.nbytes = nbytes

    def weigh_per_byte(self) -> None:
        if not self._per_byte:
            self._per_byte = True
            queues, self._queues, self._levels = self._queues, {}, []
            for level in sorted(queues):
                for trace in queues[level]:
                    self._enqueue(trace)

    def _missed(self, cost: float, away: int) -> None:
        """Adapt the window to a miss by worth, of a key that left it `away` visits ago."""
        nearness = 1.0 if away <= _JUST_AFTER else _JUST_AFTER / away
        if self.lead > 0:  # So no long burst can be going unseen.
            nearness *= nearness
        weight = cost / self._usual_cost
        self._width += (nearness * _WIDENING - _NARROWING / self._count) * (
            weight if weight < _MOST_PULL else _MOST_PULL
        )
        if not 1 <= self._width <= self._count / 2:
            self._width = min(max(self._width, 1), self._count / 2)

    def _leave_window(self, ahead: int = 0) -> None:
        trace = self._window.popitem(False)[0]
        trace.left = self.clock + ahead
        self._older[trace] = None
        if not trace.queued_with:
            self._enqueue(trace)

    def _enqueue(self, trace: Trace) -> None:
        trace.queued_with = trace.visits
        worth = trace.visits * trace.cost
        level = floor(log2(worth / (trace.nbytes + 1) if self._per_byte else worth) * _LEVELS)
        if level not in self._queues:
            self._queues[level] = deque((trace,))
            heappush(self._levels, level)
        elif trace.visits > self.weight:
            # Among equals that return, the latest goes first. In a loop it is needed last.
            self._queues[level].appendleft(trace)
        else:
            self._queues[level].append(trace)
