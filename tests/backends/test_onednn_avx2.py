"""Deep linear layers and large 1-d filters, which AVX2 runs as inner products. So does CI."""

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.onednn.binding import library
from primitive_cache.caching.context import current
from support import reference
from support.cases import Draw
from support.devices import Backend

CPU = Backend(np, "float32")

pytestmark = [
    pytest.mark.usefixtures("dirty_scratch"),
    pytest.mark.skipif(
        library.load().lanes != 8 or library.load().version >= (3, 4),
        reason="needs oneDNN 3.2 with AVX2 alone",
    ),
]


def kernels():
    plans = [plan for plan, _ in current().slots.values()]
    return [name for plan in plans for name in plan.implementation.split()]


@pytest.mark.parametrize("inputs", [2049, 3072, 5000, 8192])
@pytest.mark.parametrize("rows", [1, 12, 100])
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_deep_layer_runs_in_parts(inputs, rows, is_bare):
    draw = Draw(0)
    x, w = draw.array(rows, inputs), draw.array(130, inputs)
    if is_bare:
        CPU.check(pc.Linear(CPU.put(w.T).T)(CPU.put(x.T).T), x @ w.T)
    else:
        b, residual = draw.array(130), draw.array(rows, 130)
        result = pc.Linear(CPU.put(w), CPU.put(b), activation="relu")(CPU.put(x), CPU.put(residual))
        CPU.check(result, np.maximum(x @ w.T + b + residual, 0))
    assert sum("inner_product" in name for name in kernels()) >= 2


def test_a_depth_without_equal_parts_stays_whole():
    x, w = Draw(0).array(12, 2053), Draw(1).array(128, 2053)
    CPU.check(pc.Linear(CPU.put(w))(CPU.put(x)), x @ w.T)
    assert sum("inner_product" in name for name in kernels()) == 1


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "dilation"),
    [(3, 2, 0, 1), (2, 2, 0, 1), (3, 1, 1, 1), (4, 2, 5, 3), (5, 3, 2, 1)],
)
@pytest.mark.parametrize(("signals", "length"), [(1, 5), (7, 101), (2, 830)])
def test_a_large_filter_runs_on_copied_windows(taps, stride, padding, dilation, signals, length):
    draw, options = Draw(0), (stride, padding, dilation)
    x, w, b = draw.array(signals, 257, length), draw.array(385, 257, taps), draw.array(385)
    product = reference.conv1d(x, w, b, *options, 1)
    residual = draw.array(*product.shape)
    layer = pc.Conv1d(CPU.put(w), CPU.put(b), *options, activation="relu")
    result = layer(CPU.put(x, "channels_last"), CPU.put(residual))
    CPU.check(result, np.maximum(product + residual, 0))
    assert any("inner_product" in name for name in kernels())


@pytest.mark.parametrize(
    ("signals", "length", "stride", "padding"),
    [(2000, 5, 3, 0), (2000, 4, 3, 0), (2000, 5, 2, 0), (1, 4, 10_000, 10_000)],
)
def test_neither_a_batch_nor_padding_swells_a_plan(signals, length, stride, padding):
    x, w = Draw(0).array(signals, 256, length), Draw(1).array(384, 256, 2)
    result = pc.Conv1d(CPU.put(w), None, stride, padding)(CPU.put(x, "channels_last"))
    CPU.check(result, reference.conv1d(x, w, None, stride, padding, 1, 1))
    ((plan, _),) = current().slots.values()
    assert plan.nbytes < 1 << 20 and plan.scratch_bytes < 4 << 20


def test_all_lengths_of_a_filter_share_one_packed_copy():
    draw = Draw(0)
    w = draw.array(384, 256, 3)
    layer, before = pc.Conv1d(CPU.put(w), None, 2, 1), pc.memory().weights.current
    for length in (40, 3, 77, 300, 611):
        x = draw.array(1, 256, length)
        expected, given = reference.conv1d(x, w, None, 2, 1, 1, 1), CPU.put(x, "channels_last")
        CPU.check(layer(given), expected)
        CPU.check(pc.conv1d(given, CPU.put(w), None, 2, 1), expected)
    plans = [plan.implementation for plan, _ in current().slots.values()]
    tiled = [names for names in plans if names.startswith("tile:")]
    assert len(tiled) >= 6 and not any("convolution" in names for names in tiled)
    assert pc.memory().weights.current - before == 4 * w.size
