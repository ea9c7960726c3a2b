"""Each kind of graph gives eager's values, strides and side effects, and runs as the plans named."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.bench.speed.models import ResNet
from primitive_cache.torch import optimize, summary
from support.torches import assert_same, compare, trained

pytestmark = pytest.mark.filterwarnings("ignore:little or nothing")


def test_resnet_is_one_plan_whose_maps_are_never_reordered(cache):
    """Frozen weights rule out Winograd's method, whose maps are channels-last."""
    model = trained(ResNet(18))
    fast = optimize(model, freeze=True)
    compare(fast, model, torch.randn(2, 3, 72, 84) / 100, ours=21)
    assert "fused convolution + batch norm + residual add + activation [8]" in summary(fast)
    kernels = " ".join(
        getattr(part.value, "implementation", "") for part in cache._store.parts.by_key.values()
    )
    assert pc.stats().entries == 1 and "ref" not in kernels
    assert kernels.count("reorder") <= 1  # The last mean transposes its few values.


C = 16  # So many channels lie in blocks.


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(C, C, 3, padding=1) for _ in range(3))
        self.up, self.line = nn.ConvTranspose2d(C, C, 2, 2, groups=2), nn.Linear(6, 6)
        self.norm, self.body, self.calls, self.seen = nn.BatchNorm2d(C), body, 0, []
        self.pool = nn.MaxPool2d(3, 2, 1, ceil_mode=True)
        self.register_buffer("steps", torch.zeros(1))

    def forward(self, x, shift=None):
        y = self.body(self, x)
        return y if shift is None else y + shift


def in_place_on_the_input(m, x):
    x += m.a(x)
    return x.relu()


def in_place_on_an_alias(m, x):
    kept = m.a(x)
    y = kept
    y += m.b(x)
    return y * kept


def input_changes_before_the_sum(m, x):
    y = m.a(x)
    x.relu_()
    return y + x


def counting(m, x):
    m.calls += 1
    return m.a(x).relu() * m.calls


def counting_in_a_buffer(m, x):
    m.steps += 1
    return m.a(x).relu() * m.steps


def in_autocast(m, x):
    with torch.autocast("cpu"):
        return m.a(x).relu()


def write_through_a_view(m, x):
    y = m.a(x)
    y[:, 0].zero_()
    return m.b(y)


def view_sees_a_later_write(m, x):
    y = m.a(x)
    view = y.transpose(2, 3)
    y.relu_()
    return m.b(view)


def write_to_a_part(m, x):
    y = m.a(x)
    y[:, :2] += 1
    return y


def unassigned_write(m, x):
    y = m.a(x)
    y.relu_()
    return m.b(y)


def weight_changes_itself(m, x):
    m.a.bias.add_(1)
    return m.b(m.a(x))


def shape_changes_in_place(m, x):
    return m.a(x).transpose_(2, 3)


def shape_changes_by_an_overload(m, x):
    return torch.ops.aten.transpose_.default(m.a(x), 2, 3)


def write_to_a_list(m, x):
    y = m.a(x)
    torch._foreach_mul_([x], 2.0)
    return m.b(x) + y


def write_after_an_idle_dropout(m, x):
    view = (y := m.a(x)).transpose(2, 3)
    functional.dropout(y, training=False)[:, 1:].relu_()
    return m.b(view)


def write_by_keyword(m, x):
    functional.relu(input=(y := m.a(x)), inplace=True)
    return m.b(y)


def keys_change_after_their_repetition(m, x):
    key = m.a(x)[:, :8].contiguous()
    repeated = key[:, :, None].expand(-1, -1, 2, -1, -1).reshape(x.shape)
    key.zero_()
    return functional.scaled_dot_product_attention(x, repeated, repeated)


def gelu_by_hand(y):
    return 0.5 * y * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (y + 0.044715 * y**3)))


def rms_by_hand(y, weight):
    return weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6))


