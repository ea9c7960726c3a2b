"""The attention layers of `torch.nn`, which Dynamo does not look into."""

import pytest
import torch
from torch import nn

from primitive_cache.torch import optimize, stats, summary
from primitive_cache.torch.runtime import masks
from support.torches import assert_same, compare

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:The PyTorch API of nested"
)


class Calls(nn.Module):
    def __init__(self, inner, body):
        super().__init__()
        self.inner, self.body = inner, body
        for parameter in inner.parameters():  # Biases start at 0, and norms at 1.
            nn.init.uniform_(parameter, -0.5, 0.5)

    def forward(self, *inputs):
        return self.body(self.inner, *inputs)


def padding(batch, length, first=2):
    """The first sample has `first` positions, and each later one has one more."""
    return torch.ones(batch, length).triu(first) > 0


@pytest.mark.parametrize(
    "options",
    [
        {"batch_first": True},
        {"batch_first": True, "norm_first": True, "activation": "gelu"},
        {"bias": False},
    ],
)
def test_an_encoder_is_one_plan(options):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, **options), 2)
    fast = optimize(model := Calls(encoder, lambda m, x: m(x)).eval())
    for length in (5, 6, 7, 40):
        compare(fast, model, torch.randn(3, length, 8), ours=8)
    assert summary(fast).startswith("100%") and "ran 4 plans" in summary(fast)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_an_encoder_layer_with_masks(activation):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation=activation)
    fast = optimize(model := Calls(layer, lambda m, *given: m(*given)).eval())
    x, hidden = torch.randn(3, 6, 8), torch.ones(6, 6).triu(1) > 0
    compare(fast, model, x, hidden, ours=4)
    compare(fast, model, x, hidden, padding(3, 6), ours=4)
    model.body = lambda m, x, mask: m(x, src_key_padding_mask=mask)
    compare(fast := optimize(model), model, x, padding(3, 6), ours=4)
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="mask shape should be"):
            fast(x, padding(1, 6))
        results = [m(x, padding(3, 6, first=0)) for m in (fast, model)]
    torch.testing.assert_close(*results, equal_nan=True, atol=1e-4, rtol=0)


def test_a_decoder_with_a_causal_mask_and_padded_memory():
    def body(decoder, x, memory, hidden, padded):
        return decoder(x, memory, hidden, memory_key_padding_mask=padded, tgt_is_causal=True)

    layer = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)
    fast = optimize(model := Calls(nn.TransformerDecoder(layer, 1), body).eval())
    for length in (4, 5, 6):
        hidden = nn.Transformer.generate_square_subsequent_mask(length)
        inputs = torch.randn(3, length, 8), torch.randn(3, 7, 8), hidden, padding(3, 7)
        compare(fast, model, *inputs, ours=7)


@pytest.mark.parametrize("need_weights", [False, True])
def test_keys_of_another_width_and_a_mask_for_each_head(need_weights):
    def body(m, x, y, mask, padded):
        return m(x, y, y, padded, need_weights, mask)[0]

    fast = optimize(model := Calls(nn.MultiheadAttention(8, 2, kdim=6, vdim=6), body).eval())
    masks = torch.randn(6, 4, 5), torch.randn(3, 5)
    compare(fast, model, torch.randn(4, 3, 8), torch.randn(5, 3, 6), *masks, ours=3)
    spoiled = torch.randn(4, 3, 8).index_fill(0, torch.tensor(0), torch.nan)
    compare(fast, model, spoiled, torch.randn(5, 3, 6), *masks, ours=3 * need_weights)


@pytest.mark.parametrize("is_averaged", [False, True])
def test_the_attention_weights_come_from_the_same_plan(is_averaged):
    def body(m, x, y, padded):
        return m(x, y, y, padded, average_attn_weights=is_averaged)

    fast = optimize(model := Calls(nn.MultiheadAttention(8, 2), body).eval())
    padded = torch.arange(5) > torch.tensor([[4], [1], [2]])
    compare(fast, model, torch.randn(4, 3, 8), torch.randn(5, 3, 8), padded, ours=3)
    assert stats(fast)["plans"] == 1 and not stats(fast)["within_plans"]


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ({"add_bias_kv": True}, lambda m, x: m(x, x, x)[0]),
        ({}, lambda m, x: m(x[0], x[0], x[0])[0]),
    ],
)
def test_what_we_lack_stays_with_pytorch_and_says_so(options, body):
    fast = optimize(model := Calls(nn.MultiheadAttention(8, 2, **options), body).eval())
    with pytest.warns(RuntimeWarning, match="multi_head_attention_forward"):
        compare(fast, model, torch.randn(4, 3, 8), ours=0)


@pytest.mark.filterwarnings("ignore:little or nothing")
def test_a_transformer_encoder_still_gives_zeros_at_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    for body in (lambda m, x, p: m(x, src_key_padding_mask=p), lambda m, x, p: m(x, None, p)):
        model = Calls(encoder, body).eval()
        compare(optimize(model), model, torch.randn(2, 5, 8), padding(2, 5), ours=0)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(8, 8)

    def forward(self, x, kept, window: int):
        places = torch.arange(x.shape[1])
        mask = kept.bool()[:, None, :] & (places[:, None] - places < window)
        y = self.line(x)
        return nn.functional.scaled_dot_product_attention(y, y, y, mask)


def test_a_mask_that_hid_nothing_is_not_built_again_until_its_inputs_change(monkeypatch):
    built, additive = [], masks.additive
    monkeypatch.setattr(masks, "additive", lambda *given: built.append(1) or additive(*given))
    fast, kept = optimize(model := Masked().eval()), torch.ones(2, 6, dtype=torch.long)

    def builds(length, window):
        before, inputs = len(built), (torch.randn(2, length, 8), kept[:, :length].clone(), window)
        with torch.no_grad():
            assert_same(fast(*inputs), model(*inputs))
        return len(built) - before

    assert [builds(*sizes) for sizes in ((4, 5), (4, 5), (6, 5), (6, 5), (4, 2))] == [1, 0, 1, 1, 1]
    kept[1, 2] = 0
    assert [builds(4, 5), builds(4, 5)] == [1, 1]
