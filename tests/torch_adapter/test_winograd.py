"""3x3 convolutions by Winograd's method, beside PyTorch's in float64."""

import copy
import gc
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.bench.speed.models import ResNet
from primitive_cache.caching.context import current
from primitive_cache.graph.planner import patches
from primitive_cache.torch import optimize, stats, summary
from support.graphs import part_kinds, plans, poison
from support.torches import compare, trained


def kinds():
    return set(part_kinds())


@pytest.fixture
def _at_any_size(monkeypatch):
    monkeypatch.setattr(patches, "pays", lambda *given: True)
    monkeypatch.setattr(patches, "_REGION_BYTES", 0)
    monkeypatch.setattr(patches, "_FEWEST_PATCHES", 100)


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize(
    ("inputs", "outputs", "padding"),
    [(64, 66, 1), (67, 64, 0), (130, 128, (0, 1)), (256, 250, (1, 0)), (260, 256, 1)],
)
def test_every_size_is_as_close_as_documented(inputs, outputs, padding):
    model = nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=padding)).eval()
    fast, exact = optimize(model), copy.deepcopy(model).double()
    longest = 70 if inputs < 100 else 40
    sides = st.integers(3, longest) | st.integers(3, 9)

    @given(st.sampled_from([2, 3, 5]), sides, sides)
    def check(count, height, width):
        pc.set_default(pc.PrimitiveCache())
        x = torch.randn(count, inputs, max(height, 4), max(width, 4))
        with torch.no_grad():
            expected = exact(x.double())
            for _ in range(2):
                poison()
                assert (fast(x) - expected).abs().max() < 1e-5 * expected.abs().max()
        assert "PointProducts" in kinds() and "_described" not in kinds()

    check()


class Blocks(nn.Module):
    """Residuals that may be overwritten, and others: an input, one read later, and a viewed one."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(64, 64, 3, padding=1) for _ in range(7))
        self.norm, self.thin = nn.BatchNorm2d(64), nn.Conv2d(64, 64, 1)

    def forward(self, x):
        a, b, c, d, e, f, g = self.convs
        first = (self.norm(a(self.thin(x))) + x).relu()
        second = functional.silu(b(first) + first)
        view = second[:, :5]
        third = d(c(second)) + second
        pooled = functional.max_pool2d(third, 5, 1, 2)
        fourth = f(e(third)) + pooled
        return g(fourth) + first, view * 2


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [(2, 2), (13, 70), (45, 38)])
def test_a_residual_is_overwritten_only_when_nothing_reads_it(layout, size):
    fast = optimize(model := trained(Blocks()))
    for _ in range(2):
        compare(fast, model, torch.randn(2, 64, *size).contiguous(memory_format=layout), ours=8)
    assert "PointProducts" in kinds()


class Pooled(nn.Module):
    """The pooling leaves -inf past the true size, further out than the filter reaches."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(64, 64, 3, padding=1) for _ in range(3))

    def forward(self, x):
        first, second, third = self.convs
        y = first(x)
        pooled = functional.max_pool2d(y, 7, 1, 3)
        return second(y) + third(pooled)


def test_a_buckets_border_stays_out_of_the_patches():
    fast, draw = optimize(model := Pooled().eval()), random.Random(0).randint
    for _ in range(20):
        poison()
        compare(fast, model, torch.randn(1, 64, draw(25, 48), draw(25, 48)), ours=3)
    assert "PointProducts" in kinds()
    assert len({plan.bound.schedule for plan in plans()}) <= 5


def test_resnet_needs_only_a_few_primitives_for_its_transforms():
    fast = optimize(model := trained(ResNet(18)))
    for size in ((72, 84), (150, 97), (131, 66), (90, 200)):
        compare(fast, model, torch.randn(1, 3, *size) / 100, ours=21)
    gemms = [key for _, key in current().parts.by_key if type(key) is tuple and key[0] == "gemm"]
    assert 0 < len(gemms) <= 12 and "PointProducts" in kinds()


def wide():
    return nn.Sequential(nn.Conv2d(64, 64, 3, padding=1)).eval()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_infinity_reach_no_further_than_the_filter(value):
    fast, x = optimize(model := wide()), torch.randn(1, 64, 20, 20)
    x[0, 0, 6, 6] = value
    compare(fast, model, x, ours=0)
    assert "a value is NaN" in summary(fast)


