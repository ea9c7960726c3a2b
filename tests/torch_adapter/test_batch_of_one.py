"""A first call with a larger batch captures the graph for a batch of one too, and does no more."""

import gc
import random
import warnings
from collections import namedtuple

import pytest
import torch
from torch import nn

from primitive_cache.torch import optimize, summary
from primitive_cache.torch.capture import batch_of_one
from support.torches import assert_same, compare

X = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))


LOOP = [X]
LOOP.append(LOOP)


class Scaled(namedtuple("Scaled", "x")):
    def __new__(cls, x):
        return super().__new__(cls, x.div_(255))


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.line, self.body, self.seen = nn.Linear(4, 4), body, []
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


@pytest.fixture
def for_any_model(monkeypatch):
    monkeypatch.setattr(batch_of_one, "FEWEST_NODES", 0)


def graphs(model):
    return int(summary(model).partition("captured ")[2].split()[0])


@pytest.mark.parametrize(("layers", "first"), [(2, 1), (30, 2)])
def test_a_large_model_has_its_graph_for_one_row_after_the_first_call(layers, first):
    model = Net(lambda m, x: m.line(x) if len(x) == 1 else -m.line(x))
    model.line = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(4, 4), nn.Tanh())))
    fast = optimize(model.eval())
    compare(fast, model, X, ours=layers)
    assert graphs(fast) == first and gc.isenabled()
    compare(fast, model, torch.randn(1, 7, 4), ours=layers)
    assert graphs(fast) == 2


def with_effects(m, features, *, scale):
    m.calls.add_(1)
    m.seen.append(1)
    features["x"].mul_(scale)
    features["y"] = m.line(features["x"]) + torch.rand(4)
    return features


def without_a_graph(m, features, *, scale):
    if len(features["x"]) == 1:
        m.seen.append(1)
        return features
    return with_effects(m, features, scale=scale)


def with_pythons_numbers(m, features, *, scale):
    return with_effects(m, features, scale=random.random() if len(features["x"]) == 1 else scale)


def failing(m, features, *, scale):
    return with_effects(m, features, scale=features["x"][1].clone())


@pytest.mark.usefixtures("for_any_model")
@pytest.mark.parametrize(
    ("body", "count"),
    [(with_effects, 2), (without_a_graph, 1), (with_pythons_numbers, 1), (failing, 1)],
)
def test_it_has_no_effect(body, count):
    fast, states = optimize(model := Net(body).eval()), []
    for each in (fast, model):
        torch.manual_seed(0), random.seed(0)
        with torch.no_grad():
            result = each({"x": X.clone()}, scale=2)
        states.append((result, each.calls, each.seen, torch.rand(1), random.random()))
    assert_same(*states)
    assert graphs(fast) == count


@pytest.mark.usefixtures("for_any_model")
def test_captures_go_on_after_it_has_failed():
    fast = optimize(model := Net(lambda m, x: m.line(x) + x[2]).eval())
    for x in (X, X, X[:, 0], X[:, :1]):
        compare(fast, model, x, ours=1)
    assert graphs(fast) == 3 and "fell back" not in summary(fast)
    with torch.no_grad(), pytest.raises(IndexError):
        fast(X[:1])


@pytest.mark.usefixtures("for_any_model")
def test_it_shows_no_warning():
    def body(m, x):
        return nn.functional.mse_loss(m.line(x)[:, 0, 0].squeeze(), x[:, 0, 0])

    fast = optimize(Net(body).eval())
    with torch.no_grad(), warnings.catch_warnings(record=True) as shown:
        warnings.filterwarnings("always", "Using a target size")
        fast(X)
        assert graphs(fast) == 2 and not [w for w in shown if w.category is UserWarning]
        fast(X[:1])
        assert [w for w in shown if w.category is UserWarning]


@pytest.mark.usefixtures("for_any_model")
def test_a_model_that_ignores_its_batch_runs_once():
    def body(m, x):
        return m.line(m.calls.add_(1).expand(2, 4))

    fast = optimize(Net(body).eval())
    with torch.no_grad():
        fast(X)
    assert fast.calls == 1


@pytest.mark.parametrize(
    "arguments",
    [
        *((x,) for x in (2, X[:1], X.to_sparse(), X.transpose(0, 1), Scaled(X.clone()), LOOP)),
        *((X, other) for other in (X[:2], X[:, 0, 0], object())),
    ],
)
def test_other_arguments_are_no_batch(arguments):
    assert batch_of_one.first_row(arguments) == ()
