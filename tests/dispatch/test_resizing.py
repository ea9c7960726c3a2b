"""A new size of a known family skips its rule, and behaves as if it had not."""

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.dispatch import plans
from support.cases import Draw
from support.streams import FAMILIES, channels_last


@pytest.fixture
def described(monkeypatch):
    keys, describe = [], plans.describe
    monkeypatch.setattr(plans, "describe", lambda key: keys.append(key) or describe(key))
    return keys


@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_first_three_sizes_run_the_rule(name, described):
    pytest.importorskip("torch")  # It gives the residuals' shapes.
    call, _, shapes = FAMILIES[name]
    for size in range(40, 70):
        call(*(channels_last(shape)[0] for shape in shapes(size)))
    assert (pc.stats().misses, len(described)) == (30, 3)


def outcome(call, *arrays, **options):
    try:
        result = call(*arrays, **options)
    except (ValueError, TypeError) as error:
        return str(error), 0
    strides = [stride for n, stride in zip(result.shape, result.strides, strict=True) if n > 1]
    return (result.shape, strides), result.copy()


_W = Draw(0).array(4, 4, 3).astype(np.float32)
CALLS = {
    "relu": (1, pc.relu),
    "sub": (2, pc.sub),
    "softmax": (1, lambda x, out: pc.softmax(x, 1, out=out)),
    "layer_norm": (1, lambda x, out: pc.layer_norm(x, 4, out=out)),
    "batch_norm": (1, lambda x, out: pc.batch_norm(x, _W[0, :, 0], abs(_W[0, :, 1]), out=out)),
    "linear": (2, lambda x, y, out: pc.Linear(_W[..., 0])(x, y, out=out)),
    "reversed weights": (1, lambda x, out: pc.linear(x, _W[::-1, :, 0], out=out)),
    "1x1": (2, lambda x, y, out: pc.Conv1d(_W[..., :1])(x, y, out=out)),
    "conv1d": (1, lambda x, out: pc.conv1d(x, _W, stride=2, out=out)),
    "transposed": (1, lambda x, out: pc.conv_transpose1d(x, _W, padding=2, out=out)),
}


@pytest.mark.parametrize("name", CALLS)
def test_odd_neighbours_of_a_family_get_what_an_empty_cache_gives(name, described):
    (count, call), d, off = CALLS[name], Draw(0), pc.PrimitiveCache(size=0)

    def array(shape, order):
        if d.pick(*[False] * 5, True):
            shape, axis = list(shape), d.pick(0, 1, 2)
            shape[axis] = d.pick(1, 1, shape[axis] + 1)
        x = d.array(*(shape[axis] for axis in order)).astype(np.float32)
        x = x.transpose(np.argsort(order))
        return d.pick(*[x] * 12, x[:, ::-1], np.broadcast_to(x[:, :1], x.shape), x.copy())

    skipped = 0
    for _ in range(300):
        batch, size = d.pick(1, 1, 1, 2, 4, 0), d.pick(1, 2, 4, *d.ints(3, 17, 90))
        shape, order = d.pick(((batch, 4, size), (0, 2, 1)), ((batch, size, 4), (0, 1, 2)))
        arrays = [array(shape, order) for _ in range(count)]
        out = d.pick(None, None, None, np.empty_like(array(shape, order)))
        with pc.use(off):
            form, values = outcome(call, *arrays, out=out)
        before = len(described), pc.stats().misses
        got = outcome(call, *arrays, out=out)
        skipped += (len(described), pc.stats().misses - 1) == before
        assert got[0] == form
        np.testing.assert_allclose(got[1], values, rtol=1e-4, atol=1e-4)
    assert skipped > 5 or name == "reversed weights"
