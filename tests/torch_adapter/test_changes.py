"""A change to a model, its classes or its globals after a capture reaches the answer."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from primitive_cache.torch import optimize, summary
from support.torches import assert_same

SHIFT = 1.0


def scaled(x, factor=2.0, *, sign=1):
    return x * factor * sign


class Other(nn.Module):
    def forward(self, x):
        return x.cos()


class Gate(nn.Module):
    power = 1

    def forward(self, x):
        return self.squashed(x) ** self.power * (3 if hasattr(self, "extra") else 1)

    def squashed(self, x):
        return x.sigmoid()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8), Gate(), nn.Linear(8, 8), nn.Dropout(1.0)])
        self.named = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Softplus()})
        self.register_buffer("offset", torch.ones(8))
        self.scale, self.steps, self.options = 2.0, [1, 2], {"flip": False}

    def forward(self, x):
        for layer in (*self.layers, *self.named.values()):
            x = layer(x)
        for step in self.steps:
            x = x + step
        if x.shape[0] > 6:
            x = -x
        x = x.flip(1) if self.options["flip"] else x
        return scaled(x * self.scale + self.offset.float().sum()) + SHIFT


def put(tensor, value):
    tensor.data = value


CHANGES = {
    "number": lambda m, _: setattr(m, "scale", 3.0),
    "item of a list": lambda m, _: m.steps.__setitem__(0, 7),
    "length of a list": lambda m, _: m.steps.append(5),
    "item of a dict": lambda m, _: m.options.update(flip=True),
    "new attribute": lambda m, _: setattr(m.layers[1], "extra", None),
    "shadowed attribute": lambda m, _: setattr(m.layers[1], "power", 2),
    "class attribute": lambda _, patch: patch.setattr(Gate, "power", 3),
    "method": lambda _, patch: patch.setattr(Gate, "forward", Other.forward),
    "helper method": lambda _, patch: patch.setattr(Gate, "squashed", Other.forward),
    "call": lambda _, patch: patch.setattr(Gate, "__call__", Other.forward),
    "own forward": lambda m, _: setattr(m.layers[1], "forward", torch.sin),
    "class": lambda m, _: setattr(m.layers[1], "__class__", Other),
    "module": lambda m, _: m.layers.__setitem__(1, Other()),
    "further module": lambda m, _: m.layers.append(Other()),
    "order of modules": lambda m, _: m.named.update({"a": m.named.pop("a")}),
    "mode": lambda m, _: m.layers[3].train(),
    "hook": lambda m, _: m.layers[0].register_forward_hook(lambda _, x, y: y + 1),
    "parameter": lambda m, _: setattr(m.layers[0], "bias", nn.Parameter(torch.ones(8))),
    "no parameter": lambda m, _: setattr(m.layers[0], "bias", None),
    "parametrization": lambda m, _: parametrize.register_parametrization(
        m.layers[0], "weight", Other()
    ),
    "strides": lambda m, _: put(m.layers[0].weight, m.layers[0].weight.data.t()),
    "shape": lambda m, _: put(m.offset, torch.ones(3)),
    "global": lambda _, patch: patch.setattr(sys.modules[__name__], "SHIFT", 4.0),
    "default": lambda _, patch: patch.setattr(scaled, "__defaults__", (5.0,)),
    "code": lambda _, patch: patch.setattr(Gate.squashed, "__code__", Other.forward.__code__),
    "all attributes": lambda m, _: setattr(m, "__dict__", vars(m) | {"scale": 3.0}),
    "keyword default": lambda _, patch: patch.setitem(scaled.__kwdefaults__, "sign", -1),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def warmed(x):
    torch.manual_seed(0)
    fast = optimize(model := Model().eval())
    for _ in range(3):
        assert_same(fast(x), model(x))
    assert "ran 0 plans" not in summary(fast)
    return fast, model


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, monkeypatch):
    fast, model = warmed(x := torch.randn(4, 8))
    before = model(x)
    for each in (fast, model):
        CHANGES[change](each, monkeypatch)
    assert not torch.allclose(model(x), before)
    for _ in range(3):
        assert_same(fast(x), model(x))


def test_sizes_and_dtypes_still_choose_the_graph():
    fast, model = warmed(torch.randn(4, 8))
    for rows in (5, 7, 8, 9, 3, 1, 1, 1, 10):
        assert_same(fast(x := torch.randn(rows, 8)), model(x))
    assert "captured 2 graphs" in summary(fast)
    with pytest.raises(RuntimeError, match="same dtype"):
        fast(torch.randn(4, 8).double())


def test_a_dict_may_change_in_ways_that_no_guard_reads():
    fast, model = warmed(x := torch.randn(4, 8))
    for fast.note in range(3):
        assert_same(fast(x), model(x))
    assert "captured 1 graph," in summary(fast)
    fast.scale = model.scale = 5.0
    assert_same(fast(x), model(x))
    assert "captured 2 graphs" in summary(fast)


def test_a_weight_that_was_replaced_is_let_go_at_the_next_call():
    fast, _ = warmed(x := torch.randn(4, 8))
    fast.layers[0].weight = nn.Parameter(torch.ones(8, 8))
    fast(x), fast(x), fast(x)
    old, fast.layers[0].weight = weakref.ref(fast.layers[0].weight), nn.Parameter(torch.eye(8))
    fast(x)
    gc.collect()
    assert old() is None


def test_a_reset_of_dynamo_costs_no_capture():
    fast, model = warmed(x := torch.randn(4, 8))
    torch._dynamo.reset()
    assert_same(fast(x), model(x))
    assert "ran 4 plans" in summary(fast) and "captured 1 graph," in summary(fast)


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(8, 8)

    def forward(self, x, rows):
        y = self.line(x)
        with torch.autocast("cpu"):
            return y[rows]


def test_an_error_inside_a_context_does_not_leave_it_on():
    fast, x = optimize(Casting().eval()), torch.randn(4, 8)
    for _ in range(3):
        fast(x, torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        fast(x, torch.tensor([0, 9]))
    assert not torch.is_autocast_enabled("cpu")


def test_a_module_that_was_replaced_is_let_go():
    fast, _ = warmed(x := torch.randn(4, 8))
    old, fast.layers = weakref.ref(fast.layers[0].weight), nn.Sequential(nn.Linear(8, 8)).eval()
    fast(x)
    gc.collect()
    assert old() is None


def test_a_shallow_copy_has_its_own_attributes_once_optimized():
    fast, model = warmed(x := torch.randn(4, 8))
    twin = optimize(copy.copy(fast), inplace=True)
    assert_same(fast(x), model(x))
    twin.scale = model.scale = 5.0
    assert_same(twin(x), model(x))
    assert not torch.allclose(fast(x), model(x))


def test_a_method_under_another_name_than_its_own_is_watched(monkeypatch):
    class Assigned(Casting):
        last = lambda self, y: y + 1  # noqa: E731

        def forward(self, x):
            return self.last(self.line(x))

    fast, x = optimize(model := Assigned().eval()), torch.randn(4, 8)
    assert_same(fast(x), model(x))
    monkeypatch.setattr(Assigned, "last", lambda self, y: y + 2)
    assert_same(fast(x), model(x))
    assert "ran 2 plans" in summary(fast)
