"""The kernels that leak before oneDNN 3.4 serve fixed shapes, within an allowance."""

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.onednn.binding.library import load
from primitive_cache.backends.onednn.lowering import leaks
from primitive_cache.caching.context import current
from support.streams import channels_last

pytestmark = pytest.mark.skipif(load().version >= (3, 4), reason="this oneDNN does not leak")


@pytest.fixture(autouse=True)
def whole_allowance(monkeypatch):
    monkeypatch.setattr(leaks, "_sizes", {})
    monkeypatch.setattr(leaks, "_spent", {})


def has_leaked(layer, *shape):
    current().clear()
    assert layer(channels_last(shape)[0])[0, 0, 1, 1] == 9 * shape[1]
    ((plan, _),) = current().slots.values()
    return "brgconv" in plan.implementation


def conv(inputs=16, outputs=16):
    return pc.Conv2d(np.ones((outputs, inputs, 3, 3), np.float32), padding=1)


def test_a_filter_has_them_for_its_first_four_sizes_only():
    sizes = 8, 9, 10, 11, 12, 13, 8
    assert [has_leaked(conv(), 1, 16, 8, n) for n in sizes] == [True] * 4 + [False] * 2 + [True]


def test_all_filters_together_stay_within_the_allowance(monkeypatch):
    monkeypatch.setattr(leaks, "_MOST_BYTES", 1 << 20)
    leaked = [has_leaked(conv(16, 16 + n), 1, 16, 8, 8) for n in range(30)]
    assert leaked == sorted(leaked, reverse=True) and 4 < sum(leaked) < 20
    assert has_leaked(conv(), 1, 16, 8, 8)


def test_a_layer_keeps_their_layout_only_while_it_is_in_use():
    layer = conv(64, 64)
    for size in range(8, 16):
        has_leaked(layer, 1, 64, 8, size)
    assert len(layer._weights.packed) == 1
    for size in (8, 15, 8, 15):
        has_leaked(layer, 1, 64, 8, size)
    assert len(layer._weights.packed) == 2
