"""Leaving padded positions out, beside eager."""

import copy
import io
import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.torch import comparison, optimize, stats, summary
from support.torches import assert_same, running

WIDTH = 32


def masks(length=11):
    """Padding on the right, on the left, in holes, and none."""
    right = torch.arange(length) < torch.tensor([length, 1, 4, length - 2])[:, None]
    holes = (torch.rand(3, length) < 0.5).index_fill(1, torch.tensor(2), True)
    holes[0, 0] = False
    return [right, right.flip(1), holes, torch.ones(2, length, dtype=torch.bool)]


def fused(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])


def added(q, k, v, mask):
    low = (1.0 - mask[:, None, None].float()) * torch.finfo(torch.float32).min
    return (q @ k.transpose(-1, -2) / 4 + low).softmax(-1) @ v


def filled(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask[:, None, None] == 0, -1e9).softmax(-1) @ v


def first(h, mask):
    return h[:, 0]


def mean(h, mask):
    return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Encoder(nn.Module):
    def __init__(self, attend=fused, finish=first, between=lambda x: x):
        super().__init__()
        self.attend, self.finish, self.between = attend, finish, between
        shapes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 48), (48, WIDTH)
        self.blocks = nn.ModuleList(
            nn.ModuleList([*(nn.Linear(*shape) for shape in shapes), nn.LayerNorm(WIDTH)])
            for _ in range(2)
        )
        self.eval()

    def forward(self, x, mask):
        for joined, out, up, down, norm in self.blocks:
            q, k, v = joined(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()
            x = x + out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2))
            x = norm(self.between(x + down(functional.gelu(up(x)))))
        return self.finish(x, mask)


def unpadded(fast, model, mask, zeros=lambda y, mask: y, x=None):
    """Compare one call, and count the plans that left padding out."""
    x, before = torch.randn(*mask.shape[:2], WIDTH) if x is None else x, stats(fast)
    with torch.inference_mode():
        assert_same(fast(x, mask), zeros(model(x, mask), mask))
    assert stats(fast)["plans"] > before["plans"]
    return stats(fast)["unpadded_plans"] - before["unpadded_plans"]


def cleared(y, mask):
    return y.masked_fill(~mask.bool()[..., None], 0)


@pytest.mark.parametrize(
    ("attend", "finish"),
    [
        (fused, first),
        (fused, mean),
        (fused, lambda h, mask: h[:, -1:] * 2),
        (fused, lambda h, mask: h.masked_fill(~mask[..., None], -1e9).amax(1)),
        (fused, lambda h, mask: torch.where(mask.unsqueeze(-1), h, 7.0)),
        (fused, lambda h, mask: (h.relu().log1p() * mask[..., None]).amax(1)),
        (
            lambda q, k, v, mask: fused(q, torch.stack(k.chunk(2, -1), -1).flatten(-2), v, mask),
            first,
        ),
        (added, first),
        (filled, mean),
    ],
)
def test_padding_is_left_out_where_it_cannot_reach_a_result(attend, finish):
    fast = optimize(model := Encoder(attend, finish))
    counts = [unpadded(fast, model, mask) for length in (11, 40, 11) for mask in masks(length)]
    assert counts == [1, 1, 1, 0] * 3 and not stats(fast)["fallbacks"]
    assert "skip_padding" not in summary(fast)


def test_each_sequence_attends_alone_at_any_length():
    fast = optimize(model := Encoder(finish=mean))
    lengths = torch.tensor([1, 15, 16, 17, 128, 129, 200, 321, 1100])
    for order in (lengths, lengths.flip(0), lengths[:4], lengths[:4], lengths[:4]):
        with running() as names:
            assert unpadded(fast, model, torch.arange(int(order.max())) < order[:, None])
        assert names[0].count("ragged_attention") == 2


@pytest.mark.parametrize("attend", [fused, added])
def test_the_option_gives_zeros_and_the_default_gives_eagers_values(attend):
    model = Encoder(attend, lambda h, mask: h)
    plain, fast = optimize(model), optimize(model, skip_padding=True)
    assert [unpadded(plain, model, mask) for mask in masks()] == [0] * 4
    assert [unpadded(fast, model, mask, cleared) for mask in masks()] == [1, 1, 1, 0]
    assert unpadded(fast, model, masks()[0][2:3], cleared)
    assert "skip_padding=True" in summary(plain) and "skip_padding" not in summary(fast)
    assert "left padded positions out of 4 plans" in summary(fast)