@pytest.mark.parametrize(
    ("freeze", "side", "copies"), [(False, 20, 4), (False, 4, 1), (True, 20, 1)]
)
def test_weights_grow_only_where_it_pays_and_never_when_frozen(freeze, side, copies):
    gc.collect()
    before, model = pc.memory().weights.current, wide()
    compare(fast := optimize(model, freeze=freeze), model, torch.randn(1, 64, side, side), ours=1)
    packed = pc.memory().weights.current - before
    assert packed == pytest.approx(copies * fast[0].weight.nbytes, rel=0.01)


@pytest.mark.parametrize("outlier", [250, -1e3, 1e6, 1e15])
def test_an_outlier_does_not_reach_its_neighbours(outlier):
    fast, x = optimize(model := wide().append(nn.Tanh())), torch.randn(1, 64, 20, 20)
    compare(fast, model, x, ours=1)
    x[0, 0, 6, 6] = outlier
    compare(fast, model, x, ours=1)
    assert "PointProducts" in kinds() and ("_described_in_blocks" in kinds()) == (outlier != 250)


@pytest.mark.parametrize("shape", [(1, 64, 1, 2000), (1, 64, 4, 1000), (400, 64, 2, 2)])
def test_thin_maps_do_without(shape):
    compare(optimize(model := wide()), model, torch.randn(shape), ours=1)
    assert "_described" in kinds() and "PointProducts" not in kinds()


def test_a_model_of_mostly_other_convolutions_keeps_its_blocked_maps():
    layers = nn.Conv2d(256, 64, 1), nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 256, 1)
    model = nn.Sequential(*layers).eval()
    compare(optimize(model), model, torch.randn(1, 256, 20, 20), ours=3)
    assert "_described_in_blocks" in kinds() and not {"_described", "PointProducts"} & kinds()


def with_a_hole():
    x = torch.rand(1, 64, 40, 40) * 255
    x[..., 9:30, 11:33] = 0
    return x


class Unbiased(nn.Sequential):
    def forward(self, x):
        return self[0](x) - self[0].bias[:, None, None]


def without_bias(model):
    model[0].bias = None
    return model


@pytest.mark.parametrize(
    "prepare",
    [
        without_bias,
        lambda m: without_bias(m).append(nn.BatchNorm2d(64).eval()),
        lambda m: (m[0].bias.data[5].zero_(), m)[1],
        lambda m: Unbiased(m[0]).eval(),
    ],
)
def test_a_patch_of_zeros_gives_exact_zeros(prepare):
    fast, x = optimize(model := prepare(wide())), with_a_hole()
    with torch.no_grad():
        assert torch.equal(
            fast(x)[..., 10:29, 12:32] == 0, zeros := model(x)[..., 10:29, 12:32] == 0
        )
    assert zeros.any() and stats(fast)["plans"] == 1 and "Winograd" not in summary(fast)


class Deciding(nn.Sequential):
    def forward(self, x):
        return self.decide(self[0](x).relu())


@pytest.mark.parametrize(
    "decide",
    [
        lambda y: functional.max_unpool2d(*functional.max_pool2d(y, 2, return_indices=True), 2),
        lambda y: y * (y == functional.max_pool2d(y, 3, 1, 1)),
        lambda y: (y[..., 1:] - y[..., :-1]).sign(),
    ],
)
def test_ties_in_a_flat_region_stay_ties(decide):
    (model := Deciding(*wide()).eval()).decide, x = decide, torch.full((1, 64, 40, 40), 0.5)
    with torch.no_grad():
        ours, theirs = ((fast := optimize(model))(x), model(x))
    torch.testing.assert_close(ours[..., 4:-4, 4:-4], theirs[..., 4:-4, 4:-4])
    assert stats(fast)["plans"] and not stats(fast)["winograd_plans"]


def test_the_method_follows_the_bias_and_the_summary_says_so():
    fast, x = optimize(wide()), with_a_hole()
    with torch.no_grad():
        for bias, count in ((0.1, 1), (0, 1), (-0.2, 2)):
            fast[0].bias.data.fill_(bias)
            assert bool(fast(x)[..., 10:29, 12:32].any()) == bool(bias)
            assert f"used Winograd's method in {count} plan" in summary(fast)


def test_an_update_reaches_the_transformed_weights():
    fast, x = optimize(model := wide()), torch.randn(1, 64, 20, 20)
    for _ in range(2):
        compare(fast, model, x, ours=1)
        for each in (fast, model):
            each[0].weight.detach().mul_(-2)
    assert "PointProducts" in kinds()
