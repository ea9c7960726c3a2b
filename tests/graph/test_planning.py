"""One walk of a graph serves all its sizes. Results are beside float64 NumPy."""

import gc
import itertools
import random
from ctypes import c_void_p

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.errors import RefusalError
from primitive_cache.graph.ir import Node
from primitive_cache.graph.planner.walk import Walk
from support import reference
from support.graphs import Runner, array_of, convolution, output, plans, weight


@pytest.fixture
def walks(monkeypatch):
    found, plan = [], Walk.plan
    monkeypatch.setattr(Walk, "plan", lambda *given: (found.append(1), plan(*given))[1])
    return found


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


def test_batches_and_lengths_need_no_further_walk(walks):
    x, up, down = Node("input"), weight(96, 32), weight(32, 96)
    hidden = Node("unary", [Node("linear", [x, up, None, None])], ("tanh",))
    run = Runner(
        x, output(Node("binary", [Node("linear", [hidden, down, None, None]), x], ("mul",)), 3)
    )
    shapes = [(2 + at % 5, 3 + at) for at in range(150)]
    for shape in shapes:
        exact = (given := normal(*shape, 32)).astype(float)
        assert_close(*run(given), np.tanh(exact @ array_of(up).T) @ array_of(down).T * exact)
    assert len(walks) <= 3 and pc.stats().misses == len(shapes) and pc.stats().shared_misses < 60


def test_maps_of_several_resolutions_share_a_few_schedules(walks):
    x, filters = Node("input"), [weight(16, 3, 3, 3), weight(16, 16, 3, 3), weight(4, 32, 3, 3)]
    skip = convolution(x, filters[0], padding=1)
    low = convolution(skip, filters[1], 2, 1)
    grown = Node("call", [low], (((((2, 16, "#0", "#1"), "float32", 0)),),))
    joined = Node("cat", [skip, Node("result", [grown], (0,))], (1,))
    run, draw = Runner(x, output(convolution(joined, filters[2], padding=1), 4)), random.Random(0)
    sizes = sorted({(draw.randint(33, 64), draw.randint(33, 64)) for _ in range(40)})
    for height, width in sizes:

        def grow(maps, height=height, width=width):
            return [maps.repeat(2, 2).repeat(2, 3)[..., :height, :width]]

        given, (a, b, c) = normal(2, 3, height, width), (array_of(f).astype(float) for f in filters)
        first = reference.conv2d(given.astype(float), a, padding=1)
        both = np.concatenate([first, *grow(reference.conv2d(first, b, stride=2, padding=1))], 1)
        (result,) = run(given, sizes=(height, width), calls=[grow])
        assert_close(result, reference.conv2d(both, c, padding=1))
    assert len(walks) <= 6 and len({plan.bound.schedule for plan in plans()}) <= 10


def test_a_new_size_borrows_a_larger_bucket_until_its_own_has_earned_primitives():
    x, filters = Node("input"), [weight(16, 3, 3, 3), weight(16, 16, 5, 5)]
    run = Runner(x, output(convolution(convolution(x, filters[0], 1, 1), filters[1], 1, 2), 4))
    a, b = (array_of(filter).astype(float) for filter in filters)

    def schedule_for(*sides, is_checked=True):
        (result,) = run(given := normal(1, 3, *sides))
        if is_checked:
            first = reference.conv2d(given.astype(float), a, padding=1)
            assert_close(result, reference.conv2d(first, b, padding=2))
        return plans()[-1].bound.schedule

    *_, large = (schedule_for(*sides) for sides in [(70, 67), (69, 75), (78, 77), (77, 79)])
    created = pc.stats().shared_misses
    assert schedule_for(70, 49) is schedule_for(50, 70) is large
    assert pc.stats().shared_misses == created
    assert schedule_for(40, 99) is not large
    later = [schedule_for(h, w, is_checked=False) for h in (51, 52) for w in range(51, 56)]
    assert later[0] is large and later[-1] is later[-2] is not large


