"""Sums of any length stay within 1e-4 of float64 on the CPU, on flat data too."""

import re

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.lookup import BACKENDS
from primitive_cache.backends.onednn.lowering import normalization, pooling, quirks, reduction
from primitive_cache.caching.context import current
from primitive_cache.ir.dtypes import numpy_dtype
from primitive_cache.ops import pooling as pooling_rules
from support import python, reference
from support.cases import CASES, Draw, by_numpy, by_torch
from support.devices import LAYOUTS, Backend, each_array

DATA = {
    "flat": lambda shape: np.full(shape, 0.7),
    "large and flat": lambda shape: np.full(shape, 123456.7),
    "two values": lambda shape: np.resize([0.7, 0.1, 0.1], shape),
    "offset": lambda shape: np.random.default_rng(0).normal(1000, 1, shape),
}


@pytest.fixture(params=DATA)
def make(request):
    return lambda *shape: DATA[request.param](shape).astype(np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((3_000_001,), None),
        ((3, 4096), 1),
        ((3, 4097), 1),
        ((2, 70_001), 1),
        ((1024, 5), 0),
        ((300_007, 3), 0),
        ((2, 65_537, 2), 1),
        ((300, 3, 50, 50), (0, 2, 3)),
        ((2, 3) * 8, tuple(range(1, 16, 2))),
    ],
)
def test_sum_and_mean(make, shape, dim):
    x = make(*shape)
    assert_close(pc.sum(x, dim), x.sum(dim, dtype=np.float64))
    assert_close(pc.mean(x, dim), x.mean(dim, dtype=np.float64))


def test_bias_gradients(make):
    grad = make(400_000, 2)
    only_bias = {"output_mask": (False, False, True)}
    expected = grad.sum(0, dtype=np.float64)
    assert_close(pc.linear_backward(grad, grad, grad[:2], **only_bias)[2], expected)
    maps = grad.reshape(4, 100_000, 2).transpose(0, 2, 1)
    assert_close(pc.conv_backward(maps, maps, make(2, 2, 1), **only_bias)[2], expected)


@pytest.mark.parametrize(
    ("name", "shape", "args"),
    [
        ("adaptive_avg_pool2d", (1, 1, 1080, 1920), (1,)),
        ("adaptive_avg_pool2d", (1, 3, 500, 700), (2,)),
        ("adaptive_avg_pool2d", (1, 2, 1001, 999), (2,)),
        ("adaptive_avg_pool1d", (1, 2, 1_000_001), (3,)),
        ("avg_pool1d", (1, 2, 500_001), (200_000, 150_000, 7, True, False)),
        ("avg_pool1d", (1, 1, 60_000), (50_001, 101, 99)),
        ("avg_pool1d", (1, 1, 60_000), (50_001, 101, 99, True, True, 3)),
        ("avg_pool2d", (1, 1, 601, 703), (600, 50, 1, True)),
        ("avg_pool3d", (1, 2, 70, 70, 70), (64, 5)),
    ],
)
def test_average_pooling(make, name, shape, args):
    torch = pytest.importorskip("torch")
    x = make(*shape)
    wide = torch.tensor(x, dtype=torch.float64)
    if len(args) == 6:  # PyTorch has no divisor in one dimension.
        kernel, stride, padding, *rest = args
        expected = torch.nn.functional.avg_pool2d(
            wide[..., None], (kernel, 1), (stride, 1), (padding, 0), *rest
        )[..., 0]
    else:
        expected = getattr(torch.nn.functional, name)(wide, *args)
    assert_close(getattr(pc, name)(x, *args), expected)


