"""NaN and infinities spread through plans as they do in PyTorch."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from primitive_cache.graph.analysis import nan_checks
from primitive_cache.torch import optimize, stats
from support.graphs import poison
from support.torches import TwoLines, compare

pytestmark = pytest.mark.filterwarnings("ignore:little or nothing")

MAKERS = {
    "nothing": lambda y: y,
    "powers": lambda y: (big := y.square().square()) - big,
    "product": lambda y: (big := y @ y.T @ y) - big,
    "factor": lambda y: (big := y.abs() * 1e20) - big,
    "quotient": lambda y: y / (y - y),
    "layer norm": lambda y: functional.layer_norm(y, (4,)),
    "rms norm": lambda y: functional.rms_norm(y, (4,)),
    "gelu": functional.gelu,
    "softmax": lambda y: y.softmax(-1),
    "attention": lambda y: functional.scaled_dot_product_attention(*[y[None]] * 3, is_causal=True)[
        0
    ],
}
ENDINGS = {
    "none": lambda y: y,
    "relu": torch.relu,
    "clamp": lambda y: y.clamp(-1, 1),
    "maximum": lambda y: torch.maximum(y, y * 2),
    "pooling": lambda y: functional.max_pool1d(y[None], 2),
}


def assert_alike(fast, model, *inputs):
    with torch.no_grad():
        ours, theirs = fast(*inputs), model(*inputs)
    scale = theirs.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * scale, equal_nan=True)


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_an_odd_value_reaches_what_it_reaches_in_eager(maker, ending):
    make, end = MAKERS[maker], ENDINGS[ending]
    fast = optimize(model := TwoLines(lambda m, x: end(make(m.a(x)))).eval())
    assert_alike(fast, model, torch.randn(5, 4))
    assert stats(fast)["plans"] or maker == "quotient"
    for value, row in itertools.product(
        (torch.nan, torch.inf, -torch.inf, 1e11, -3e19, 1e37), (0, 4)
    ):
        (x := torch.randn(5, 4))[row, 1] = value
        assert_alike(fast, model, x)


@pytest.mark.parametrize("gain", [100, 1e4, 1e9])
def test_an_overflow_deep_in_a_network(gain):
    layers = [m for _ in range(24) for m in (nn.Linear(16, 16), nn.ReLU())]
    compare(
        fast := optimize(model := nn.Sequential(*layers).eval()), model, torch.randn(5, 16), ours=24
    )
    for weight in (*fast.parameters(), *model.parameters()):
        weight.data *= gain
    for scale in (1, 1e8):
        assert_alike(fast, model, torch.randn(5, 16) * scale)
    assert model(torch.randn(5, 16) * 1e8).isnan().any()


def test_a_deep_network_is_checked_at_few_places_and_only_within_its_true_size(monkeypatch):
    layers = [m for _ in range(12) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.MaxPool2d(3, 1, 1))]
    fast, checked, enforce = (
        optimize(model := nn.Sequential(*layers).eval()),
        [],
        nan_checks.enforce,
    )
    monkeypatch.setattr(nan_checks, "enforce", lambda *given: checked.append(1) or enforce(*given))
    compare(fast, model, torch.randn(1, 8, 40, 40), ours=12)
    assert len(checked) == 3
    for side in range(33, 39):
        poison()
        compare(fast, model, torch.randn(1, 8, side, 35), ours=12)


@pytest.mark.parametrize("norm", [nn.LayerNorm(16), nn.GroupNorm(2, 16), nn.RMSNorm(16)])
def test_sums_of_squares_that_overflow(norm):
    fast = optimize(model := nn.Sequential(nn.Linear(16, 16), norm).eval())
    for scale in (1, 1e17, 1e18, 1e19, 1e20, 1e30):
        for _ in range(2):
            assert_alike(fast, model, torch.randn(3, 16, 16) * scale)
    assert stats(fast)["plans"] >= 2


class Blind(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)

    def forward(self, x, mask):
        y = self.a(x)
        return functional.scaled_dot_product_attention(y, y, y, mask)


@pytest.mark.parametrize("length", [3, 200])
def test_a_query_that_sees_no_key(length):
    fast, x = optimize(model := Blind().eval()), torch.randn(1, 2, length, 4)
    mask = torch.ones(length, length).tril(-1) > 0
    compare(fast, model, x, mask, ours="[linear attention]")
    x[0, 0, 0] = torch.nan
    for each in (mask, mask & False):
        assert_alike(fast, model, x, each)
