"""NaN and infinities spread as in PyTorch, but for the differences that the docs list."""

import numpy as np
import pytest

import primitive_cache as pc
from support.cases import CASES, Draw, by_torch
from support.devices import Backend, each_array

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
CPU = Backend(np, "float32")


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("rows", "length"), [(6, 2), (40, 37), (6, 20_000)])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_bad_value_spoils_its_softmax_row_and_no_other(backend, name, rows, length, dim):
    x = Draw(0).array(rows, length)
    x[0, 0] = x[1, -1] = np.nan
    x[2, -1], x[3], x[4, 0] = np.inf, -np.inf, -np.inf
    x = x if dim else x.T
    expected = by_torch(name, (x, dim), {})
    assert np.isnan(expected).sum() == 4 * length
    for out in (None, backend.put(np.zeros(x.shape), "cropped")):
        backend.check(getattr(pc, name)(backend.put(x), dim, out=out), expected)


DIFFER = {
    "nan": ("interpolate", "max", "minimum", "relu", "clamp"),
    "inf": ("interpolate", "gelu", "scaled_dot"),
    "-inf": ("interpolate", "gelu", "max", "scaled_dot"),
}


@pytest.mark.parametrize(
    ("label", "value"),
    [(label, value) for value in DIFFER for label in CASES if not label.startswith(DIFFER[value])],
)
def test_one_bad_value_reaches_what_it_reaches_in_pytorch(label, value):
    make, name, _ = CASES[label]
    for draw in map(Draw, range(8)):
        args, options = make(draw, name)
        first = args[0][0] if name == "cat" else args[0]
        if first.size and options.get("dim", 0) is not None:
            first.flat[draw.rng.integers(first.size)] = float(value)
            result = getattr(pc, name)(*each_array(CPU.put, args), **options)
            CPU.check(result, by_torch(name, args, options))


def test_the_documented_differences():
    x = CPU.put([[[np.nan, 1]]])
    assert pc.relu(x).tolist() == [[[0, 1]]]
    assert pc.max_pool1d(x, 2).tolist() == [[[1]]]
    assert np.isnan(pc.elu(x, 0)[0, 0, 0])
