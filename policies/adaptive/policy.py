from __future__ import annotations

import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from itertools import islice

from primitive_cache.policies.adaptive.contest import Contest
from primitive_cache.policies.base import Entry, Policy

# A trial lasts this many evictions per entry. If worth has not saved this share of the misses' cost
# in that time, the contest rests for some trials' length, and for longer each time.
_TRIAL, _SHORTEST_TRIAL, _LEAST_GAIN = 32, 3000, 0.015
_SHORTEST_REST, _LONGEST_REST = 4, 16
_CHEAP_SECONDS = 1e-5  # If entries cost less on average, the contest takes longer than it can save.
_REVIEW = 32  # Evictions.
# After some millions of visits, the contest starts anew to stay within floats.
_MOST_WEIGHT = 1e200
# After a creation the CPU's caches are cold, which doubles the time of the first turn of any loop.
# So several victims are chosen at once: at most this many, and one per so many entries.
_BATCH, _BATCH_SHARE = 16, 8
_BACKLOG, _STRETCH = 1 << 15, 256


class Adaptive(Policy):
    """Evict by visits times cost, or by age while that does better.

    The two rules run against each other in a `Contest`. Where that gains nothing, it rests, and
    this is plain LRU. Uses are only logged until a victim is needed, so a cache with room pays next
    to nothing.
    """

    def __init__(self) -> None:
        self._log: deque[Entry] = deque(maxlen=_BACKLOG)
        self._fresh: list[Entry] = []
        self._victims: list[Entry] = []  # Those chosen to go next, the first one last.
        self._size = sys.maxsize
        self._start_over()

    def _start_over(self) -> None:
        self._contest: Contest | None = None
        self._by_age: OrderedDict[Entry, None] = OrderedDict()  # The entries, during a rest.
        # Evictions until the next review, and from there until the end of the trial.
        self._countdown = self._remaining = 0
        self._rest = _SHORTEST_REST
        self._spent = 0.0  # By the contest, before this trial.

    def on_insert(self, entry: Entry) -> None:
        self._fresh.append(entry)
        self._log.append(entry)

    def on_hit(self, entry: Entry) -> None:
        self._log.append(entry)

    def _on_hits(self, entries: list[Entry]) -> None:
        self._log.extend(entries)

    def on_resize(self, size: int) -> None:
        self._size = sys.maxsize if size < 0 else size
        if self._contest:
            self._follow(self._contest)

    def on_remove(self, entry: Entry) -> None:
        self._catch_up()
        self._victims.clear()
        if self._contest:
            self._contest.forget(entry)
            self._contest.trim()
        else:
            del self._by_age[entry]
        if not self._count():
            self._start_over()

    def evict(self) -> Sequence[Entry]:
        while True:
            if not self._victims:
                self._choose()
            if (victim := self._victims.pop()) not in self._log:  # A use since then spares it.
                break
        if self._contest:
            self._contest.forget(victim)
        else:
            del self._by_age[victim]
        return (victim,)

    def _choose(self) -> None:
        if self._countdown <= 0:
            self._review()
        self._catch_up()
        contest, batch = self._contest, min(self._count() // _BATCH_SHARE + 1, _BATCH)
        self._victims = contest.choose(batch) if contest else list(islice(self._by_age, batch))
        self._victims.reverse()
        self._countdown -= len(self._victims)

    def _count(self) -> int:
        return len(self._fresh) + (self._contest.count if self._contest else len(self._by_age))

    def _catch_up(self) -> None:
        log, fresh = self._log, self._fresh
        uses = log if len(log) < _STRETCH else self._folded()
        if self._contest:
            self._contest.catch_up(fresh, uses)
        else:
            self._by_age.update(dict.fromkeys(fresh))
            deque(map(self._by_age.move_to_end, uses), 0)
        log.clear()
        fresh.clear()

    def _folded(self) -> Iterable[Entry]:
        """Return the log with only each entry's last use in each stretch.

        The stretches are long where misses were few, so that the work goes with the misses.
        """
        log = list(self._log)
        stretch = max(_STRETCH, len(log) // (len(self._fresh) + 3))
        # A full log has lost its oldest uses, perhaps an entry's only one.
        kept = self._fresh.copy() if len(log) == _BACKLOG else []
        for start in range(0, len(log), stretch):
            kept += reversed(dict.fromkeys(reversed(log[start : start + stretch])))
        return kept

    def _follow(self, contest: Contest) -> None:
        count = max(self._count(), 1)
        # Entries without bytes must not pile up in a shadow when there is no size.
        size = max(min(self._size, 4 * count), 1)
        contest.shadows.follow(count, size, self.max_bytes or sys.maxsize, contest.usual_cost)

    def _review(self) -> None:
        count = self._count()
        trial = max(_TRIAL * count, _SHORTEST_TRIAL)
        if not (contest := self._contest):
            usual_cost = sum(e.cost_seconds / count for e in (*self._by_age, *self._fresh))
            if usual_cost < _CHEAP_SECONDS:
                self._countdown = count
                return
            contest = self._begin(count, usual_cost)
            self._remaining, self._spent = trial, 0.0
        self._follow(contest)
        if count < self._size:  # So it is bytes that ran out.
            contest.shadows.weigh_per_byte()
        self._catch_up()
        contest.review()
        self._countdown = _REVIEW
        self._remaining -= _REVIEW
        if contest.shadows.weight > _MOST_WEIGHT:
            self._end(contest, _REVIEW)
        elif self._remaining <= 0:
            spent = contest.spent - self._spent
            if contest.saved < _LEAST_GAIN * spent or spent < _CHEAP_SECONDS * trial:
                self._end(contest, self._rest * trial)
                self._rest = min(2 * self._rest, _LONGEST_REST)
            else:
                self._remaining, self._rest = trial, _SHORTEST_REST
                self._spent, contest.saved = contest.spent, 0.0

    def _begin(self, count: int, usual_cost: float) -> Contest:
        contest = Contest(count, usual_cost)
        self._follow(contest)
        entries = list(self._by_age)
        contest.catch_up(entries, entries)
        self._contest, self._by_age = contest, OrderedDict()
        return contest

    def _end(self, contest: Contest, evictions: int) -> None:
        self._contest, self._by_age = None, OrderedDict.fromkeys(contest.end())
        self._countdown = evictions
