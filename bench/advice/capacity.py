"""What LRU does with a stream at each capacity, and which one to choose."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from primitive_cache.bench.frameworks import front_of
from primitive_cache.bench.simulation import nested
from primitive_cache.bench.simulation.distances import NEVER, Curve, reuse_distances
from primitive_cache.bench.streams.stream import Stream

#: What 256 entries must save to earn their place, in percent of the kernel time.
DEFAULT_PRICE = 1.0
ONEDNN_DEFAULT = 1024

_FULL_SLACK, _AGREEMENT = 1.01, 0.05
# Where a fifth less would cost a quarter more, the capacity gets that much headroom.
_HEADROOM = 1.25
_HALVING_WORTH = 0.15  # Each halving of a process's peak is worth so much of its time in oneDNN.
_LEAST_PEAK = 1e-3  # As a share of the recorded one.
_FEW_ENTRIES = 8  # Fewer save no further memory.


@dataclass(frozen=True)
class Outcome:
    """What LRU does at one capacity. The bytes are an estimate."""

    capacity: int
    misses: int
    creation_seconds: float
    nbytes: int


def pinned_share(capacity: int | np.ndarray, held: int) -> np.ndarray:
    """Estimate the share of a growth in RSS that remains, where `held` entries had caused it.

    It falls more slowly than the entries do, since one is enough to pin a stretch of the heap.
    """
    share: np.ndarray = np.sqrt(np.minimum(np.maximum(capacity, _FEW_ENTRIES) / max(held, 1), 1))
    return share


class Lru:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.distances = reuse_distances(stream.ids)
        self.firsts = self.distances == NEVER
        self.distinct = int(self.firsts.sum())
        self.entry_bytes = float(stream.nbytes.mean(where=self.firsts))
        is_onednn = stream.is_onednn and not front_of(stream.framework)
        marks = nested.nesting(stream) if is_onednn else None
        self._nesting = marks if marks is not None and marks.any() else None
        worst = self.distances
        if self._nesting is not None:
            worst = nested.worst_distances(stream.ids, self._nesting)
        self.curve = Curve.of(worst, stream.costs)

    @property
    def has_nesting(self) -> bool:
        return self._nesting is not None

    def held(self, size: int) -> int:
        return self.distinct if size < 0 else min(size, self.distinct)

    def outcome(self, size: int) -> Outcome:
        misses, seconds = self.curve.at(size)
        if self._nesting is not None and 0 <= size < len(self.curve.misses) - 1:
            missed = nested.misses(self._stream.ids, self._nesting, size)
            misses, seconds = int(missed.sum()), float(self._stream.costs.sum(where=missed))
        return Outcome(size, misses, seconds, round(self.held(size) * self.entry_bytes))

    def as_good_as(self, size: int) -> int:
        """Return the smallest capacity that creates nearly as little. -1 is unbounded."""
        return int(np.argmax(self.curve.seconds <= _FULL_SLACK * self.curve.at(size)[1]))

    def cheapest(self, kernel: float, price: float, grown: float, held: int) -> int:
        """`kernel` is at the scale of logged costs. `held` entries caused `grown` of the peak."""
        seconds, sizes = self.curve.seconds, np.arange(len(self.curve.seconds))
        worth = -_HALVING_WORTH * math.log2(max(1 - grown, _LEAST_PEAK))
        memory = worth * pinned_share(sizes, held) * (1 + seconds[-1] / kernel)
        return int(np.argmin(seconds / kernel + sizes * price / 25_600 + memory))

    def with_headroom(self, size: int) -> int:
        seconds = self.curve.seconds
        is_at_cliff = seconds[int(size / _HEADROOM)] > _HEADROOM * seconds[size]
        return math.ceil(size * _HEADROOM) + 1 if is_at_cliff else size

    def recorded(self, logged: int | None) -> tuple[Outcome, bool]:
        """Return the capacity that explains the run's own misses, or else the default."""
        default = self.outcome(front_of(self._stream.framework) or ONEDNN_DEFAULT)
        if logged is None:
            return default, False
        outcomes = [default, *map(self.outcome, self._guesses())]
        if self.distinct <= default.capacity or not self._stream.is_onednn:
            outcomes.reverse()  # The first wins a tie.
        best = min(outcomes, key=lambda outcome: abs(outcome.misses - logged))
        agrees = abs(best.misses - logged) <= _AGREEMENT * logged
        return best if agrees else default, agrees

    def _guesses(self) -> list[int]:
        """A log does not state its capacity, but the furthest hit shows the least it can be."""
        missed = self._stream.missed
        if missed is None:
            return []
        if not (missed & ~self.firsts).any():
            return [-1]
        least = int(self.distances.max(initial=-1, where=~self.firsts & ~missed)) + 1
        return [*{least: 0, 1 << max(least - 1, 0).bit_length(): 0}]
