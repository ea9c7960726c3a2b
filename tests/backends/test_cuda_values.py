"""Results that depend on how the CUDA backend cuts up its work, emulated and on a GPU."""

import re

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.cuda import attention, pooling, rows
from primitive_cache.ops import pooling as pooling_rules
from support import fake_cupy, reference
from support.cases import CASES, Draw, by_numpy, by_torch
from support.devices import LAYOUTS, Backend, each_array

# Now: importing it wakes CuPy's lazy modules, which must not find the stand-in in CuPy's place.
pytest.importorskip("torch")

DATA = {
    "flat": lambda shape: np.full(shape, 0.7),
    "offset": lambda shape: np.random.default_rng(0).normal(1000, 1, shape),
}


@pytest.fixture(params=["emulated", "gpu"])
def cupy(request):
    return request.getfixturevalue("real_cupy" if request.param == "gpu" else "emulated_cupy")


@pytest.fixture(params=DATA)
def make(request):
    return lambda *shape: DATA[request.param](shape).astype(np.float32)


def run(cupy, name, *args, **options):
    return getattr(pc, name)(*each_array(cupy.asarray, args), **options).get()


def assert_close(actual, expected, rtol=1e-5):
    """The promise is 1e-4 at any length. These lengths are moderate, so the bound is tighter."""
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((6_000_001,), None),
        ((3, 8192), 1),
        ((3, 8193), 1),
        ((30, 3, 50, 50), (0, 2, 3)),
        ((1_000_001, 2), 0),
        ((3, 70, 90, 37), (1, 2)),
    ],
)
def test_reductions(cupy, make, shape, dim):
    x = make(*shape)
    assert_close(run(cupy, "sum", x, dim), x.sum(dim, dtype=np.float64))
    assert_close(run(cupy, "mean", x, dim), x.mean(dim, dtype=np.float64))
    assert_close(run(cupy, "max", -x, dim), (-x).max(dim), rtol=0)


def test_partial_sums_of_float16_do_not_overflow(cupy):
    x = np.full((1, 2, 100_001), 1000, np.float16)
    assert (run(cupy, "mean", x, 2) == 1000).all()
    x[..., 50_000:-1] = -1000
    assert (run(cupy, "sum", x, 2) == 1000).all()


POOLS = [
    ("adaptive_avg_pool2d", (1, 2, 600, 800), (2,)),
    ("adaptive_avg_pool3d", (2, 2, 24, 22, 26), (2,)),
    ("adaptive_avg_pool2d", (1, 2, 1001, 999), (2,)),
    ("adaptive_avg_pool1d", (1, 2, 1_000_001), (3,)),
    ("avg_pool1d", (1, 2, 500_001), (200_000, 150_000, 7, True, False)),
    ("avg_pool2d", (1, 1, 601, 703), (600, 50, 1, True)),
    ("avg_pool2d", (1, 1, 601, 703), (600, 50, 1, True, True, -3)),
    ("max_pool2d", (1, 3, 301, 403), (300, 50, 1, 1, True)),
]


@pytest.mark.parametrize(("name", "shape", "args"), POOLS)
def test_large_windows(cupy, make, name, shape, args):
    x = make(*shape)
    assert_close(run(cupy, name, x, *args), by_torch(name, (x.astype(float), *args), {}))


def test_a_box_stays_exact_when_one_thread_sums_it(cupy, monkeypatch):
    """That happens when there are boxes enough to fill the GPU."""
    monkeypatch.setattr(pooling, "_ENOUGH_THREADS", 1)
    x = np.full((1, 1, 4_000_001), 0.7, np.float32)
    assert_close(run(cupy, "adaptive_avg_pool1d", x, 2), 0.7)


@pytest.mark.parametrize("kernel", [3, 21])
@pytest.mark.parametrize("options", [(True, None), (False, None), (True, 5)])
def test_windows_that_hang_over_the_padding(cupy, kernel, options):
    x = np.random.default_rng(0).uniform(1, 2, (2, 3, 26, 29)).astype(np.float32)
    for stride in (2, 3):
        args = kernel, stride, 1, True, *options
        expected = by_torch("avg_pool2d", (x.astype(float), *args), {})
        assert_close(run(cupy, "avg_pool2d", x, *args), expected)


