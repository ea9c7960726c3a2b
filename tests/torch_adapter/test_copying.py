"""The copy that `optimize` makes has functions that refer to it, and not to the original."""

import pytest
import torch
from torch import nn

from primitive_cache.torch import optimize
from support.torches import compare


def by_closure(model):
    return lambda module, args, y: model.seen.update(y=y)


def by_its_dict(model):
    seen = model.seen
    return lambda module, args, y: seen.update(y=y)


def by_default(model):
    return lambda module, args, y, owner=model: owner.seen.update(y=y)


def by_keyword(model):
    return lambda *args, owner=model: owner.seen.update(y=args[2])


def by_recursion(model):
    def store(y, depth):
        return store(y, depth - 1) if depth else model.seen.update(y=y)

    return lambda module, args, y: store(y, 2)


def by_decorator(model):
    return torch.no_grad()(by_closure(model))


class Features(nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.net, self.seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), {}
        self.net[1].register_forward_hook(hook(self))

    def forward(self, x):
        return self.net(x) + self.seen["y"]


@pytest.mark.parametrize(
    "hook", [by_closure, by_its_dict, by_default, by_keyword, by_recursion, by_decorator]
)
def test_a_hook_writes_to_the_copy(hook):
    fast = optimize(model := Features(hook).eval())
    with torch.no_grad():
        fast(torch.randn(2, 4))
    assert not model.seen
    compare(fast, model, torch.randn(3, 4), ours=2)


def test_a_hook_still_writes_to_what_is_no_part_of_the_model():
    outputs, calls = [], 0

    def hook(model):
        def store(module, args, y):
            nonlocal calls
            calls += 1
            outputs.append(y)
            model.seen["y"] = y

        return store

    fast = optimize(model := Features(hook).eval())
    compare(fast, model, torch.randn(3, 4), ours=2)
    assert len(outputs) == calls == 2


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_function_that_calls_layers_calls_those_of_the_copy(is_listed):
    class Steps(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
            self.step, self.steps = lambda x: self.a(x), [lambda x: self.a(x)]

        def forward(self, x):
            return self.b(self.steps[0](x) if is_listed else self.step(x))

    fast, other = optimize(Steps().eval()), Steps()
    fast.load_state_dict(other.state_dict())
    compare(fast, other, torch.randn(3, 4), ours=2)
