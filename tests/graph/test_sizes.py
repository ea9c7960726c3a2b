"""Symbolic sizes, beside Python's integers."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from primitive_cache.graph.planner import memory
from primitive_cache.graph.planner.sizes import Trace, largest, rounded

_STEPS = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max
_NUMBERS = st.lists(st.integers(1, 40), min_size=3, max_size=3)


def symbols(trace, hints):
    return [trace.atom(f"n[{at}]", hint) for at, hint in enumerate(hints)]


def evaluated(numbers, steps):
    values = [*numbers, 2, 3, 16]
    for step, left, right in steps:
        values.append(abs(step(values[left % len(values)], values[right % len(values)])) + 1)
    return tuple(values)


@given(
    _NUMBERS, _NUMBERS, st.lists(st.tuples(st.sampled_from(_STEPS), st.integers(), st.integers()))
)
def test_a_program_gives_what_integers_do_or_else_nothing(hints, other, steps):
    compute = (trace := Trace()).compiled(evaluated(symbols(trace, hints), steps[:8]))
    assert compute(hints) == evaluated(hints, steps[:8])
    assert compute(other) in (None, evaluated(other, steps[:8]))


def test_only_an_order_or_an_equality_leaves_a_guard():
    a, b, c = symbols(trace := Trace(), (4, 4, 9))
    assert a == b and a != c and a < 100 and a * 3 // a == 3 and (2 * a + 4) % 2 == 0
    compute = trace.compiled((a, largest([a, c])))
    assert compute((7, 7, 7)) == (7, 7) and compute((50, 50, 3)) == (50, 50)
    assert compute((7, 8, 9)) is None and compute((100, 100, 9)) is None


def test_a_rounded_side_is_not_taken_for_its_true_one():
    (side,) = symbols(trace := Trace(), (256,))
    assert (whole := rounded(side, 3)).hint == 256 and whole != side
    assert trace.compiled(whole)((257,)) == 320


@given(_NUMBERS, _NUMBERS, st.lists(st.tuples(*[st.integers(0, 5)] * 3), max_size=12))
def test_temporaries_that_live_together_never_overlap_at_any_size(hints, other, draws):
    sizes = [*symbols(trace := Trace(), hints), 1, 7, 90]
    lives = {
        at: memory.Life(64 * sizes[size] * (factor + 1), at, at + span)
        for at, (size, factor, span) in enumerate(draws)
    }
    nbytes = tuple(life.nbytes for life in lives.values())
    (offsets, end), nbytes = trace.compiled((memory.arranged(lives), nbytes))(other)
    for a, life in lives.items():
        assert 0 <= offsets[a] <= end - nbytes[a]
        for b in range(a + 1, min(life.last + 1, len(lives))):
            assert offsets[a] + nbytes[a] <= offsets[b] or offsets[b] + nbytes[b] <= offsets[a]