CASES = {
    "chain": (
        lambda m, x: m.c(functional.max_pool2d(functional.gelu(m.b(m.norm(m.a(x)))), 2)),
        "[conv conv+gelu max_pool conv]",
    ),
    "residual first": (
        lambda m, x: functional.silu(x + m.b(m.a(x).relu())),
        "[conv+relu conv+add+silu]",
    ),
    "residual last": (
        lambda m, x: functional.leaky_relu(m.b(m.a(x)) + x, 0.2),
        "[conv conv+add+leaky_relu]",
    ),
    "own input as residual": (lambda m, x: m.b(y := m.a(x)) + y, "[conv conv+add]"),
    "residual needed later": (
        lambda m, x: (m.c(m.b(y := m.a(x))) + y) * y,
        "[conv conv conv+add mul]",
    ),
    "norm after the sum": (lambda m, x: m.norm(m.a(x) + x), "[conv+add batch_norm]"),
    "two branches": (
        lambda m, x: m.c(torch.cat([(m.a(x) + m.b(x)).relu()] * 2)),
        "[conv conv+add+relu cat conv]",
    ),
    "joined channels": (lambda m, x: torch.cat([m.a(x), m.b(x)], 1), "[conv conv cat]"),
    "used twice": (lambda m, x: ((y := m.a(x)).relu(), m.b(y), y + y, y), "[conv relu conv add]"),
    "broadcast residual": (
        lambda m, x: m.a(x).mean((2, 3), keepdim=True) + m.b(x),
        "[conv adaptive_avg_pool conv add]",
    ),
    "number as residual": (lambda m, x: x.size(0) + m.b(x), "[conv]"),
    "transposed residual": (lambda m, x: x.transpose(2, 3) + m.b(m.a(x)), "[conv conv+add]"),
    "views as results": (lambda m, x: ((y := m.a(x))[:, 1], y.permute(3, 1, 0, 2)), "[conv]"),
    "slices": (
        lambda m, x: m.line(m.a(x)[1, None, -3::2, ..., 1:-1, :].clone()),
        "[conv linear]",
    ),
    "pieces": (lambda m, x: torch.sub(*m.a(x).chunk(2, 1)).unbind(-1)[1] * 2, "[conv sub affine]"),
    "pooling": (lambda m, x: m.b(m.pool(m.a(x))), "[conv max_pool conv]"),
    "pooling NaN": (lambda m, x: m.a(m.pool(x.log())), ""),
    "NaN from within": (lambda m, x: m.a(x).sqrt().relu(), ""),
    "scaled sum": (lambda m, x: torch.add(m.a(x), x, alpha=2), "[conv]"),
    "transposed convolution": (lambda m, x: m.norm(m.up(m.a(x))).relu(), "[conv conv+relu]"),
    "shared layer": (lambda m, x: m.a(m.norm(m.a(x))).relu(), "[conv conv+relu]"),
    "linear": (
        lambda m, x: {"y": functional.gelu(x + m.line(m.a(x)), approximate="tanh")},
        "[conv linear+add+gelu_tanh]",
    ),
    "scaled layer": (lambda m, x: m.line(x) / 4 * m.line.bias, "[linear]"),
    "product with weights": (lambda m, x: x @ m.line.weight.t().mul(2) @ x.mT, "[linear matmul]"),
    "gelu by hand": (lambda m, x: gelu_by_hand(m.line(x)), "[linear+gelu_tanh]"),
    "quick gelu": (lambda m, x: (y := m.line(x)) * torch.sigmoid(1.7 * y), "[linear+swish]"),
    "rms by hand": (lambda m, x: rms_by_hand(m.line(x), m.line.bias), "[linear rms_norm]"),
    "normalizations": (
        lambda m, x: functional.layer_norm(functional.group_norm(m.a(x), 4), (6,)).softmax(1),
        "[conv group_norm layer_norm softmax]",
    ),
    "flat rows": (
        lambda m, x: m.line(functional.layer_norm(x.sign().abs() * 0.7, (6,), eps=1e-12)),
        "",
    ),
    "numbers": (
        lambda m, x: (1 - m.a(x)).abs().add(1).rsqrt().neg() - 2,
        "[conv affine abs affine power affine affine]",
    ),
    "sign of zero": (lambda m, x: (1 / m.a(x).relu()).clamp(max=10), "[conv+relu]"),
    "a node that we lack": (lambda m, x: m.b(m.a(x).cumsum(1)), "[conv call conv]"),
    "branch on a type": (
        lambda m, x: m.a(x).relu() if isinstance(x, torch.Tensor) else m.b(x),
        "[conv+relu]",
    ),
    "branch on a value": (lambda m, x: m.a(x).relu() if x.sum() > 0 else m.b(x), "conv"),
    "keeps a list": (
        lambda m, x: (m.seen.append(x), m.a(x).relu() * len(m.seen))[1],
        "[conv+relu affine]",
    ),
    "in place on the input": (in_place_on_the_input, "[conv]"),
    "in place on an alias": (in_place_on_an_alias, "[conv conv+add mul]"),
    "input changes before the sum": (input_changes_before_the_sum, "[conv]"),
    "write through a view": (write_through_a_view, "[conv] [conv]"),
    "view sees a later write": (view_sees_a_later_write, "[conv] [conv]"),
    "write to a part": (write_to_a_part, "[conv]"),
    "unassigned write": (unassigned_write, "[conv+relu conv]"),
    "weight changes itself": (weight_changes_itself, "[conv]"),
    "shape changes in place": (shape_changes_in_place, ""),
    "shape changes by an overload": (shape_changes_by_an_overload, ""),
    "counting": (counting, "[conv+relu affine]"),
    "counting in a buffer": (counting_in_a_buffer, "[conv+relu mul]"),
    "write to a list": (write_to_a_list, "[conv] [conv+add]"),
    "write by keyword": (write_by_keyword, "[conv] [conv]"),
    "keys change after their repetition": (
        keys_change_after_their_repetition,
        "[conv call attention]",
    ),
    "write after an idle dropout": (write_after_an_idle_dropout, "[conv] [conv]"),
    "in autocast": (in_autocast, ""),
}


