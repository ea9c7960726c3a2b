"""Which graphs compute gradients, though their call runs without."""

import pytest
import torch

from primitive_cache.torch import optimize, summary
from support.torches import TwoLines, assert_same, compare


@pytest.mark.parametrize(
    "use", ["float()", "to(x.dtype)", "type_as(x)", "contiguous()", "view(2, 2).mul_(2).sum()"]
)
def test_a_parameter_or_its_view_is_no_such_result(use):
    fast = optimize(model := TwoLines(eval(f"lambda m, x: m.a(x) * (1 + m.b.bias.{use})")).eval())
    for _ in range(3):
        compare(fast, model, torch.randn(2, 4), ours=1)
    assert "fell back" not in summary(fast)


@pytest.mark.filterwarnings("ignore:little or nothing")
@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)])
def test_forward_may_turn_gradients_on(shape):
    def body(m, x):
        with torch.enable_grad():
            return m.a(x)

    fast, x = optimize(model := TwoLines(body).eval()), torch.randn(shape)
    for each in (fast, model):
        with torch.no_grad():
            result = each(x)
        result.sum().backward()
    assert_same(fast.a.weight.grad, model.a.weight.grad)
    with torch.no_grad():
        fast(x)
    assert "fell back 2 times, because it computes gradients" in summary(fast)


@pytest.mark.filterwarnings("ignore:little or nothing")
@pytest.mark.parametrize("mode", ["enable_grad()", "inference_mode(False)"])
@pytest.mark.parametrize("view", ["[1:]", ".t()", ".chunk(2)[1]"])
def test_a_view_made_with_gradients_on_passes_them_to_its_parameter(mode, view):
    names = {"torch": torch}
    exec(f"def body(m, x):\n y = m.a(x)\n with torch.{mode}: return y, m.b.weight{view}", names)
    fast = optimize(model := TwoLines(names["body"]).eval())
    for each in (fast, model):
        with torch.no_grad():
            _, result = each(torch.randn(3, 4))
        result.sum().backward()
    assert_same(fast.b.weight.grad, model.b.weight.grad)


@pytest.mark.parametrize("alias", ["detach()", "data"])
def test_a_product_with_a_detached_weight_counts_as_pytorchs(alias):
    body = eval(f"lambda m, x: torch.nn.functional.linear(m.a(x), m.b.weight.{alias})")
    fast = optimize(model := TwoLines(body).eval())
    compare(fast, model, torch.randn(2, 4), ours=1)
    assert summary(fast).startswith("50% ")
