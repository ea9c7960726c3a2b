"""A model that reads one token computes no others after its last step that mixes them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from primitive_cache.graph.planner.sizes import hint_of
from primitive_cache.graph.planner.walk import PLANNERS
from primitive_cache.torch import optimize
from support.torches import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:little or nothing")


class Classifier(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(8, 24), nn.Linear(24, 8), nn.Linear(8, 3)
        self.norm, self.drop, self.body = nn.LayerNorm(8), nn.Dropout(), body

    def feed(self, x):
        return self.norm(self.drop(self.down(functional.gelu(self.up(x)))) + x)

    def forward(self, x):
        return self.body(self, x)


@pytest.fixture
def tokens(monkeypatch):
    """How many tokens of each text the widest layer is planned for."""
    found, linear = set(), PLANNERS["linear"]

    def spy(a, options, *values):
        if values[1].tensor.shape[0] == 24:
            found.add(hint_of(values[0].tensor.shape[1]))
        return linear(a, options, *values)

    monkeypatch.setitem(PLANNERS, "linear", spy)
    return found


def check(body):
    fast = optimize(model := Classifier(body).eval())
    for x in (torch.randn(2, 5, 8), torch.randn(3, 9, 8), torch.randn(9, 3, 8).transpose(0, 1)):
        with torch.no_grad():
            assert_same(fast(x.clone()), model(x.clone()))


def by_root_mean_square(m, x):
    y = m.down(m.up(x))
    return m.head((y * y.pow(2).mean(2, keepdim=True).rsqrt() * m.norm.weight)[:, 0])


def input_changes_later(m, x):
    y = m.feed(x)
    x += 1
    return m.head(y[:, 0]), x


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.head(m.feed(x)[:, 0]),
        lambda m, x: m.head(m.drop(m.feed(x)[:, -1, :])),
        lambda m, x: m.head(m.feed(x)[:, -3]),
        lambda m, x: m.head(m.feed(x)[:, -1:]),
        lambda m, x: m.head(m.feed(x.softmax(1))[:, 2]),
        by_root_mean_square,
    ],
)
def test_only_the_token_that_is_read_is_computed(body, tokens):
    check(body)
    assert tokens == {1}


def also_returned(m, x):
    y = m.feed(x)
    return m.head(y[:, 0]), y


def read_twice(m, x):
    y = m.feed(x)
    return m.head(y[:, 0] + y[:, 1])


def written_between(m, x):
    y = m.feed(x)
    y[:, 0] = y[:, 1]
    return m.head(y[:, 0])


@pytest.mark.parametrize(
    "body",
    [
        also_returned,
        read_twice,
        written_between,
        lambda m, x: m.feed(x)[:, 0],  # Its strides show.
        lambda m, x: m.feed(x)[:, :, 0].tanh(),
        lambda m, x: m.head(m.feed(x)[:, 1:]),
        lambda m, x: m.head(m.feed(x).softmax(1)[:, 0]),
        lambda m, x: m.head((m.feed(x) + x.mean(1, keepdim=True))[:, 1]),
        lambda m, x: m.head(functional.layer_norm(m.feed(x), x.shape[1:])[:, 0]),
    ],
)
def test_all_tokens_are_computed_where_the_others_count(body, tokens):
    check(body)
    assert tokens == {5}  # The plan for the first length serves the others.


def test_a_later_write_to_an_operand_comes_too_late():
    check(input_changes_later)
