import random
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional

from primitive_cache.bench.speed.models import ResNet18
from primitive_cache.torch import optimize, summary
from support.torches import assert_same, compare, steps, trained


def test_resnet_runs_as_one_primitive_per_layer(cache):
    torch.manual_seed(0)
    model = trained(ResNet18())
    fast = optimize(model)
    compare(fast, model, torch.randn(2, 3, 40, 52) / 100, ours=22)
    assert "fused Conv2d + batch norm + residual add + activation [8]" in summary(fast)
    assert sum("reorder" in plan.implementation for plan, _ in cache._slots.values()) <= 2


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
        self.up, self.line = nn.ConvTranspose2d(4, 4, 2, 2, groups=2), nn.Linear(6, 6)
        self.norm, self.body, self.calls, self.seen = nn.BatchNorm2d(4), body, 0, []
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


class Case:
    """A forward, what runs as `steps` names it, and how the summary goes on after the layers.

    ReLU runs as an ELU. A sum that is fused in the summary and not in the steps was declined.
    """

    def __init__(self, body, steps, *notes, channels_last_steps=None):
        self.body, self.steps, self.notes = body, steps, notes
        self.channels_last_steps = channels_last_steps or steps


NORM, ADD, ACT = " + batch norm", " + residual add", " + activation"
CONV, LINE = "fused Conv2d", "fused Linear"
ASKS_FOR_TYPE = "did not fuse across Net: it branches on a value's type"
HAS_STATE = "did not fuse across Net: its forward changes its attributes"