def test_a_pooled_result_beside_the_tokens_is_eagers_even_from_a_padded_position():
    model = Encoder(finish=lambda h, mask: (h, h[:, 0].tanh()))
    fast = optimize(model, skip_padding=True)
    for mask in masks()[:3]:
        assert unpadded(fast, model, mask, lambda y, mask: (cleared(y[0], mask), y[1]))


@pytest.mark.parametrize(
    "parts",
    [
        {"finish": lambda h, mask: h.mean(1)},
        {"finish": lambda h, mask: h[:, 1:].sum(1)},
        {"finish": lambda h, mask: (h * (mask[..., None] + 0.5)).sum(1)},
        {"finish": lambda h, mask: h.transpose(0, 1).reshape(h.shape)[:, 0]},
        {"finish": lambda h, mask: h.flip(0)},
        {"finish": lambda h, mask: h.roll(1, 1)},
        {"finish": lambda h, mask: h[mask.sum(1).argsort()] + 1},
        {"finish": lambda h, mask: h[..., 0].masked_fill(~mask, -1e4)},
        {"finish": lambda h, mask: h[..., 0].masked_fill(~mask, -1e4).log_softmax(1)},
        {"between": lambda x: torch.stack(x.chunk(2, -1), 1).reshape(x.shape)},
        {"between": lambda x: x + x.roll(1, 1)},
        {"between": lambda x: x.softmax(1)},
        {"between": lambda x: x - x.mean(0, keepdim=True)},
        {"between": lambda x: x @ x.mT @ x / 99},
        {"between": lambda x: torch.cat([x[:, 1:], x[:, :1]], 1)},
        {"between": lambda x: functional.normalize(x, dim=1)},
    ],
)
def test_padded_positions_that_reach_a_result_are_computed(parts):
    fast = optimize(model := Encoder(**parts), skip_padding=True)
    for mask in masks():
        unpadded(fast, model, mask)


def test_a_child_gives_no_zeros_to_a_caller_that_is_not_captured():
    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Encoder(finish=last_state)

        def forward(self, x, mask):
            h = self.encoder(x, mask)
            return h[:, 0] if h.sum() > -1e9 else None

    fast = optimize(model := Caller().eval(), skip_padding=True)
    assert [unpadded(fast, model, mask) for mask in masks()] == [0] * 4
    assert "optimize encoder itself with skip_padding=True" in summary(fast)


def test_queries_of_another_sequence_get_no_zeros():
    class Crossing(Encoder):
        def forward(self, x, mask):
            memory, asking = self.blocks[0][1](x), self.blocks[1][1](x.flip(1))
            return fused(asking[:, None], memory[:, None], memory[:, None], mask)[:, 0] + asking

    fast = optimize(model := Crossing(), skip_padding=True)
    for mask in masks():
        unpadded(fast, model, mask)


def test_the_report_names_what_reads_padded_positions():
    fast = optimize(model := Encoder(finish=lambda h, mask: h.mean(1)), skip_padding=True)
    assert not unpadded(fast, model, masks()[0])
    assert stats(fast)["padding"] == ["computes padded positions, because mean reads them"]


def test_any_other_mask_runs_whole():
    def attend(q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, mask[:, None])

    fast = optimize(model := Encoder(attend, lambda h, mask: h), skip_padding=True)
    square = masks()[0][:, None].repeat(1, 11, 1)
    assert unpadded(fast, model, square, lambda y, mask: cleared(y, mask[:, 0]))
    assert not unpadded(fast, model, square.tril())
    assert not unpadded(fast, model, square & (torch.rand(square.shape) < 0.7))


def test_a_mask_that_also_adds_or_only_weakens_keeps_its_values():
    def attend(q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])

    fast, real = optimize(model := Encoder(attend)), masks()[0]
    with running() as names:
        assert unpadded(fast, model, torch.randn(real.shape).masked_fill(~real, -math.inf))
    assert "ragged" not in names[0]
    assert not unpadded(fast, model, ~real * -3.0)


def test_a_second_mask_must_hide_the_padding_too():
    def attend(q, k, v, mask):
        return fused(q, k, v, mask) + fused(q, k, v, mask.flip(0))

    fast, mask = optimize(model := Encoder(attend)), masks()[0]
    assert not unpadded(fast, model, mask)
    assert unpadded(fast, model, mask | mask.flip(0))


