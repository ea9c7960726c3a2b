"""Where Dynamo foretells other strides than a kernel gives, the kernel's count."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from primitive_cache.torch import optimize, summary
from support.torches import assert_same, compare, trained


class Net(nn.Module):
    def __init__(self, step, tail):
        super().__init__()
        self.line, self.norm, self.step, self.tail = nn.Linear(4, 4), nn.BatchNorm1d(4), step, tail

    def forward(self, x):
        return self.tail(self.step(self, self.line(x).permute(0, 3, 1, 2)))


def write_flattened(y):
    y.flatten(1).mul_(2)
    return y


def write_turned(y):
    y.movedim(1, -1).contiguous().mul_(2)
    return y


STEPS = {
    "batch_norm": lambda m, y: m.norm(y.flatten(2)),
    "max_pool1d": lambda m, y: functional.max_pool1d(y.flatten(2), 2),
    "rrelu": lambda m, y: functional.rrelu(y),
    "special": lambda m, y: torch.special.xlog1py(y.contiguous(), y.abs()),
    "aten": lambda m, y: torch.ops.aten.max_pool1d(y.flatten(2), [2]),
    "aten overload": lambda m, y: torch.ops.aten.roll.default(y, [1], [2]),
    "roll": lambda m, y: y.roll(1, 2).contiguous(),
    "channel_shuffle": lambda m, y: functional.channel_shuffle(y, 2) * 2,
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(
    "tail", [write_flattened, write_turned, lambda y: y + 1 if y.is_contiguous() else y]
)
def test_strides_views_and_branches_are_eagers(step, tail):
    fast = optimize(model := trained(Net(step, tail)))
    for shape in ((2, 3, 5, 4), (3, 6, 2, 4)):
        compare(fast, model, torch.randn(shape), ours=1)


def test_sizes_that_a_probed_step_takes_still_vary():
    def step(m, y):
        return y.reshape(y.transpose(1, 3).shape).roll(y.shape[2], 1) / y.shape[0] ** 0.5

    fast = optimize(model := Net(step, torch.tanh).eval())
    for shape in ((2, 3, 5, 4), (3, 6, 7, 4)):
        compare(fast, model, torch.randn(shape), ours=1)
    assert "captured 1 graph," in summary(fast)


@pytest.mark.parametrize("pool", [nn.MaxPool1d(2), nn.MaxPool1d(3, 2, 1, ceil_mode=True)])
def test_a_1d_max_pooling_is_captured_once(pool):
    fast = optimize(model := nn.Sequential(nn.Conv1d(4, 4, 3), pool).eval())
    for length in (20, 31, 44):
        compare(fast, model, torch.randn(2, 4, length), ours="[conv max_pool]")
    assert "captured 1 graph," in summary(fast)


def test_the_backend_leaves_such_a_graph_to_pytorch():
    model = trained(Net(STEPS["roll"], write_flattened))
    with pytest.warns(RuntimeWarning, match="misjudges a result's strides"):
        compiled = torch.compile(model, backend="primitive_cache")
        compare(compiled, model, torch.randn(2, 3, 5, 4), ours=0)


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        lambda y: y.sigmoid().bernoulli(),
        lambda y: write_flattened(torch.poisson(y.abs())),
        lambda y: write_flattened(functional.rrelu(y, training=True)),
        lambda y: torch.ops.aten.uniform(y),
    ],
)
def test_a_capture_draws_no_random_numbers(draw):
    fast, x = optimize(model := Net(lambda m, y: y, draw).eval()), torch.randn(2, 3, 5, 4)
    results = []
    for each in (fast, model):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append((each(x), torch.rand(3)))
    assert_same(*results)


def test_a_step_that_takes_no_zeros_is_captured():
    def step(m, y):
        return y.floor().long() // (y.abs().long() + 1)

    fast = optimize(model := Net(step, torch.tanh).eval())
    compare(fast, model, torch.randn(2, 3, 5, 4), ours=1)
