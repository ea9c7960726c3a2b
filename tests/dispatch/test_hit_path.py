"""A repeated call takes the hit path, whatever its arrays look like."""

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.dispatch import slow_path
from support.cases import CASES, Draw
from support.devices import LAYOUTS, Backend, each_array

CPU = Backend(np, "float32")


@pytest.fixture
def again(monkeypatch, cache):
    """Make a call twice, and check that the second is a hit that never enters the slow path."""
    slow_calls, slow_run = [], slow_path.run
    monkeypatch.setattr(slow_path, "run", lambda *args: slow_calls.append(args) or slow_run(*args))

    def check(function, *args, **options):
        function(*args, **options)
        slow_calls.clear()
        misses = cache.stats().misses
        function(*args, **options)
        assert cache.stats().misses == misses
        return not slow_calls

    return check


@pytest.mark.parametrize("label", CASES)
def test_every_operator_in_every_layout_and_with_out(again, label):
    make, name, _ = CASES[label]
    function = getattr(pc, name)
    for draw, layout in zip(map(Draw, range(99)), LAYOUTS, strict=False):
        args, options = make(draw, name)
        arrays = each_array(lambda array, layout=layout: CPU.put(array, layout), args)
        assert again(function, *arrays, **options)
        assert again(
            function, *arrays, **options, out=CPU.put(function(*arrays, **options), layout)
        )


def test_broadcast_views_numbers_and_work_in_place(again):
    x = CPU.put(Draw(0).array(4, 8))
    wide = np.broadcast_to(x[0].copy(), x.shape)
    assert again(pc.add, x, wide) and again(pc.softmax, wide) and again(pc.mul, x, 0.5)
    assert again(pc.add, x, wide, out=x) and again(pc.relu, x, out=x)


def test_layers(again):
    x, w = CPU.put(Draw(0).array(2, 8, 8)), CPU.put(Draw(1).array(8, 8, 1))
    for layer in (pc.Linear(w[..., 0]), pc.Conv1d(w, activation="relu"), pc.ConvTranspose1d(w)):
        assert again(layer, x) and again(layer, x, x) and again(layer, x, out=x.copy())


def test_an_out_that_overlaps_an_input_does_not(again):
    x = CPU.put(Draw(0).array(8, 8))
    assert not again(pc.matmul, x, x, out=x) and not again(pc.relu, x[1:], out=x[:-1])


@pytest.mark.parametrize("name", ["emulated_cupy", "real_cupy"], ids=["emulated", "gpu"])
def test_cupy_arrays_on_the_current_device(request, again, name):
    gpu = Backend(request.getfixturevalue(name), "float32")
    x, w = gpu.put(Draw(0).array(2, 8, 8)), gpu.put(Draw(1).array(8, 8, 3))
    conv = pc.Conv1d(w, padding=1)
    assert again(pc.add, x, x[0]) and again(pc.relu, x[::-1]) and again(pc.relu, x, out=x)
    assert again(conv, x) and again(conv, x, x, out=x.copy())
    assert not again(conv, x, out=x) and not again(pc.relu, x[:, 1:], out=x[:, :-1])


def test_cupy_arrays_on_another_device_do_not(emulated_cupy, again):
    x = Backend(emulated_cupy, "float32").put(Draw(0).array(8))
    with emulated_cupy.cuda.Device(1):
        assert not again(pc.relu, x)
