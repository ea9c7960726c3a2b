"""No convolution lands on oneDNN's reference or SSE4.1 code. CI runs this with AVX2 alone too."""

import itertools

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.onednn.binding import library
from primitive_cache.bench.speed import filters
from primitive_cache.caching.context import current
from support import reference, shared
from support.cases import Draw
from support.devices import Backend

CPU = Backend(np, "float32")


def slow_kernels(problem):
    """Run it from both layouts, with and without a residual, and check the values."""
    draw, window = Draw(0), problem.window
    x, w, b = draw.array(*problem.src), draw.array(*problem.weight), draw.array(problem.dst[1])
    options = window.stride, window.before, window.dilation, problem.groups
    layer = getattr(pc, f"Conv{x.ndim - 2}d")(CPU.put(w), CPU.put(b), *options, activation="relu")
    product = getattr(reference, f"conv{x.ndim - 2}d")(x, w, b, *options)
    residual = draw.array(*product.shape)
    for layout, adds in itertools.product(("plain", "channels_last"), (False, True)):
        result = layer(CPU.put(x, layout), CPU.put(residual, layout) if adds else None)
        CPU.check(result, np.maximum(product + residual * adds, 0))
    steps = {step for plan, _ in current().slots.values() for step in plan.implementation.split()}
    assert any("convolution" in step for step in steps)
    return {step for step in steps if "ref" in step or (step.endswith("sse41") and "conv" in step)}


@pytest.mark.parametrize("name", filters.NETWORKS)
def test_the_layers_of_real_networks(name):
    assert not slow_kernels(filters.problems()[name])


@pytest.mark.parametrize("name", ["1d", "dilated", "regression_padding", "tails"])
def test_benchdnns_shapes(name, cache):
    problems = filters.problems([shared(f"outside/benchdnn/conv_{name}.txt")])
    found = {}
    for text, problem in problems.items():
        cache.clear()
        if np.prod(problem.dst) * np.prod(problem.weight[1:]) < 1e8:
            found[text] = slow_kernels(problem)
    assert len(found) > 5
    assert {text: steps for text, steps in found.items() if steps} == {}


def test_the_tiles_of_a_long_filter_want_one_layout():
    if library.load().version >= (3, 4):
        pytest.skip("this oneDNN runs them on brgconv, which has a layout for each width")
    draw, layouts = Draw(0), set()
    weight = draw.array(96, 48, 128)
    layer = pc.Conv1d(CPU.put(weight), padding=64, groups=2)
    for index, length in enumerate((300, 301, 302, 303, 304, *range(130, 150, 3))):
        x = draw.array(1, 96, length)
        CPU.check(
            layer(CPU.put(x, "channels_last")), reference.conv1d(x, weight, None, 1, 64, 1, 2)
        )
        packing = list(current().slots.values())[-1][0].packing
        layouts |= {one.name for one in getattr(packing, "each", [packing]) if index > 4}
    assert len(layouts) == 1