@pytest.mark.parametrize("length", [8192, 16_384, 16_385, 1_000_003])
def test_softmax(length):
    x = np.full((3, length), 0.7, np.float32)
    x[:, 0] = 1, 15, 17.34  # In the last rows, each other term is about the sum's last bit.
    expected = reference.softmax(x.astype(np.float64), 1)
    assert_close(pc.softmax(x), expected)
    np.testing.assert_allclose(pc.log_softmax(x), np.log(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize("length", [7, 384, 768, 4096, 16_384, 16_385, 500_001])
def test_layer_norm(make, length):
    rng = np.random.default_rng(0)
    x, (weight, bias) = make(3, length), rng.uniform(0.5, 1, (2, length)).astype(np.float32)
    x[0] = rng.normal(0, 1, length)
    for given in (x, -x, np.asfortranarray(x)):
        expected = reference.layer_norm(given.astype(np.float64), (length,), weight, bias)
        np.testing.assert_allclose(pc.layer_norm(given, length, weight, bias), expected, atol=1e-4)


def test_layer_norm_of_a_long_row_that_is_flat_but_for_one_bit():
    x = np.full((1, 1_000_000), 9082123.4, np.float32)
    x[0, 1] += 1
    np.testing.assert_allclose(pc.layer_norm(x, x.size)[0, 2:], -0.000302, atol=1e-5)


@pytest.mark.parametrize("length", [768, 16_384, 500_001])
def test_rms_norm(make, length):
    x = make(3, length)
    assert_close(pc.rms_norm(x, length), reference.rms_norm(x.astype(np.float64), (length,)))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["row-major", "channels-last"])
@pytest.mark.parametrize("length", [7, 1000, 200_001])
def test_group_norm(make, length, order):
    x = make(2, 6, length).transpose(order).copy().transpose(order)
    x[0, :3] = np.random.default_rng(0).normal(0, 1, (3, length))
    expected = reference.group_norm(x.astype(np.float64), 2)
    np.testing.assert_allclose(pc.group_norm(x, 2), expected, atol=1e-4)


@pytest.mark.parametrize("rows", [9, 90])
def test_only_flat_rows_pay_for_a_second_normalization(rows):
    log = python(
        f"""
        x = rand({rows}, 768) + 0.5
        for value in (0, 77.7):
            x[3] = value
            assert not pc.layer_norm(x, 768)[3].any()
        """,
        ONEDNN_VERBOSE="1",
    ).stdout
    kinds = re.findall(r"exec,cpu,(\w+)", log)
    assert kinds == ["layer_normalization"] * 2 + ["binary", "layer_normalization"]


def test_only_a_softmax_that_drifted_is_scaled_again():
    log = python(
        """
        x = rand(3, 50_257)
        pc.softmax(x)
        x[1] = 0.7
        x[1, 0] = 17.34
        pc.softmax(x)
        """,
        ONEDNN_VERBOSE="1",
    ).stdout
    assert re.findall(r"exec,cpu,(softmax|binary)", log) == ["softmax", "softmax", "binary"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_long_sum_lands_on_reference_code(dtype):
    if dtype not in BACKENDS["cpu"].dtypes():
        pytest.skip(f"this CPU has no {dtype}")
    for shape in ((70_001,), (3, 4097), (1025, 1), (5, 1031, 7), (2, 3, 300, 257), (9000, 2)):
        for dim in (None, *range(len(shape))):
            pc.sum(np.ones(shape, numpy_dtype(dtype)), dim)
    names = [plan.implementation for plan, _ in current().slots.values()]
    assert sum("matmul" in name for name in names) >= 8
    assert not [name for name in names if "matmul,ref" in name]


SUMS = [label for label in CASES if re.search("pool|sum|mean|softmax|[rsp]_norm|area", label)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("label", SUMS)
def test_the_ways_for_long_sums_on_random_small_cases(monkeypatch, request, label, dtype):
    if dtype not in BACKENDS["cpu"].dtypes():
        pytest.skip(f"this CPU has no {dtype}")
    for module, name, value in (
        (reduction, "MOST_TERMS", 3),
        (reduction, "_LONGEST_ROW", 3),
        (reduction, "_FOLDED_TERMS", 3),
        (pooling, "MOST_TERMS", 1),
        (pooling, "_MOST_OVERLAP", 1),
        (quirks, "WIDEST_EDGE", 0),
        (quirks, "_MOST_EDGE_TAPS", -1),
        (pooling_rules, "_LARGE_WINDOW", 1),
        (normalization, "_LONGEST_ROW", 2),
    ):
        monkeypatch.setattr(module, name, value)
    cpu, (draw_case, name, torch_only) = Backend(np, numpy_dtype(dtype)), CASES[label]
    for draw in map(Draw, range(request.config.getoption("rounds"))):
        args, options = draw_case(draw, name)
        expected = (by_torch if torch_only else by_numpy)(name, args, options)
        arrays = each_array(lambda a, draw=draw: cpu.put(a, draw.pick(*LAYOUTS), draw.rng), args)
        cpu.check(getattr(pc, name)(*arrays, **options), expected)
