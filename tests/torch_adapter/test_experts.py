"""The grouped products of a mixture of experts run as one linear layer for each expert."""

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import moe  # noqa: F401  It registers its operator.

import primitive_cache as pc
from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.torch import optimize, stats, summary
from support.torches import assert_same, compare

SIZES = {"vocab_size": 90, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
MIXTURES = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen2Moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


class Grouped(nn.Module):
    def __init__(self, inputs=8, outputs=16, is_transposed=True):
        super().__init__()
        shape = (outputs, inputs) if is_transposed else (inputs, outputs)
        self.weight, self.is_transposed = nn.Parameter(torch.randn(3, *shape)), is_transposed
        self.line = nn.Linear(inputs, inputs)

    def forward(self, x, ends):
        weight = self.weight.transpose(1, 2) if self.is_transposed else self.weight
        if x.dtype is torch.bfloat16:
            return nn.functional.grouped_mm(self.line(x), weight, offs=ends)
        return torch.ops.transformers.grouped_mm_fallback(self.line(x), weight, offs=ends)


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_mixture_gives_eagers_logits_with_all_its_weights_on_our_kernels(kind):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES, **MIXTURES[kind])
    fast = optimize(model := getattr(transformers, f"{kind}ForCausalLM")(config).eval())
    with torch.no_grad():
        for shape in (2, 7), (3, 40), (1, 2):
            assert_same(fast(x := torch.randint(90, shape)).logits, model(x).logits)
    assert summary(fast).startswith("100% ") and not stats(fast)["fallbacks"]


@pytest.mark.parametrize("is_transposed", [True, False])
def test_any_groups_are_right_and_so_are_new_weights(is_transposed):
    fast = optimize(model := Grouped(is_transposed=is_transposed).eval())
    compare(fast, model, torch.randn(9, 8), ends(2, 5, 9), ours=7)  # It also packs all three.
    for each, count in ((0, 0, 4), 2), ((3, 3, 70), 3), ((1, 2, 3), 4):
        compare(fast, model, torch.randn(each[-1], 8), ends(*each), ours=count)
    with torch.no_grad():
        for each in fast, model:
            each.weight[1].mul_(-2)
    compare(fast, model, torch.randn(9, 8), ends(2, 5, 9), ours=7)


def test_groups_of_all_sizes_need_few_entries_and_keep_a_nan_to_its_row():
    fast = optimize(model := Grouped().eval())
    for first in range(1, 300):
        (x := torch.randn(300, 8))[first] = torch.nan
        with torch.no_grad():
            assert_same(fast(x, ends(first, first, 300)), model(x, ends(first, first, 300)))
    assert pc.stats().misses < 70 and not stats(fast)["fallbacks"]


@pytest.mark.parametrize("numbers", [(2, 4, 6), (5, 3, 9), (2, 5, 12), (-2, 5, 9)])
def test_groups_that_are_not_all_the_rows_are_left_to_the_operator(numbers):
    fast = optimize(model := Grouped().eval())
    compare(fast, model, torch.randn(9, 8), ends(*numbers), ours=1)
    assert "groups are not all of its rows" in summary(fast)


def test_pytorchs_own_operator_is_taken_too():
    if "bfloat16" not in OneDnn().dtypes():
        pytest.skip("this CPU has no bfloat16")
    fast, x = optimize(model := Grouped().bfloat16().eval()), torch.randn(9, 8).bfloat16()
    with torch.no_grad():
        ours, theirs = (each(x, ends(2, 5, 9)) for each in (fast, model))
    torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0.03)
    assert stats(fast)["plans"] == 7


def test_experts_take_the_models_precision(precision):
    model, x = Grouped(256, 256).eval(), torch.randn(9, 256)
    with torch.no_grad():
        fast = optimize(model, precision=precision)
        ours, theirs = (each(x, ends(2, 5, 9)) for each in (fast, model))
    assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.03
    assert "weight" in stats(fast)["precisions"][precision]
