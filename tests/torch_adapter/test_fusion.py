import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from primitive_cache.bench.speed.models import ResNet18
from primitive_cache.torch import optimize, summary
from support.torches import compare, trained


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


BODIES = {
    "chain": lambda m, x: m.c(functional.max_pool2d(functional.gelu(m.b(m.norm(m.a(x)))), 2)),
    "residual first": lambda m, x: functional.silu(x + m.b(m.a(x).relu())),
    "residual last": lambda m, x: functional.leaky_relu(m.b(m.a(x)) + x, 0.2),
    "two branches": lambda m, x: m.c(torch.cat([(m.a(x) + m.b(x)).relu()] * 2)),
    "branches as the result": lambda m, x: m.a(x) + m.b(x),
    "used twice": lambda m, x: ((y := m.a(x)).relu(), m.b(y), y + y),
    "broadcast residual": lambda m, x: m.b(m.a(x)) + x.mean((2, 3), keepdim=True),
    "broadcast result": lambda m, x: m.b(functional.adaptive_avg_pool2d(m.a(x), 1)) + x,
    "number as residual": lambda m, x: m.b(m.a(x)) + x.size(1),
    "transposed residual": lambda m, x: x.transpose(2, 3) + m.b(m.a(x)),
    "linear after a channels-last residual": lambda m, x: x + m.line(x),
    "lone gelu": lambda m, x: m.a(functional.gelu(x * 2, approximate="tanh")),
    "pooling": lambda m, x: m.b(m.pool(m.a(x))),
    "pooling NaN": lambda m, x: m.pool(x.log()),
    "scaled sum": lambda m, x: torch.add(m.a(x), x, alpha=2),
    "transposed convolution": lambda m, x: m.norm(m.up(m.a(x))).relu(),
    "shared layer": lambda m, x: m.a(m.norm(m.a(x))).relu(),
    "linear": lambda m, x: {"y": functional.gelu(x + m.line(m.a(x)), approximate="tanh")},
    "branch on a type": lambda m, x: (
        m.a(x).relu() if isinstance(x, torch.Tensor) else m.b(x).relu()
    ),
    "is_tensor": lambda m, x: m.a(x).relu() if torch.is_tensor(x) else m.b(x).relu(),
    "type": lambda m, x: m.a(x).relu() if type(x) is torch.Tensor else m.b(x).relu(),
    "branch on a value": lambda m, x: m.a(x).relu() if x.sum() > 0 else m.b(x),
    "keeps a list": lambda m, x: (m.seen.append(x), m.a(x).relu() * len(m.seen))[1],
    **{
        f.__name__: f
        for f in (in_place_on_the_input, in_place_on_an_alias, input_changes_before_the_sum)
    },
    **{f.__name__: f for f in (counting, counting_in_a_buffer, in_autocast)},
}


@pytest.mark.parametrize("layouts", ["plain", "input", "weights"])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_graph_answers_as_its_forward_does(body, layouts):
    torch.manual_seed(0)
    model, x = trained(Net(body)), torch.randn(2, 4, 6, 6)
    if layouts == "weights":
        model.to(memory_format=torch.channels_last)
    elif layouts == "input":
        x = x.contiguous(memory_format=torch.channels_last)
    fast = optimize(model)
    for _ in range(2):
        compare(fast, model, x)


def test_view_optional_arguments_and_a_later_eval():
    model = Net(lambda m, x: torch.flatten(m.b(m.norm(m.a(x)).relu()).view(2, 4, -1), 1))
    fast = trained(optimize(model))
    model.eval().load_state_dict(fast.state_dict())
    assert "fused Conv2d + batch norm + activation [1]: a" in summary(fast)
    compare(fast, model, torch.randn(2, 4, 6, 6), ours=2)
    compare(fast, model, torch.randn(2, 4, 6, 6), torch.ones(1), ours=2)
    assert all(snapshot.holds() for snapshot in fast.forward._snapshots)


OUTSIDE = []


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: m.a(x).relu() * random.random(), "differs from call to call"),
        (lambda m, x: m.a(x).relu() + torch.rand(1), "makes tensors of its own"),
        (lambda m, x: (OUTSIDE.append(x), m.a(x).relu())[1], "stores values outside"),
    ],
)
def test_a_forward_with_effects_is_not_frozen(body, reason):
    fast = optimize(Net(body).eval())
    assert reason in summary(fast) and "forward" not in vars(fast)