@pytest.mark.parametrize(("body", "plans"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("layouts", ["plain", "input", "weights"])
def test_a_graph_answers_as_its_forward_does(body, plans, layouts):
    model, x = trained(Net(body)), torch.randn(2, C, 6, 6)
    if layouts == "weights":
        model.to(memory_format=torch.channels_last)
    elif layouts == "input":
        x = x.contiguous(memory_format=torch.channels_last)
    fast = optimize(model)
    for _ in range(2):
        compare(fast, model, x, ours=plans)


@pytest.mark.parametrize(
    ("follower", "plan"),
    [
        (nn.SiLU, "conv+silu"),
        (nn.Hardswish, "conv+hardswish"),
        (nn.Hardsigmoid, "conv+hardsigmoid"),
        (lambda: nn.ReLU6(inplace=True), "conv+clamp"),
        (lambda: nn.ELU(0.5), "conv elu"),
        (lambda: nn.LeakyReLU(0.3, inplace=True), "conv+leaky_relu"),
        (lambda: nn.GELU("tanh"), "conv+gelu_tanh"),
        (lambda: nn.Sequential(nn.Dropout(), nn.ReLU(inplace=True)), "conv+relu"),
        (lambda: nn.BatchNorm2d(C, eps=0.5, affine=False), "conv"),
        (lambda: nn.BatchNorm2d(C, track_running_stats=False), "conv"),
        (lambda: nn.MaxPool2d(2, return_indices=True), "conv"),
        (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), "conv avg_pool"),
        (lambda: nn.AdaptiveAvgPool2d((3, 2)), "conv adaptive_avg_pool"),
        (lambda: nn.RMSNorm((4, 4)), "conv rms_norm"),
    ],
)
def test_each_module_that_follows_a_layer(follower, plan):
    model, x = nn.Sequential(nn.Conv2d(C, C, 3), follower()).eval(), torch.randn(2, C, 6, 6) * 3
    compare(optimize(model), model, x, ours=f"[{plan}]")


def test_a_norm_is_not_folded_where_it_takes_another_axis_for_the_channels():
    model = trained(nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)))
    compare(
        fast := optimize(model), model, unbatched := torch.randn(4, 6), ours="[conv batch_norm]"
    )
    compare(fast, model, unbatched[None], ours="[conv]")