CASES = {
    "chain": Case(
        lambda m, x: m.c(functional.max_pool2d(functional.gelu(m.b(m.norm(m.a(x)))), 2)),
        "conv conv+gelu conv",
        f"{CONV}{NORM} [1]: a",
        f"{CONV}{ACT} [1]: b",
    ),
    "residual first": Case(
        lambda m, x: functional.silu(x + m.b(m.a(x).relu())),
        "conv+elu conv+add+silu",
        f"{CONV}{ACT} [1]: a",
        f"{CONV}{ADD}{ACT} [1]: b",
    ),
    "residual last": Case(
        lambda m, x: functional.leaky_relu(m.b(m.a(x)) + x, 0.2),
        "conv conv+add+leaky_relu",
        f"{CONV}{ADD}{ACT} [1]: b",
    ),
    "hardswish": Case(
        lambda m, x: functional.hardswish(m.a(x)), "conv+hardswish", f"{CONV}{ACT} [1]: a"
    ),
    "norm after the sum": Case(
        lambda m, x: m.norm(m.a(x) + x), "conv+add torch_norm", f"{CONV}{ADD} [1]: a"
    ),
    "two branches": Case(
        lambda m, x: m.c(torch.cat([(m.a(x) + m.b(x)).relu()] * 2)),
        "conv conv+add+elu conv",
        f"{CONV}{ADD}{ACT} [1]: b",
    ),
    "branches as the result": Case(
        lambda m, x: m.a(x) + m.b(x), "conv conv+add", f"{CONV}{ADD} [1]: b"
    ),
    "used twice": Case(lambda m, x: ((y := m.a(x)).relu(), m.b(y), y + y), "conv conv"),
    "broadcast residual": Case(
        lambda m, x: x.mean((2, 3), keepdim=True) + m.b(x), "conv", f"{CONV}{ADD} [1]: b"
    ),
    "broadcast result": Case(
        lambda m, x: m.b(functional.adaptive_avg_pool2d(m.a(x), 1)) + x,
        "conv conv",
        f"{CONV}{ADD} [1]: b",
    ),
    "number as residual": Case(lambda m, x: x.size(1) + m.b(x), "conv", f"{CONV}{ADD} [1]: b"),
    "residual made after the layer": Case(
        lambda m, x: m.b(m.a(x)) + x.mean((2, 3), keepdim=True), "conv conv"
    ),
    "number made after the layer": Case(lambda m, x: m.b(m.a(x)) + x.size(1), "conv conv"),
    "broadcast residual between layers": Case(
        lambda m, x: (lambda mean: m.b(m.a(x)) + mean)(x.mean((2, 3), keepdim=True)),
        "conv conv",
        f"{CONV}{ADD} [1]: b",
    ),
    "transposed residual": Case(
        lambda m, x: x.transpose(2, 3) + m.b(m.a(x)), "conv conv", f"{CONV}{ADD} [1]: b"
    ),
    "linear after a channels-last residual": Case(
        lambda m, x: x + m.line(x),
        "linear+add",
        f"{LINE}{ADD} [1]: line",
        channels_last_steps="linear",
    ),
    "lone gelu": Case(
        lambda m, x: m.a(functional.gelu(x * 2, approximate="tanh")),
        "unary conv",
        "replaced gelu",
        channels_last_steps="conv",
    ),
    "pooling": Case(lambda m, x: m.b(m.pool(m.a(x))), "conv max_pool conv", "replaced max_pool2d"),
    "pooling NaN": Case(lambda m, x: m.pool(x.log()), "", "replaced max_pool2d"),
    "scaled sum": Case(lambda m, x: torch.add(m.a(x), x, alpha=2), "conv"),
    "transposed convolution": Case(
        lambda m, x: m.norm(m.up(m.a(x))).relu(),
        "conv conv+elu",
        f"fused ConvTranspose2d{NORM}{ACT} [1]: up",
    ),
    "shared layer": Case(
        lambda m, x: m.a(m.norm(m.a(x))).relu(),
        "conv conv+elu",
        f"{CONV}{NORM} [1]: a",
        f"{CONV}{ACT} [1]: a",
    ),
    "linear": Case(
        lambda m, x: {"y": functional.gelu(x + m.line(m.a(x)), approximate="tanh")},
        "conv linear+add+gelu_tanh",
        f"{LINE}{ADD}{ACT} [1]: line",
        channels_last_steps="conv linear",
    ),
    "branch on a type": Case(
        lambda m, x: m.a(x).relu() if isinstance(x, torch.Tensor) else m.b(x).relu(),
        "conv",
        ASKS_FOR_TYPE,
    ),
    "is_tensor": Case(
        lambda m, x: m.a(x).relu() if torch.is_tensor(x) else m.b(x).relu(), "conv", ASKS_FOR_TYPE
    ),
    "type": Case(
        lambda m, x: m.a(x).relu() if type(x) is torch.Tensor else m.b(x).relu(),
        "conv",
        ASKS_FOR_TYPE,
    ),
    "branch on a value": Case(
        lambda m, x: m.a(x).relu() if x.sum() > 0 else m.b(x),
        "conv",
        "did not fuse across Net: torch.fx cannot trace it",
    ),
    "keeps a list": Case(
        lambda m, x: (m.seen.append(x), m.a(x).relu() * len(m.seen))[1], "conv", HAS_STATE
    ),
    "in place on the input": Case(in_place_on_the_input, "conv"),
    "in place on an alias": Case(in_place_on_an_alias, "conv conv"),
    "input changes before the sum": Case(input_changes_before_the_sum, "conv"),
    "counting": Case(counting, "conv", HAS_STATE),
    "counting in a buffer": Case(counting_in_a_buffer, "conv", HAS_STATE),
    "in autocast": Case(
        in_autocast, "", "did not fuse across Net: it turns on gradients or autocast"
    ),
}


