"""Equal layers share their kernels, and still each runs on its own weights."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from primitive_cache.torch import optimize
from support.graphs import poison
from support.torches import compare


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.joined, self.up, self.down = nn.Linear(16, 48), nn.Linear(16, 24), nn.Linear(24, 16)
        self.norm = nn.LayerNorm(16)
        nn.init.normal_(self.norm.weight)

    def forward(self, x, mask):
        heads = self.joined(x).view(*x.shape[:2], 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], mask)
        x = self.norm(x + mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


class Stack(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.start, self.common = kind, nn.Linear(16, 16), nn.Linear(16, 16)
        layers = [Layer()] * 6 if kind == "all weights shared" else [Layer() for _ in range(6)]
        self.layers = nn.ModuleList(layers)

    def forward(self, x, mask):
        first = x = self.start(x).tanh()
        mask, kept = mask * 2, []
        for layer in self.layers:
            x = layer(x, mask)
            if self.kind == "one weight shared":
                x = self.common(x.tanh())
            elif self.kind == "the first value read throughout":
                x = x * first
            kept.append(x)
        return kept if self.kind == "all values kept" else x


@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        "all weights shared",
        "one weight shared",
        "the first value read throughout",
        "all values kept",
    ],
)
def test_equal_layers_answer_as_pytorch_does(kind):
    fast = optimize(model := Stack(kind).eval())
    shapes = [(2, 5), (3, 7), (4, 9), (5, 130), *[(3, 7)] * 40]
    for count, length in shapes:
        x, mask = torch.randn(count, length, 16), torch.randn(count, 1, length, length)
        poison()
        compare(fast, model, x, mask, ours=25 if kind == "one weight shared" else 19)


class Turned(nn.Module):
    """The first layer's input is a view of what every layer reads."""

    def __init__(self):
        super().__init__()
        self.start, self.lines = nn.Linear(8, 8), nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, x):
        first = self.start(x)
        x = first.t()
        for line in self.lines:
            x = (line(x).tanh() * first).t()
        return x + 1


def test_a_value_that_all_layers_read_is_not_taken_for_the_one_passed_on():
    compare(optimize(model := Turned().eval()), model, torch.randn(8, 8), ours=6)


def test_layers_that_shrink_their_input_are_each_planned():
    model = nn.Sequential(*(nn.Conv1d(4, 4, 3) for _ in range(6))).eval()
    compare(optimize(model), model, torch.randn(2, 4, 30), ours=6)


class Rotary(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.view = view
        self.lines = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, x, angles):
        for line in self.lines:
            x = line(x) * self.view(angles)
        return x


@pytest.mark.parametrize(
    "view", [lambda x: x.unsqueeze(1), lambda x: x[:, None], lambda x: x.view(2, 1, 5, 8)]
)
def test_layers_that_each_take_a_view_of_one_input_are_equal(view):
    x, angles = torch.randn(2, 3, 5, 8), torch.randn(2, 5, 8)
    compare(optimize(model := Rotary(view).eval()), model, x, angles, ours=5)
