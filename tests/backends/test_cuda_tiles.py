"""The float16 kernels on tensor cores, at sizes that take several tiles. Emulated and on a GPU."""

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.cuda import attention
from primitive_cache.caching.context import current
from support import reference
from support.cases import Draw
from support.devices import Backend

torch = pytest.importorskip("torch")
attend = pc.scaled_dot_product_attention


@pytest.fixture(params=["emulated", "gpu"])
def gpu(request):
    name = "real_cupy" if request.param == "gpu" else "emulated_cupy"
    cupy = request.getfixturevalue(name)
    if int(cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("these kernels need sm_80")
    return Backend(cupy, "float16")


def kernels():
    return {name for plan, _ in current().slots.values() for name in plan.implementation.split()}


@pytest.mark.parametrize("layout", ["channels_last", "shifted"])
@pytest.mark.parametrize(
    ("maps", "filters", "stride", "padding", "dilation", "groups"),
    [
        ((2, 24, 11, 13), (72, 24, 3, 3), 1, 1, 1, 1),
        ((1, 3, 27, 25), (20, 3, 7, 7), 2, 3, 1, 1),
        ((1, 26, 9, 20), (18, 13, 2, 3), (1, 2), (0, 2), (3, 1), 2),
        ((3, 272, 50), (16, 136, 2), 1, 0, 5, 2),
        ((2, 1, 300), (8, 1, 3), 2, 1, 1, 1),
        ((2, 8, 5, 4, 6), (8, 8, 3, 2, 3), 1, 1, 1, 1),
        ((1, 8, 3, 3), (8, 8, 3, 3), 70_000, 70_000, 1, 1),
        ((1, 8, 3, 3), (8, 8, 3, 3), 1, 70_000, 70_000, 1),
    ],
)
def test_convolution(gpu, layout, maps, filters, stride, padding, dilation, groups):
    d, rank = Draw(0), len(maps) - 2
    x, weight, bias = d.array(*maps), d.array(*filters) / 8, d.array(filters[0])
    if dilation == 70_000:  # Only the middle tap meets the maps.
        theirs = weight[..., 1:2, 1:2], bias, 1, 0, 1, 1
    else:
        theirs = weight, bias, stride, padding, dilation, groups
    tensors = (torch.from_numpy(v) if isinstance(v, np.ndarray) else v for v in (x, *theirs))
    expected = getattr(torch, f"conv{rank}d")(*tensors).numpy()
    residual = d.array(*expected.shape)
    layer = getattr(pc, f"Conv{rank}d")(
        gpu.put(weight), gpu.put(bias), stride, padding, dilation, groups, activation="relu"
    )
    if layout == "shifted":  # Still with the channels last, so that nothing copies it.
        order = 0, *range(2, x.ndim), 1
        array = gpu.put(x.transpose(order), layout).transpose(*np.argsort(order).tolist())
    else:
        array = gpu.put(x, layout)
    gpu.check(layer(array, gpu.put(residual, layout)), np.maximum(expected + residual, 0))
    assert "convolve" in kernels() and "cublas" not in kernels()


@pytest.mark.parametrize("kind", ["none", "causal", "boolean", "added"])
@pytest.mark.parametrize(
    ("rows", "keys", "depth", "width", "layout"),
    [
        (150, 140, 64, 64, "plain"),
        (70, 130, 128, 40, "plain"),
        (1, 65, 24, 48, "plain"),
        (130, 64, 16, 16, "shifted"),
        (20, 70, 19, 35, "cropped"),
    ],
)
def test_attention(gpu, monkeypatch, kind, rows, keys, depth, width, layout):
    monkeypatch.setattr(attention, "_ENOUGH_BLOCKS", 1)
    d = Draw(0)
    q, k, v = d.array(2, rows, depth), d.array(1, keys, depth), d.array(1, keys, width)
    added = d.array(2, rows, keys)
    added[1, -1] = added[0, 0, :-1] = -np.inf
    mask = {"boolean": added > 0, "added": added}.get(kind)
    options = {"is_causal": kind == "causal", "enable_gqa": True}
    arrays = [a if a is None else gpu.put(a, layout) for a in (q, k, v, mask)]
    expected = reference.scaled_dot_product_attention(q, k, v, mask, **options)
    gpu.check(attend(*arrays, **options), expected)
    assert kernels() == {"attend"}


@pytest.mark.parametrize("column", [0, 70])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_nan_or_infinite_spoils_its_row_alone(gpu, column, value):
    x, mask = Draw(0).array(1, 80, 16), np.zeros((80, 80))
    expected = reference.scaled_dot_product_attention(x, x, x)
    mask[3], mask[3, column], expected[0, 3] = -np.inf, value, np.nan
    gpu.check(attend(*map(gpu.put, (x, x, x, mask))), expected)
    assert kernels() == {"attend"}


def test_an_older_device_uses_cublas(emulated_cupy, monkeypatch):
    monkeypatch.setattr(emulated_cupy.Device, "compute_capability", "75")
    gpu, x, w = Backend(emulated_cupy, "float16"), Draw(0).array(2, 8, 9), Draw(1).array(4, 8, 3)
    gpu.check(pc.conv1d(gpu.put(x), gpu.put(w)), reference.conv1d(x, w))
    gpu.check(attend(*[gpu.put(x)] * 3), reference.scaled_dot_product_attention(x, x, x))
    assert not kernels() & {"attend", "convolve"}
