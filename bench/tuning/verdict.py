"""Choose among measured candidates, and call noise a tie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NamedTuple

from primitive_cache.bench.tuning.candidates import Candidate

MOST_SLOWDOWN = 0.1
_LEAST_NOISE, _UNKNOWN_NOISE = 0.03, 0.1
#: Fewer bytes than these are no difference.
LEAST_SAVING = 4 << 20
_MANY_RIVALS = 1.5
_NEARLY_AS_LEAN = 0.1  # Of the most memory that any candidate saves.


@dataclass
class Trial:
    candidate: Candidate
    times: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    failure: str = ""

    @property
    def seconds(self) -> float:
        return median(self.times)

    @property
    def peak(self) -> int:
        return round(median(self.peaks))


class Noise(NamedTuple):
    """The shares by which two candidates may differ by chance."""

    time: float
    memory: float

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Noise:
        peaks = [[max(peak, LEAST_SAVING) for peak in t.peaks] for t in trials]
        return cls(_margin([t.times for t in trials]), _margin(peaks))


def _margin(groups: Sequence[Sequence[float]]) -> float:
    """Return two standard errors of a difference, from the scatter within all groups."""
    logs = [[math.log(value) for value in group] for group in groups if len(group) > 1]
    if not logs:
        return _UNKNOWN_NOISE
    squares = sum((value - fmean(group)) ** 2 for group in logs for value in group)
    variance = squares / sum(len(group) - 1 for group in logs)
    return max(2 * math.sqrt(2 * variance / fmean(map(len, logs))), _LEAST_NOISE)


def best(base: Trial, trials: Sequence[Trial], noise: Noise) -> Trial | None:
    """Return the fastest of the leanest that are not too slow. The first wins a tie."""
    slowest = base.seconds * (1 + max(MOST_SLOWDOWN, noise.time))
    fit = [t for t in trials if t.times and not t.failure and t.seconds <= slowest]
    if not fit:
        return None
    least = min(t.peak for t in fit)
    slack = max(noise.memory * least, _NEARLY_AS_LEAN * (base.peak - least), LEAST_SAVING)
    lean = [t for t in fit if t.peak <= least + slack]
    # One run proves no speed. And of many equals, one is apt to be fast by chance.
    fastest = min((t.seconds for t in lean if len(t.times) > 1), default=math.inf)
    quick = [t for t in lean if t.seconds <= fastest * (1 + _MANY_RIVALS * noise.time)]
    return min(quick, key=lambda t: t.seconds > base.seconds * (1 + MOST_SLOWDOWN))
