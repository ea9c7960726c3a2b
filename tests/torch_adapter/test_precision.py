"""`optimize` in int8 and bfloat16, and `compare`."""

import copy
import gc
import math
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.backends.onednn.binding import library
from primitive_cache.graph.planner import products
from primitive_cache.graph.planner.walk import Walk
from primitive_cache.torch import compare, optimize, stats, summary
from support import python
from support.torches import trained

BOUNDS = {"int8": 0.03, "bfloat16": 0.006}


def error(fast, model, *inputs):
    with torch.inference_mode():
        ours, theirs = fast(*inputs), model(*inputs)
    assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
    return float((ours - theirs).norm() / theirs.norm())


def perceptron():
    layers = (
        nn.Linear(128, 256),
        nn.ReLU(),
        nn.Linear(256, 128),
        nn.LayerNorm(128),
        nn.Linear(128, 3),
    )
    return nn.Sequential(*layers).eval()


class Block(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)

    def forward(self, x, mask):
        for _ in range(3):
            heads = (f(x).unflatten(-1, (4, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
            y = functional.scaled_dot_product_attention(*heads, mask[:, None, None])
            x = self.norm(x + self.out(y.transpose(1, 2).flatten(2)))
        return x


@pytest.mark.parametrize("fuse", [True, False])
def test_large_layers_use_it_and_the_model_stays_float32(precision, fuse):
    fast = optimize(model := perceptron(), precision=precision, fuse=fuse)
    for rows in (7, 300, 45, 45, 45, 1):
        assert (
            1e-4 < error(fast, model, torch.randn(rows, 128)) < BOUNDS[precision] * (1 + (rows < 8))
        )
    assert stats(fast)["precisions"] == {
        precision: ["0.weight", "2.weight"],
        "float32": ["4.weight"],
    }
    assert f"multiplies in {precision} [2]" in summary(fast) and not stats(fast)["fallbacks"]
    torch.testing.assert_close(fast.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_copies_keep_it_and_the_default_never_lowers(precision):
    fast, x = optimize(model := perceptron(), precision=precision), torch.randn(9, 128)
    assert error(copy.deepcopy(fast), fast, x) == 0
    assert error(again := optimize(fast), model, x) < 1e-5 and not stats(again)["precisions"]


def test_a_changed_weight_is_rounded_again(precision):
    fast, x = optimize(model := perceptron(), precision=precision), torch.randn(40, 128)
    error(fast, model, x)
    for each in (fast, model):
        each[2].weight.data[:64] *= -3
    assert 1e-4 < error(fast, model, x) < BOUNDS[precision]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_and_infinity_show(precision, value):
    x = torch.randn(5, 128)
    x[3, 5] = value
    for model in (perceptron(), nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).eval()):
        with torch.inference_mode():
            result = optimize(model, precision=precision)(x)
        assert result.isfinite().any(1).tolist() == [True, True, True, False, True]


@pytest.mark.parametrize("skips", [True, False])
def test_in_int8_a_sequence_gives_the_same_bits_in_any_batch_at_any_time(skips):
    fast = optimize(model := Block().eval(), precision="int8", skip_padding=skips)
    lengths, x = torch.tensor([13, 40, 5, 21]), torch.randn(4, 40, 128)
    mask = torch.arange(40) < lengths[:, None]
    with torch.inference_mode():
        whole = fast(x, mask)
        assert stats(fast)["unpadded_plans"] == 1
        assert 1e-4 < (whole - model(x, mask))[mask].std() < BOUNDS["int8"]
        for _ in range(4):
            assert torch.equal(fast(x[2:, :21].clone(), mask[2:, :21].clone())[0, :5], whole[2, :5])
            for at, n in enumerate(lengths):
                alone = fast(x[at : at + 1, :n].clone(), mask[at : at + 1, :n].clone())
                assert torch.equal(alone[0], whole[at, :n])
    assert not stats(fast)["fallbacks"]


@pytest.mark.parametrize("skips", [True, False])
def test_layers_that_skip_padding_stay_apart(precision, skips):
    fast = optimize(model := Block().eval(), precision=precision, skip_padding=skips)
    x, mask = torch.randn(2, 40, 128), torch.arange(40) < torch.tensor([[13], [40]])
    with torch.inference_mode():
        assert 1e-4 < (fast(x, mask) - model(x, mask))[mask].std() < BOUNDS[precision]
    is_apart = skips or precision == "int8"
    assert stats(fast)["unpadded_plans"] == is_apart
    assert ("3 linear layers with one input" not in summary(fast)) == is_apart


def test_layers_too_small_for_it_are_joined_as_in_float32(precision):
    fast = optimize(model := Block(32).eval(), precision=precision, skip_padding=True)
    x, mask = torch.randn(2, 40, 32), torch.arange(40) < torch.tensor([[13], [40]])
    with torch.inference_mode():
        torch.testing.assert_close(fast(x, mask)[mask], model(x, mask)[mask], rtol=0, atol=1e-4)
    assert stats(fast)["unpadded_plans"] and "3 linear layers with one input" in summary(fast)


class Branches(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.between = nn.Linear(width, 130), nn.Linear(130, 130)
        self.last = nn.Linear(width, 130)

    def forward(self, x):
        return self.between(self.first(x).relu()), self.last(x), self.first(x + 1)


@pytest.mark.parametrize("width", [64, 75])
def test_an_input_is_rounded_once_for_all_its_layers(width, monkeypatch):
    model, described, shared = Branches(width).eval(), products._described_linear, set()

    def noting(*arguments):
        if (linear := described(*arguments)).widths:
            shared.add(linear.weight.shape)
        return linear

    monkeypatch.setattr(products, "_described_linear", noting)
    fast, layers = (optimize(model, precision="int8", fuse=fuse) for fuse in (True, False))
    for rows in (9, 301, 1, 47, 47, 47, 1500):
        x = torch.randn(2, rows, width)
        with torch.inference_mode():
            for ours, alone, exact in zip(fast(x), layers(x), model(x), strict=True):
                assert torch.equal(ours, alone)
                assert 1e-4 < (ours - exact).norm() / exact.norm() < BOUNDS["int8"]
    assert shared == {(130, width)} and not stats(fast)["fallbacks"]


def test_a_strided_input_is_copied_once_for_all_its_layers(monkeypatch):
    copy, copied = Walk.copy, []
    monkeypatch.setattr(Walk, "copy", lambda a, x, *rest: copied.append(x) or copy(a, x, *rest))
    model, x = Branches(64).eval(), torch.randn(2, 64, 9).mT
    with torch.inference_mode():
        for ours, exact in zip(optimize(model, precision="int8")(x), model(x), strict=True):
            assert 1e-4 < (ours - exact).norm() / exact.norm() < BOUNDS["int8"]
    assert sum(tensor.slot == copied[0].slot for tensor in copied) == 1


class Maps(nn.Module):
    def __init__(self, rank):
        super().__init__()
        kinds = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "BatchNorm"))
        plain, transposed, norm = kinds
        self.first, self.depthwise = (
            plain(3, 72, 3, padding=1),
            plain(72, 72, 3, padding=1, groups=72),
        )
        self.wide, self.norm, self.point = plain(72, 72, 3, padding=1), norm(72), plain(72, 40, 1)
        self.down, self.up = plain(40, 34, 4, 2, 1, groups=2), transposed(34, 33, 4, 2, 1)

    def forward(self, x):
        x = self.first(x)
        x = self.depthwise((self.norm(self.wide(x)) + x).relu())
        return self.up(functional.gelu(self.down(self.point(x))))


@pytest.mark.parametrize(
    ("rank", "fuse"), [(1, True), (2, True), (3, True), (1, False), (2, False)]
)
def test_wide_convolutions_use_bfloat16_and_never_int8(precision, rank, fuse):
    fast = optimize(model := trained(Maps(rank)), precision=precision, fuse=fuse)
    for side in (9, 4, 13, 2, 300 if rank == 1 else 10):
        found = error(fast, model, torch.randn(2, 3, *range(side, side + rank)))
        assert found < 1e-5 if precision == "int8" else 1e-4 < found < BOUNDS[precision]
    lowered = stats(fast)["precisions"].get(precision, [])
    wide = ["wide.weight", "point.weight", "down.weight", "up.weight"]
    assert lowered == wide * (precision == "bfloat16") and not stats(fast)["fallbacks"]


def test_frozen_weights_leave_only_their_small_copies():
    model = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)).eval()
    gc.collect()
    before = pc.memory().weights.current
    fast = optimize(model, precision="int8", freeze=True)
    for rows in (2, 90, 33):
        assert error(fast, model, torch.randn(rows, 1024)) < BOUNDS["int8"]
    assert 2 << 20 <= pc.memory().weights.current - before < 2.1 * 2**20


