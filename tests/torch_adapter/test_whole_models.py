"""A model is one plan, whatever lies between its products, and at every size."""

import pytest
import torch
from torch import nn
from torch.nn import functional as f

import primitive_cache as pc
from primitive_cache.caching.context import current
from primitive_cache.torch import optimize, stats, summary
from support.graphs import plans, poison
from support.torches import assert_same, compare, running, steps, trained

pytestmark = pytest.mark.filterwarnings("ignore:little or nothing")


class Between(nn.Module):
    def __init__(self, body, rank=2):
        super().__init__()
        kind = getattr(nn, f"Conv{rank}d")
        self.a, self.b, self.body = kind(3, 16, 3, padding=1), kind(16, 16, 3, padding=1), body
        self.up, self.slopes = getattr(nn, f"ConvTranspose{rank}d")(16, 16, 4, 2, 1), nn.PReLU(16)
        self.table, self.line = nn.Embedding(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        result = self.body(self, self.a(x))
        first, *rest = result if isinstance(result, tuple) else (result,)
        return self.b(first), *rest


def assert_one_plan(model, shapes, fast=None):
    fast = fast or optimize(model)
    for shape in shapes:
        x = torch.randn(shape)
        poison()
        with torch.no_grad(), running() as names:
            results = fast(x)
        for result, expected in zip(results, torch.no_grad()(model)(x), strict=True):
            assert_same(result, expected)
        assert len(names) == 1 and names[0].startswith("["), (names, summary(fast))
    return fast


def masked(m, y):
    y[y > 0.3] = 0.5
    return y.masked_fill_(y < -0.2, 1.0)


def with_a_peak(m, y):
    values, places = y.topk(2, 1)
    return y * values[:, :1], places


def by_channels_last(m, y):
    rows = f.layer_norm(y.permute(0, 2, 3, 1), (16,))
    return m.line(rows).movedim(-1, 1) + y


BODIES = {
    "zeros around": lambda m, y: f.pad(y, (0, 1, 1, 0)),
    "a number around": lambda m, y: f.pad(y, (3, 1, 0, 4), value=2.5),
    "reflected": lambda m, y: f.pad(y, (2, 1, 3, 0), "reflect"),
    "cropped by a pad": lambda m, y: f.pad(y, (-1, 2)),
    "padded to a multiple": lambda m, y: f.pad(y, (0, 8 - y.shape[3] % 4)),
    "pooled after an infinity": lambda m, y: f.max_pool2d(f.pad(y, (0, 1), value=-torch.inf), 2),
    "pooled to the ceiling": lambda m, y: f.max_pool2d(y - 9, 3, 2, 1, ceil_mode=True),
    "averaged inside": lambda m, y: f.avg_pool2d(y, 3, 2, 1, count_include_pad=False),
    "down and up": lambda m, y: y + f.interpolate(f.max_pool2d(y, 2), y.shape[2:], mode="bilinear"),
    "joined again": lambda m, y: torch.cat(
        [f.interpolate(f.avg_pool2d(y, 3), y.shape[2:])[:, :5], m.b(y)[:, 5:]], 1
    ),
    "transposed": lambda m, y: m.up(y.sigmoid()),
    "where": lambda m, y: torch.where(y > 0, y.exp(), -y),
    "writes": masked,
    "stack and repeat": lambda m, y: torch.stack([y, -y], 1).sum(1).repeat(1, 1, 2, 1),
    "functions": lambda m, y: f.mish(m.slopes(f.softplus(y, 2, 1).log())).sin(),
    "glu": lambda m, y: f.glu(torch.cat([y, m.b(y)], 1), 1),
    "lengths": lambda m, y: (
        y / torch.linalg.vector_norm(y, dim=(2, 3), keepdim=True) * y.norm(2, 1, True)
    ),
    "instance norm": lambda m, y: f.instance_norm(y, weight=m.line.bias).log_softmax(1),
    "looked up": lambda m, y: m.table(y.argmax(1)).permute(0, 3, 1, 2) + y,
    "several results": with_a_peak,
    "results of PyTorch's": lambda m, y: (z := y.cumsum(2).flip(3), z.flatten(1), z.int()[:, 0]),
    "a view that copies in eager": lambda m, y: (y, y.permute(0, 2, 3, 1).ravel()),
    "like another": lambda m, y: y.mean(1, True).expand_as(y).reshape_as(y) * y,
    "rows": by_channels_last,
    "spectrum": lambda m, y: torch.fft.irfft2(torch.fft.rfft2(y) * 0.5, y.shape[2:]),
    "bags": lambda m, y: y + f.embedding_bag(y.argmax(1)[:, 0], m.table.weight)[..., None, None],
    "whole windows": lambda m, y: (
        y * f.avg_pool2d(y, y.shape[2:]) + f.max_pool2d(y, (1, y.size(3)))
    ),
    "half windows": lambda m, y: f.max_pool2d(m.b(y), (y.size(2) // 2, 3), (2, 1), (0, 1)),
    "coordinates": lambda m, y: y + torch.linspace(-1, y.size(2), y.size(3)),
}
SHAPES = [(2, 3, 9, 12), (2, 3, 14, 11), *[(3, 3, 17 + n, 29 - n) for n in (0, 1, 1, 1, 2, 7)]]


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_maps(body):
    found = stats(assert_one_plan(Between(body).eval(), SHAPES))
    assert not found["cuts"] and len(found["captures"]) == 1


@pytest.mark.parametrize(
    ("rank", "body"),
    [
        (1, lambda m, y: f.pad(m.up(y), (4, 3), "circular")),
        (1, lambda m, y: f.interpolate(y, scale_factor=2, mode="linear").softmax(2)),
        (1, lambda m, y: y - f.max_pool1d(y, y.size(2))),
        (3, lambda m, y: m.up(f.avg_pool3d(f.max_pool3d(y, 3, 1, 1), 2))),
        (3, lambda m, y: f.pad(y, (1,) * 6, "replicate") * f.adaptive_avg_pool3d(y, 1)),
    ],
)
def test_signals_and_volumes(rank, body):
    shapes = [(2, 3, *(n + 2 * axis for axis in range(rank))) for n in (4, 5, 7, 9, 9, 9, 10)]
    assert_one_plan(Between(body, rank).eval(), shapes)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("channels", [20, 48])
def test_a_depthwise_transposed_filter_has_a_fast_kernel_in_both_layouts(rank, channels):
    kind = getattr(nn, f"ConvTranspose{rank}d")
    model = nn.Sequential(kind(channels, channels, 6, 3, 2, 1, channels), nn.Tanh()).eval()
    fast = optimize(model)
    for side in (9, 12, 17, 23):
        x = torch.randn(2, *[side] * rank, channels).movedim(-1, 1)
        for given in (x, x.contiguous()):
            compare(fast, model, given, ours=1)
    kernels = [
        getattr(part.value, "implementation", "") for part in current().parts.by_key.values()
    ]
    assert all("dw" in name or "brg" in name for name in kernels if "convolution" in name)
    assert any("convolution" in name for name in kernels)


def test_a_network_of_several_resolutions_keeps_its_buckets():
    model = Between(BODIES["down and up"]).eval()
    assert_one_plan(model, [(1, 3, height, 90 - height) for height in range(33, 58)])
    assert len({plan.bound.schedule for plan in plans()}) <= 5


def test_elu_keeps_its_digits_beside_larger_values():
    fast = optimize(model := nn.Sequential(nn.Conv1d(3, 16, 3, bias=False), nn.ELU()).eval())
    x = torch.randn(2, 3, 40) * torch.tensor([1, 1e-6])[:, None, None]
    with torch.no_grad():
        assert_same(fast(x)[1] * 1e6, model(x)[1] * 1e6)
    assert stats(fast)["plans"] == 1


def test_no_result_is_a_view_of_the_arena():
    fast = optimize(model := Between(BODIES["a view that copies in eager"]).eval())
    model.to(memory_format=torch.channels_last)
    inputs = [torch.randn(2, 3, 8, 8) for _ in range(3)]
    with torch.no_grad():
        torch.testing.assert_close([fast(x) for x in inputs], [model(x) for x in inputs])


def test_a_refusal_after_a_write_of_pytorchs_repeats_no_write():
    def body(m, y):
        total = y.new_ones(y.shape)
        total.addcmul_(y, y)
        return ((total - 2).log() + y).relu()

    fast, x = optimize(model := Between(body).eval()), torch.randn(2, 3, 8, 8)
    with torch.no_grad():
        assert_same(fast(x), model(x))
    assert "a value is NaN" in summary(fast)


def test_an_error_within_a_plan_is_eagers_and_leaves_the_plan_sound():
    model = Between(lambda m, y: y.gather(1, (y * y).long())).eval()
    fast = assert_one_plan(model, SHAPES[:1] * 3)
    with pytest.raises(RuntimeError, match="out of bounds"):
        steps(fast, 100 * torch.randn(SHAPES[0]))
    assert_one_plan(model, SHAPES[:1], fast)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.line = nn.Embedding(9, 8), nn.Linear(8, 8)

    def forward(self, words):
        return self.line(self.table(words))


def test_an_embedding_sees_each_write_and_raises_for_an_unknown_word():
    fast, words = optimize(model := Words().eval()), torch.tensor([[1, 8, 3], [0, 1, 1]])
    for _ in range(2):
        compare(fast, model, words, ours="[embedding linear]")
        for each in (fast, model):
            each.table.weight.data[1] += 1
    with pytest.raises(IndexError):
        steps(fast, words + 1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lines = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, *pasts):
        kept = []
        for line, past in zip(self.lines, pasts, strict=True):
            heads = line(x).view(-1, 1, 2, 4).transpose(1, 2)
            kept.append(keys := torch.cat([past, heads], 2))
            x = f.scaled_dot_product_attention(heads, keys, keys).transpose(1, 2).flatten(2)
        return self.lines[0](x), *kept


def test_a_token_is_one_plan_that_does_not_depend_on_the_length():
    fast, state = (
        optimize(model := Decoder().eval()),
        (torch.randn(3, 1, 8), *torch.randn(3, 3, 2, 5, 4)),
    )
    with torch.no_grad():
        for _ in range(9):
            expected, state = model(*state), fast(*state)
            assert_same(state, expected)
    assert (pc.stats().misses, pc.stats().hits) == (1, 8)
    assert "let PyTorch run within a plan: appended, because it grows a cache" in summary(fast)


class Recurring(nn.Module):
    def __init__(self, layer, has_state):
        super().__init__()
        self.layer, self.has_state = layer, has_state
        self.head = nn.Linear((layer.proj_size or layer.hidden_size) * (1 + layer.bidirectional), 3)

    def forward(self, x):
        y, state = self.layer(x)
        if self.has_state:
            y, state = self.layer(x.tanh(), state)
        return self.head(y), y, *(state if isinstance(state, tuple) else [state])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    ("options", "has_state"),
    [
        ({}, False),
        ({"num_layers": 3, "bidirectional": True, "dropout": 0.5}, True),
        ({"batch_first": True, "bias": False, "bidirectional": True}, True),
    ],
)
def test_recurrent_layers_create_nothing_for_a_new_length(kind, options, has_state):
    model = Recurring(kind(5, 12, **options), has_state).eval()
    shapes = [(3, n, 5) if model.layer.batch_first else (n, 3, 5) for n in (7, 2, 33, 300, 64, 64)]
    fast = assert_one_plan(model, shapes)
    assert "recurrence" in steps(fast, torch.randn(shapes[0])) and stats(fast)["share"] == 1
    links = [part for part in current().parts.by_key.values() if hasattr(part.value, "most")]
    assert len(links) == min(model.layer.num_layers, 2) and len(stats(fast)["captures"]) == 1
    for each in (model, fast):
        each.layer.weight_hh_l0.data.neg_()
    assert_one_plan(model, shapes[:1], fast)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_wide_lstm_gets_the_weights_that_each_batch_wants(freeze):
    model = Recurring(nn.LSTM(256, 256), False).eval()
    fast = optimize(model, freeze=freeze)
    assert_one_plan(model, [(9, batch, 256) for batch in (4, 2, 5, 3, 2)], fast)


@pytest.mark.parametrize("layer", [nn.LSTM(5, 12, proj_size=4), nn.RNN(5, 12, 2, "relu")])
def test_the_forward_around_other_recurrent_layers_is_captured(layer):
    fast = assert_one_plan(Recurring(layer, True).eval(), [(n, 3, 5) for n in (7, 9, 20)])
    assert len(stats(fast)["captures"]) == 1 and stats(fast)["kept_by_pytorch"]


@pytest.mark.parametrize("shape", [(6, 2, 5), (6, 5), (1, 1, 5)])
def test_a_recurrent_layer_may_be_the_whole_model(shape):
    compare(optimize(model := nn.LSTM(5, 4).eval()), model, torch.randn(shape), ours="[recurrence]")


def test_an_empty_sequence_raises_as_in_eager_and_prints_nothing(capfd):
    with pytest.raises(RuntimeError, match="sequence length"):
        steps(optimize(nn.LSTM(5, 4).eval()), torch.randn(0, 2, 5))
    assert not capfd.readouterr().err


def test_packed_sequences_get_pytorchs_answer():
    packed = nn.utils.rnn.pack_padded_sequence(torch.randn(6, 2, 5), [6, 3])
    fast = optimize(model := nn.GRU(5, 4).eval())
    with torch.no_grad():
        assert_same(fast(packed)[1], model(packed)[1])


def test_torch_compile_gets_one_plan_and_still_sees_another_float():
    layers = nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(), nn.LeakyReLU(), nn.Linear(8, 8)
    model = trained(nn.Sequential(*layers))
    fast = torch.compile(model, backend="primitive_cache", dynamic=True)
    for rows, eps in ((5, 1e-5), (7, 1e-5), (7, 0.5)):
        model[1].eps = eps
        compare(fast, model, torch.randn(rows, 8), ours="[linear layer_norm leaky_relu linear]")


@torch.library.custom_op("tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * weight[0, 0]


scaled.register_fake(lambda x, weight: torch.empty_like(x))


def test_a_custom_operation_that_only_reads_costs_no_copy_of_its_weights():
    fast = optimize(model := Between(lambda m, y: scaled(y, m.line.weight)).eval())
    compare(fast, model, x := torch.randn(2, 3, 8, 8), ours=2)
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        fast(x)
    names = [(event.name, event.input_shapes[:1]) for event in profile.events()]
    assert ("aten::clone", [[16, 16]]) not in names and ("aten::select", [[16, 16]]) in names


class LateWrite(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(4, 4)

    def forward(self, x):
        total = f.layer_norm(x, (4,)).sum(1)  # Its length is in no product, so PyTorch has it.
        y = self.line(total)
        total.add_(1)
        return self.line(y) * total


def test_a_write_to_a_plans_input_waits_for_the_nodes_before_it():
    compare(optimize(model := LateWrite().eval()), model, torch.randn(3, 5, 4), ours=2)
