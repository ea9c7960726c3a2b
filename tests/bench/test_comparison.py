"""Pooled prices and verdicts, on made-up timings whose truth is known."""

import itertools

import numpy as np
import pytest

from primitive_cache.bench.comparison import compared
from primitive_cache.bench.report.ranking import verdicts
from primitive_cache.bench.results import Row, Timings


def row(policy, keys, creations, turns=(0.0, 0.0), size=8):
    timings = Timings(*map(np.array, (keys, creations, turns)))
    counts = 9999, 0, 0, len(keys), 0
    return Row(
        "s",
        policy,
        size,
        None,
        "live",
        *counts,
        sum(creations),
        0,
        sum(turns),
        0,
        0,
        _timings=timings,
    )


def test_a_keys_price_is_the_median_over_all_rows():
    rows = row("a", [0, 2, 2], [1, 5, 900]), row("b", [0], [3]), row("off", [2, 4], [7, 1], size=0)
    a, b, off = compared(rows)
    assert [r.pooled_creation_seconds for r in (a, b, off)] == [2 + 7 + 7, 2, 7 + 1]
    assert (a.creation_seconds, off.differences) == (906, [])
    assert [(d["policy"], d["seconds"]) for d in a.differences + b.differences] == [
        ("b", 14),
        ("a", -14),
    ]


def noisy(rng, policy, keys, prices):
    """A process with a speed of its own, whose every timing is off by 30%, and a few by far more."""
    creations = prices[keys] * rng.lognormal(rng.normal(0, 0.1), 0.3, len(keys))
    creations[rng.integers(len(keys), size=3)] += 0.05
    return row(policy, keys, creations, 0.01 * rng.lognormal(rng.normal(0, 0.03), 0.1, 12))


def test_equal_misses_tie_and_a_tenth_more_loses_whatever_the_noise():
    for rng in map(np.random.default_rng, range(20)):
        prices, keys = rng.lognormal(-7, 1, 400), np.arange(1320) % 400
        a, b, c = (
            noisy(rng, name, keys[:n], prices)
            for name, n in (("a", 1200), ("a", 1200), ("c", 1320))
        )
        assert "a tie between a and a:" in verdicts(compared([a, b, c]))[0]
        assert "At size 8, a wins" in verdicts(compared([c, a]))[0]


def test_the_interval_holds_the_true_difference():
    held = 0
    for rng in map(np.random.default_rng, range(50)):
        prices = rng.lognormal(-7, 1, 100)
        misses = [rng.integers(0, 100, 300) for _ in range(4)]
        rows = compared([noisy(rng, str(n), keys, prices) for n, keys in enumerate(misses)])
        (found, *_), truth = rows[0].differences, prices[misses[0]].sum() - prices[misses[1]].sum()
        held += abs(found["seconds"] - truth) <= found["margin_seconds"] < 0.3 * rows[0].score
    assert held >= 47


@pytest.mark.parametrize("turns", [(0.5, 0.5), (1.0,)])
def test_bookkeeping_counts_but_one_turn_proves_nothing(turns):
    rows = row("a", [0], [1], turns), row("b", [0], [1], (0.0,) * len(turns))
    assert ("b wins" in verdicts(compared(rows))[0]) == (len(turns) > 1)


def test_each_bound_is_a_contest_of_its_own():
    rows = [row(policy, [0], [1], size=size) for size, policy in itertools.product((8, 9), "ab")]
    assert [verdict[:16] for verdict in verdicts(compared(rows))] == [
        "At size 8, a tie",
        "At size 9, a tie",
    ]


@pytest.mark.parametrize(("first", "second"), [(0.002, 0.007), (1.0, 1.25)])
def test_one_timing_of_a_simulations_bookkeeping_decides_little(first, second):
    rows = [
        Row("s", "a", 8, None, "simulated", 9, 1, 8, 1, 0, 0, 0, s, 1, 0) for s in (first, second)
    ]
    assert "a tie" in verdicts(compared(rows))[0]
