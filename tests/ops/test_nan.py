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
    "nan": ("interpolate",),
    "inf": ("interpolate", "gelu", "scaled_dot"),
    "-inf": ("interpolate", "gelu", "scaled_dot"),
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


CHOICES = {
    "relu": lambda m, x, **out: m.relu(x, **out),
    "clamp": lambda m, x, **out: m.clamp(x, -0.5, 0.5, **out),
    "maximum": lambda m, x, **out: m.maximum(x[:1], x, **out),
    "minimum": lambda m, x, **out: m.minimum(x, x[:1], **out),
}


def spoiled(shape, value):
    x = Draw(0).array(*shape)
    x[0, 0, 0] = x[-1, -1, -1] = x[1, 1] = value
    return x


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("shape", [(2, 3, 5), (3, 40, 101)])
@pytest.mark.parametrize("value", [np.nan, -np.nan])
def test_a_choice_keeps_nan_in_place_too(backend, name, shape, value):
    torch = pytest.importorskip("torch")
    expected = CHOICES[name](torch, torch.tensor(x := spoiled(shape, value))).numpy()
    assert np.isnan(expected).any()
    backend.check(CHOICES[name](pc, given := backend.put(x)), expected)
    backend.check(CHOICES[name](pc, given, out=given), expected)


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf])
@pytest.mark.parametrize(
    ("name", "arguments"), [("max", (2,)), ("max", ((0, 1), True)), ("max_pool1d", (3, 2, 1))]
)
@pytest.mark.parametrize("length", [5, 3000])
def test_a_maximum_keeps_nan_and_infinities(backend, value, name, arguments, length):
    x = spoiled((2, 3, length), value)
    backend.check(
        getattr(pc, name)(backend.put(x), *arguments), by_torch(name, (x, *arguments), {})
    )


def test_nan_survives_sizes_that_never_return():
    for length in range(300, 340):
        assert np.isnan(pc.relu(CPU.put(spoiled((2, 3, length), np.nan)))).sum() == length + 2
    assert pc.stats().shared_hits


@pytest.mark.parametrize("activation", ["relu", ("clamp", 0, 6), ("leaky_relu", 0)])
@pytest.mark.parametrize("place", range(4), ids=["input", "weight", "bias", "residual"])
def test_a_fused_activation_keeps_nan(backend, activation, place):
    arrays = x, weight, bias, residual = [Draw(0).array(*s) for s in ((3, 4), (5, 4), (5,), (3, 5))]
    arrays[place].flat[1] = np.nan
    layer = pc.Linear(backend.put(weight), backend.put(bias), activation=activation)
    expected = np.clip(x @ weight.T + bias + residual, 0, 6 if activation[0] == "clamp" else None)
    backend.check(layer(backend.put(x), backend.put(residual)), expected)


def test_a_fused_activation_keeps_the_nan_of_an_overflow():
    layer = pc.Linear(CPU.put([[1e30]]), activation="relu")
    assert np.isnan(layer(CPU.put([[1e30]]), CPU.put([[-np.inf]]))).all()
    assert layer(CPU.put([[-1.0]])) == 0
    assert pc.stats().misses == 3  # The product and the activation, and then both in one.
