"""Compare policies like with like, and give each difference an interval.

Miss counts are exact, and a key's creation is the same work under every policy. So each key gets
one price from all its timings, and only the prices and the bookkeeping are uncertain.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from primitive_cache.bench.results import REFERENCES, Difference, Row, Timings
from primitive_cache.bench.streams.stream import Floats

_DEVIATIONS = 3  # A margin is this many standard errors.
# The same code runs this much faster in one process than in another, all along.
_PROCESS_SPREAD = 0.06
# A simulation's bookkeeping is one timing, with about this relative and absolute error.
_SIMULATED_SPREAD, _SIMULATED_SECONDS = 0.08, 0.003
#: A smaller share of the score is a tie, however certain.
LEAST_DIFFERENCE = 0.01


class _Prices:
    """The median of each key's timings, and its variance."""

    def __init__(self, timings: Sequence[Timings]) -> None:
        keys = np.concatenate([t.keys for t in timings])
        seconds = np.concatenate([t.creations for t in timings])
        ordered, counts = seconds[np.lexsort((seconds, keys))], np.bincount(keys)
        starts = np.minimum(counts.cumsum() - counts, len(keys) - 1)
        middles = ordered[starts + np.maximum(counts - 1, 0) // 2], ordered[starts + counts // 2]
        self.seconds: Floats = (middles[0] + middles[1]) / 2
        # Few keys have timings enough for a spread of their own, so they share a relative one.
        repeated = (counts[keys] > 1) & (self.seconds[keys] > 0)
        errors = abs(seconds[repeated] / self.seconds[keys[repeated]] - 1)
        spread = np.quantile(errors, 0.68) if len(errors) else 1.0
        self.variances: Floats = math.pi / 2 * (spread * self.seconds) ** 2 / np.maximum(counts, 1)

    def misses(self, timings: Timings) -> Floats:
        return np.bincount(timings.keys, minlength=len(self.seconds)).astype(float)


def _margin(a: Row, b: Row, prices: _Prices | None) -> float:
    bookkeeping = max(a.bookkeeping_seconds or 0.0, b.bookkeeping_seconds or 0.0)
    if prices and a._timings and b._timings:
        more = prices.misses(a._timings) - prices.misses(b._timings)
        variance = float(more**2 @ prices.variances)
        turns = a._timings.turns - b._timings.turns
        variance += len(turns) * turns.var(ddof=1) if len(turns) > 1 else turns[0] ** 2
    else:
        variance = (_SIMULATED_SPREAD * bookkeeping) ** 2 + _SIMULATED_SECONDS**2
    noise = _DEVIATIONS * math.sqrt(variance) + _PROCESS_SPREAD * bookkeeping
    return max(noise, LEAST_DIFFERENCE * max(a.score, b.score))


def _are_rivals(a: Row, b: Row) -> bool:
    compete = a.policy not in REFERENCES and b.policy not in REFERENCES
    return compete and a is not b and (a.size, a.max_bytes) == (b.size, b.max_bytes)


def compared(rows: Sequence[Row]) -> list[Row]:
    """Return one stream's rows with their differences, and if they are live, at pooled prices."""
    timings = [row._timings for row in rows if row._timings]
    prices = _Prices(timings) if timings else None
    if prices:
        rows = [
            replace(row, pooled_creation_seconds=float(prices.seconds[own.keys].sum()))
            for row, own in zip(rows, timings, strict=True)
        ]

    def differences(a: Row) -> list[Difference]:
        return [
            Difference(
                policy=b.policy, seconds=a.score - b.score, margin_seconds=_margin(a, b, prices)
            )
            for b in rows
            if _are_rivals(a, b)
        ]

    return [replace(row, differences=differences(row)) for row in rows]