class Attending(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.q, self.out = nn.Linear(32, 32), nn.Linear(32, 32)
        self.k, self.v = nn.Linear(32, 32 // groups, bias=False), nn.Linear(32, 32 // groups)
        self.groups = groups

    def forward(self, x, mask=None, is_causal=False):
        q, k, v = (f(x).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if self.groups > 1:
            k, v = (
                t[:, :, None].expand(-1, -1, self.groups, -1, -1).reshape(q.shape) for t in (k, v)
            )
        y = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)
        return self.out(y.transpose(1, 2).reshape(x.shape)).relu()


MASKS = {
    "none": lambda count, n: None,
    "causal": lambda count, n: None,
    "hiding nothing": lambda count, n: torch.ones(count, 1, 1, n, dtype=torch.bool),
    "with blind rows": lambda count, n: (torch.rand(count, 1, n, n) > 0.3).tril(-1),
    "added": lambda count, n: torch.randn(n, n).masked_fill(torch.eye(n) > 0, -torch.inf),
}


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kind", MASKS)
def test_attention_over_changing_sizes(kind, groups):
    fast = optimize(model := Attending(groups).eval())
    for count, n in ((2, 5), (3, 40), (2, 300), (5, 21), (5, 21), (4, 2), *[(3, 19)] * 34):
        options = {"mask": MASKS[kind](count, n), "is_causal": kind == "causal"}
        both = (lambda x, m=m, options=options: m(x, **options) for m in (fast, model))
        compare(*both, torch.randn(count, n, 32), ours="[linear attention linear+relu]")
    assert pc.stats().promotions and "captured 1 graph," in summary(fast)


def test_a_write_that_only_an_operators_schema_declares_is_seen():
    def body(m, x):
        y, noise = m.a(x), m.b(x)
        torch._C._nn.rrelu_with_noise(y, noise, 0.25, 0.25, True)
        return m.c(noise)

    model = Net(body).eval()
    compare(optimize(model), model, torch.randn(2, C, 5, 6), ours=3)


class Rebinding(nn.Module):
    def __init__(self, is_view_kept):
        super().__init__()
        self.line, self.is_view_kept = nn.Linear(4, 4), is_view_kept
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        before = self.mean.unsqueeze(0)
        y = self.line(x - before)
        self.mean.data = self.mean + 1
        return y + (before if self.is_view_kept else self.mean.unsqueeze(0))


@pytest.mark.parametrize("is_view_kept", [False, True])
def test_a_view_keeps_the_memory_that_its_base_had_before_data_was_assigned(is_view_kept):
    fast, x = optimize(model := Rebinding(is_view_kept).eval()), torch.randn(3, 4)
    with torch.no_grad():
        for _ in range(3):
            assert_same(fast(x), model(x))


class Accumulating(Rebinding):
    def forward(self, x):
        self.mean.view(-1).add_(self.line(x)[0])
        self.mean.data = self.mean * 2
        return self.mean + x


def test_a_write_through_a_view_counts_though_data_is_assigned_later():
    fast, x = optimize(model := Accumulating(False).eval()), torch.randn(3, 4)
    with torch.no_grad():
        assert_same(fast(x), model(x))