def test_fewer_sizes_borrow_a_bucket_where_the_latest_ones_found_their_primitives():
    def count_borrowers(ending):
        maps = x = Node("input")
        for shape in (16, 3, 3, 3), (16, 16, 5, 5):
            maps = convolution(maps, weight(*shape), 1, shape[-1] // 2)
        run = Runner(x, output(Node("binary", [maps, maps], (ending,)), 4))
        for sides in (70, 67), (69, 75), (78, 77), (77, 79):
            run(normal(1, 3, *sides))
        large, schedules = plans()[-1].bound.schedule, []
        for sides in itertools.product(range(57, 61), repeat=2):
            run(normal(1, 3, *sides))
            schedules.append(plans()[-1].bound.schedule)
        return schedules.count(large)

    assert 0 < count_borrowers("add") - count_borrowers("mul") < 16


def test_a_bound_schedule_leaves_few_objects_for_the_garbage_collector():
    rows = x = Node("input")
    for _ in range(steps := 400):
        rows = Node("linear", [rows, weight(16, 16), None, None])
    run = Runner(x, output(rows, 2))

    def objects_after(count):
        for _ in range(8):
            run(normal(count, 16))
        gc.collect(), gc.collect()  # Each pass lets go of one more level of tuples.
        return len(gc.get_objects())

    *_, before, after = map(objects_after, (1, 2, 3, 4, 5))
    assert plans()[-1].bound.schedule._frames
    # In newer Pythons, a call's handle is tracked, and so is the tuple that holds it.
    assert after - before < steps * (0.5 + 2 * gc.is_tracked(c_void_p.from_param(1)))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_is_numpys_and_zeros_fold_into_their_convolution(mode):
    x, filter = Node("input"), weight(4, 2, 3, 3)
    run = Runner(x, output(convolution(Node("pad", [x], ((2, 0, 1, 2), mode, 0.0)), filter, 2), 4))
    name = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    for side in range(3, 12):
        padded = np.pad(
            given := normal(1, 2, side, 15 - side), [(0, 0), (0, 0), (1, 2), (2, 0)], name
        )
        assert_close(
            *run(given), reference.conv2d(padded.astype(float), array_of(filter), stride=2)
        )
    assert bool(run.graph.with_op("pad")) == (mode != "constant")


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_embedding_takes_integers_and_refuses_those_out_of_range(dtype):
    table, indices = Node("input"), Node("input")
    run, rows = Runner(table, indices, output(Node("embedding", [table, indices]), 3)), normal(9, 5)
    picked = np.arange(12, dtype=dtype).reshape(3, 4).T % 9
    np.testing.assert_array_equal(*run(rows, picked), rows[picked])
    for wrong in (9, -1):
        with pytest.raises(RefusalError, match="out of range"):
            run(rows, np.full((2, 2), wrong, dtype))
    with pytest.raises(RefusalError, match="takes no float32"):
        run(rows, normal(2, 2))


def test_an_update_writes_to_its_input_and_later_nodes_see_that():
    cache, x, keys = Node("input"), Node("input"), weight(8, 8)
    updated = Node("update", [cache, Node("linear", [x, keys, None, None])], (0, "#0"))
    run = Runner(cache, x, output(Node("unary", [updated], ("abs",)), 2))
    held, expected = np.zeros((9, 8), "float32"), np.zeros((9, 8))
    for start in range(8):
        expected[start : start + 2] = (given := normal(2, 8) + start) @ array_of(keys).T
        assert_close(*run(held, given, sizes=(start,)), abs(expected))
        assert_close(held, expected)
    with pytest.raises(RefusalError, match="does not fit"):
        run(held, given, sizes=(8,))


def test_a_hosts_results_stay_as_long_as_they_are_read_and_no_longer():
    x, form = Node("input"), ((4, 4), "float32", (1, 0))
    both = Node("call", [x], ((form, form),))
    value, kept = (Node("result", [both], (at,)) for at in (0, 1))
    nodes = [x, both, value, kept]
    for _ in range(6):
        call = Node("call", [Node("unary", [value], ("affine", 2.0, 0.0))], ((form,),))
        nodes += call, (value := Node("result", [call], (0,)))
    run = Runner(*nodes, output(Node("binary", [value, kept], ("sub",)), 2))
    for _ in range(6):  # The later calls run on a frame that is bound.
        given = normal(4, 4)
        (result,) = run(given, calls=[lambda x: (x, x.T), *[lambda x: [-x]] * 6])
        assert_close(result, 64 * given - given.T)
    assert len(run.host.shelves) == 2