def test_the_warnings_name_the_option():
    fast = optimize(perceptron())
    with pytest.warns(match="precision='bfloat16'"), torch.no_grad(), torch.autocast("cpu"):
        fast(torch.randn(2, 128))
    with pytest.warns(RuntimeWarning, match="needs float32 weights"):
        optimize(perceptron().bfloat16(), precision="int8")
    with pytest.raises(ValueError, match="'bfloat16' or 'int8', not torch"):
        optimize(perceptron(), precision=torch.int8)


def test_the_warning_for_a_quantized_model_names_it_too():
    quantization = pytest.importorskip("torch.ao.quantization")
    with warnings.catch_warnings(action="ignore"):
        quantized = quantization.quantize_dynamic(perceptron())
    with pytest.warns(RuntimeWarning, match=r"quantized.*precision='int8'") as caught:
        optimize(quantized, inplace=True)
    assert len([w for w in caught if w.category is RuntimeWarning]) == 1


def test_a_cpu_without_bfloat16_warns_once_and_stays_exact():
    code = """
        import torch
        from primitive_cache.torch import optimize
        model, x = torch.nn.Linear(256, 256).eval(), torch.randn(3, 256)
        with torch.no_grad():
            torch.testing.assert_close(optimize(model, precision="bfloat16")(x), model(x))
    """
    errors = python(code, ONEDNN_MAX_CPU_ISA="AVX2", PYTHONWARNINGS="always").stderr
    assert errors.count("faster only with AVX512-BF16") == 1