@pytest.mark.parametrize("layouts", ["plain", "input", "weights"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_graph_answers_as_its_forward_does(case, layouts):
    torch.manual_seed(0)
    model, x, expected = trained(Net(case.body)), torch.randn(2, 4, 6, 6), case.steps
    if layouts == "weights":
        model.to(memory_format=torch.channels_last)
    elif layouts == "input":
        x = x.contiguous(memory_format=torch.channels_last)
        expected = case.channels_last_steps
    fast = optimize(model)
    for _ in range(2):
        compare(fast, model, x, ours=len(expected.replace("torch_norm", "").split()))
    assert steps(fast, x) == expected
    lines = summary(fast).splitlines()
    assert lines[0] == "replaced Conv2d [3]: a, b, c"
    for line, note in zip(lines[3:], case.notes, strict=True):
        assert line.startswith(note)


def hooked(module):
    module.register_forward_hook(lambda module, args, y: y + 1)
    return module


@pytest.mark.parametrize(
    ("follower", "expected"),
    [
        (nn.SiLU, "conv+silu"),
        (nn.Hardswish, "conv+hardswish"),
        (lambda: nn.LeakyReLU(0.3), "conv+leaky_relu"),
        (lambda: nn.GELU("tanh"), "conv+gelu_tanh"),
        (lambda: nn.Sequential(nn.Dropout(), nn.ReLU()), "conv+elu"),
        (lambda: nn.BatchNorm2d(4, eps=0.5, affine=False), "conv"),
        (lambda: nn.BatchNorm2d(4, track_running_stats=False), "conv torch_norm"),
        (lambda: nn.MaxPool2d(2, return_indices=True), "conv"),
        (lambda: hooked(nn.ReLU()), "conv"),
    ],
)
def test_each_module_that_follows_a_layer(follower, expected):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), follower()).eval(), torch.randn(2, 4, 6, 6) * 3
    fast = optimize(model.to(memory_format=torch.channels_last))
    compare(fast, model, x, ours=1)
    assert steps(fast, x) == expected


def test_a_norm_is_not_folded_where_it_takes_another_axis_for_the_channels():
    model = trained(nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)))
    fast, unbatched = optimize(model), torch.randn(4, 6)
    compare(fast, model, unbatched, ours=1)
    assert (steps(fast, unbatched), steps(fast, unbatched[None])) == ("conv torch_norm", "conv")


def test_the_parts_of_an_untraceable_model_are_fused():
    model, x = Net(lambda m, x: m.a(x) if x.sum() > 0 else x), torch.ones(2, 4, 6, 6)
    model.a = nn.Sequential(model.a, nn.ReLU())
    compare(fast := optimize(model.eval()), model, x, ours=1)
    assert steps(fast, x) == "conv+elu"


def test_a_graph_frees_each_value_after_its_last_use():
    model, alive = nn.Sequential(*(nn.Linear(4, 4) if i % 2 else nn.Tanh() for i in range(4))), []
    model.extend([nn.ReLU(), nn.Tanh()])
    model[0].register_forward_hook(lambda module, args, y: alive.append(weakref.ref(y)))
    model[-1].register_forward_hook(lambda module, args, y: alive.append(alive[0]() is not None))
    assert steps(optimize(model.eval()), torch.ones(4)) == "linear linear+elu"
    assert alive[1] is False


def test_view_optional_arguments_and_a_later_eval():
    model = Net(lambda m, x: torch.flatten(m.b(m.norm(m.a(x)).relu()).view(2, 4, -1), 1))
    fast = trained(optimize(model))
    model.eval().load_state_dict(fast.state_dict())
    assert "fused Conv2d + batch norm + activation [1]: a" in summary(fast)
    compare(fast, model, torch.randn(2, 4, 6, 6), ours=2)
    compare(fast, model, torch.randn(2, 4, 6, 6), torch.ones(1), ours=2)
    assert steps(fast, torch.randn(2, 4, 6, 6)) == "conv+elu conv"
    assert steps(fast, torch.randn(2, 4, 6, 6), torch.ones(1)) == "conv torch_norm conv"
    with torch.no_grad():
        assert_same(fast(x := torch.randn(2, 4, 6, 6), shift=1), model(x, shift=1))


OUTSIDE = []


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: m.a(x).relu() * random.random(), "differs from call to call"),
        (lambda m, x: m.a(x).relu() + torch.rand(1), "makes tensors of its own"),
        (lambda m, x: (print("called"), m.a(x).relu())[1], "it prints"),
        (lambda m, x: OrderedDict(y=m.a(x).relu()), "passes on a OrderedDict"),
        (lambda m, x: (OUTSIDE.append(x), m.a(x).relu())[1], "stores values outside"),
    ],
)
def test_a_forward_with_effects_is_not_frozen(body, reason):
    fast = optimize(Net(body).eval())
    assert reason in summary(fast) and "forward" not in vars(fast)