@pytest.mark.parametrize("length", [32_768, 32_769, 2_000_003])
def test_softmax(cupy, length):
    x = np.full((2, length), 0.7, np.float32)
    x[:, 5] = 1, 15  # In the second row, each other term is near the sum's last bit.
    expected = reference.softmax(x.astype(float), 1)
    assert_close(run(cupy, "softmax", x), expected)
    np.testing.assert_allclose(run(cupy, "log_softmax", x), np.log(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("length", [5, 3000, 40_000])
def test_a_nan_or_infinity_spoils_its_whole_row_and_no_other(cupy, name, length):
    x = np.zeros((6, length), np.float32)
    x[0, 0], x[1, -1], x[2, length // 2], x[3], x[4, :-1] = np.nan, np.nan, np.inf, -np.inf, -np.inf
    result = run(cupy, name, x)
    assert np.isnan(result[:4]).all()
    assert_close(result[4:], getattr(reference, name)(x[4:].astype(float), 1))


@pytest.mark.parametrize("length", [7, 768, 32_768, 100_003])
def test_layer_norm_of_offset_and_constant_rows(cupy, length):
    rng = np.random.default_rng(0)
    x = rng.normal([[0], [1000], [-1e6], [0]], 1, (4, length)).astype(np.float32)
    x[3, 0] = 1e4
    weight, bias = rng.uniform(0.5, 1, (2, length)).astype(np.float32)
    expected = reference.layer_norm(x.astype(float), (length,), weight, bias)
    actual = run(cupy, "layer_norm", x, length, weight, bias)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    constant = np.repeat(np.float32([[0.7], [123456.7], [-3e37]]), length, 1)
    assert not run(cupy, "layer_norm", constant, length).any()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "label",
    [
        label
        for label, (_, name, _) in CASES.items()
        if name in ("sum", "mean", "max", "softmax", "log_softmax")
        or re.search("pool|[rsp]_norm|attention", name)
    ],
)
def test_the_ways_for_long_rows_on_random_small_cases(cupy, monkeypatch, label, dtype):
    for module, name, value in (
        (rows, "_PART", 3),
        (rows, "_LONGEST_HELD", 0),
        (attention, "_WIDEST_FUSED", 0),
        (attention, "_MOST_SCORES", 700),
        (attention, "_CAUSAL_ROWS", 5),
        (pooling, "_SMALL_WINDOW", 1),
        (pooling, "_SHORTEST_PART", 2),
        (pooling_rules, "_LARGE_WINDOW", 1),
    ):
        monkeypatch.setattr(module, name, value)
    backend, (draw_case, name, torch_only) = Backend(cupy, dtype), CASES[label]
    for draw in map(Draw, range(3 if cupy is fake_cupy else 10)):
        args, options = draw_case(draw, name)
        expected = (by_torch if torch_only else by_numpy)(name, args, options)
        arrays = each_array(lambda a, d=draw: backend.put(a, d.pick(*LAYOUTS), d.rng), args)
        backend.check(getattr(pc, name)(*arrays, **options), expected)


@pytest.mark.parametrize(
    ("mode", "size", "count"),
    [("nearest", 100_001, 300_003), ("linear", 7, 300_001), ("linear", 1_000_003, 300_001)],
)
def test_resampling_a_long_axis(cupy, mode, size, count):
    x = np.random.default_rng(0).uniform(1, 2, (1, 1, size)).astype(np.float32)
    places = (np.arange(count) + 0.5) * size / count
    between = np.interp(places - 0.5, np.arange(size), x[0, 0])
    expected = x[0, 0, places.astype(int)] if mode == "nearest" else between
    assert_close(run(cupy, "interpolate", x, count, mode=mode)[0, 0], expected)
    assert pc.stats().nbytes < count


def test_float16_products_accumulate_in_float32(cupy):
    """Each half of the sum is beyond float16, and the whole is not."""
    left, right = np.full((2, 4096), 8, np.float16), np.full((4096, 2), 8, np.float16)
    right[2049:] = -8
    assert (run(cupy, "matmul", left, right) == 128).all()


def test_products_ignore_and_keep_the_users_math_mode(cupy):
    cublas, handle = cupy.cuda.cublas, cupy.cuda.device.get_cublas_handle()
    x = np.full((64, 64), 1 + 2**-12, np.float32)
    before = cublas.getMathMode(handle)
    cublas.setMathMode(handle, fake_cupy.TF32_TENSOR_OP_MATH)
    try:
        assert_close(run(cupy, "matmul", x, x), x.astype(float) @ x)
        assert cublas.getMathMode(handle) == fake_cupy.TF32_TENSOR_OP_MATH
    finally:
        cublas.setMathMode(handle, before)


def test_graph_capture_is_refused_on_a_miss_and_on_a_hit(cupy):
    x = cupy.full((4, 4), 1, np.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream() as stream:
        for entries in (0, 1):
            stream.begin_capture()
            with pytest.raises(NotImplementedError, match="CUDA graph capture"):
                pc.softmax(x)
            stream.end_capture()
            assert pc.stats().entries == entries
            assert (pc.softmax(x).get() == 0.25).all()