@pytest.mark.parametrize("attend", [fused, added])
def test_sequences_of_padding_alone(attend):
    mask = masks()[0]
    mask[2] = False
    for finish, zeros in ((first, lambda y, mask: y), (lambda h, mask: h, cleared)):
        fast = optimize(model := Encoder(attend, finish), skip_padding=True)
        assert unpadded(fast, model, mask, zeros) == (finish is not first)
        assert not unpadded(fast, model, mask & False, zeros)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("position", [0, 9])
def test_nan_spreads_as_in_eager_even_from_padding(value, position):
    fast, x = optimize(model := Encoder()), torch.randn(4, 11, WIDTH)
    assert unpadded(fast, model, masks()[0], x=x)
    x[2, position, 3] = value
    with torch.inference_mode():
        assert_same(fast(x, masks()[0]), expected := model(x, masks()[0]))
    assert expected.isnan().any(1).tolist() == [False, False, True, False]
    assert unpadded(fast, model, masks()[0])


def test_a_cut_between_layers_and_a_fixed_length_that_equals_the_width():
    class Fixed(Encoder):
        def forward(self, x, mask):
            return super().forward(x + torch.eye(WIDTH), mask)

    def between(x):
        x[..., :3] += 1
        return x

    fast = optimize(model := Fixed(finish=mean), skip_padding=True)
    assert [unpadded(fast, model, mask) for mask in masks(WIDTH)] == [1, 1, 1, 0]
    fast = optimize(model := Encoder(finish=mean, between=between))
    for mask in masks():
        unpadded(fast, model, mask)


def test_the_layers_of_torch_nn():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(WIDTH, 4, 48)
            self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

        def forward(self, x, mask):
            return self.layers(x.transpose(0, 1), src_key_padding_mask=~mask)[0] + 1

    fast = optimize(model := Classifier().eval())
    assert [unpadded(fast, model, mask) for mask in masks()[:3]] == [1, 1, 1]


def test_copies_keep_the_option_and_recordings_warm(tmp_path):
    model = Encoder(finish=last_state)
    model.between = torch.tanh
    torch.save(fast := optimize(model, skip_padding=True), saved := io.BytesIO())
    saved.seek(0)
    with pc.record(tmp_path / "run.jsonl"):
        assert unpadded(copy.deepcopy(fast), model, masks()[0], cleared)
    with pc.use(pc.PrimitiveCache()):
        pc.warm(tmp_path / "run.jsonl")
        misses = pc.stats().misses
        assert unpadded(torch.load(saved, weights_only=False), model, masks()[0], cleared)
        assert (pc.stats().hits, pc.stats().misses) == (1, misses)


def last_state(h, mask):
    return h


def test_bad_options():
    with pytest.raises(TypeError, match="True or False"):
        optimize(Encoder(), skip_padding="no")
    with pytest.raises(ValueError, match="needs fuse=True"):
        optimize(Encoder(), skip_padding=True, fuse=False)


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
ENCODERS = {
    "bert": {"intermediate_size": 48},
    "mpnet": {"intermediate_size": 48},
    "modernbert": {"intermediate_size": 48, "pad_token_id": 0, "local_attention": 32},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "t5": {"d_kv": 16, "d_ff": 48},
}


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_encoders_of_transformers(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SMALL, **ENCODERS[kind])
    model = (
        transformers.AutoModelForTextEncoding.from_config(config).eval() if kind == "t5" else None
    )
    model = model or transformers.AutoModel.from_config(config).eval()
    fast = optimize(model, skip_padding=True)
    for mask in (*masks(30), masks()[1]):
        ids = torch.randint(3, 99, mask.shape)
        with torch.inference_mode():
            ours, theirs = (
                list(m(ids, attention_mask=mask.long()).values()) for m in (fast, model)
            )
        assert_same(ours, [cleared(theirs[0], mask), *theirs[1:]])
    assert stats(fast)["unpadded_plans"] >= 3 and not stats(fast)["fallbacks"]


def test_compare_leaves_out_no_zero_but_those_of_the_padding():
    config = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **config)).eval()
    fast, mask = optimize(model, skip_padding=True), torch.ones(2, 6).long().tril(3)
    requests = [{"input_ids": 9 * mask, "attention_mask": mask}]

    def flat(model, request):
        return model(**request)[0].flatten(0, 1)

    def spoiled(model, request):
        states = model(**request)[0]
        states[0, 0] *= model is not fast
        return states

    assert comparison.compare(model, fast, requests).largest_error < 1e-4
    assert comparison.compare(model, fast, requests, flat).largest_error < 1e-4
    assert comparison.compare(model, fast, requests, spoiled).least_cosine == 0