def test_compare_gives_the_errors_that_a_user_would_compute():
    fast, x = optimize(model := perceptron(), precision="int8"), torch.randn(50, 128)
    found = compare(model, fast, iter([x[:20], (x[20:30],), {"input": x[30:]}]))
    with torch.no_grad():
        ours, theirs = (m(x).double() for m in (fast, model))
    cosines, parts = torch.cosine_similarity(ours, theirs), [20, 10, 20]
    pairs = zip((ours - theirs).split(parts), theirs.split(parts), strict=True)
    largest = max(float(difference.abs().max() / y.abs().max()) for difference, y in pairs)
    assert found[:2] == (3, pytest.approx(largest, rel=1e-2)) and found.speedup > 0
    assert found[2:4] == pytest.approx((float(cosines.mean()), float(cosines.min())), abs=1e-6)
    assert f"mean {found.mean_cosine:.5f}" in str(found)
    arrays = compare(model, fast, [20], run=lambda m, count: {"y": [m(x[:count]).numpy()]})
    assert arrays.least_cosine == pytest.approx(float(cosines[:20].min()), abs=1e-6)


def test_compare_passes_over_skipped_padding_but_not_over_nan():
    fast = optimize(model := Block().eval(), skip_padding=True)
    request = torch.randn(2, 6, 128), torch.arange(6) < torch.tensor([[6], [2]])
    assert compare(model, fast, [request]).largest_error < 1e-5
    fast.norm.bias.data[0] = math.nan
    assert math.isnan(compare(model, fast, [request]).largest_error)


def test_compare_names_what_is_wrong_with_a_call():
    fast, x = optimize(model := perceptron(), fuse=False), torch.randn(2, 128)
    for arguments, message in [
        ((fast, fast, [x]), "the same one"),
        ((fast, model, [x]), "the original first"),
        ((model, fast, x), "a list"),
        ((model, fast, []), "a list"),
        ((model, fast, [x], lambda m, x: m(x).argmax()), "no floating-point"),
        ((perceptron().train(), fast, [x]), "training mode"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(*arguments)


@pytest.mark.parametrize("seed", range(30))
def test_any_convolution_in_bfloat16_equals_float64_on_rounded_numbers(seed):
    if "bfloat16" not in library.load().precisions:
        pytest.skip("this CPU gains nothing from bfloat16")
    draw, rank, is_transposed = random.Random(seed), 1 + seed % 2, seed % 3 == 0
    groups, kernel = draw.choice([1, 1, 2]), draw.choice([1, 2, 3, 5])
    channels = [groups * draw.choice([64, 65, 72, 96]) for _ in range(2)]
    stride, dilation = draw.choice([1, 1, 2, 3]), draw.choice([1, 1, 2])
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    padding = draw.randint(0, dilation * (kernel - 1) // 2)
    model = kind(*channels, kernel, stride, padding, groups=groups, dilation=dilation).eval()
    model.weight.data = model.weight.data.bfloat16().float()
    fast, model = optimize(model, precision="bfloat16"), model.double()
    for _ in range(3):
        least = 1 if is_transposed else dilation * (kernel - 1) + 1 - 2 * padding
        sides = [least + draw.choice([0, 1, 7, 40]) for _ in range(rank)]
        x = torch.randn(draw.randint(1, 2), channels[0], *sides)
        with torch.no_grad():
            exact = model(x.bfloat16().double()).float()
            torch.testing.assert_close(fast(x), exact, rtol=1e-5, atol=1e-5)
    assert stats(fast)["single_layers"] == 3
