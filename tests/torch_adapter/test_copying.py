"""The copy that `optimize` makes has functions that refer to it, and not to the original."""

import copy
import pickle
import weakref
from functools import partial, update_wrapper
from types import MethodType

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


def by_partial(model):
    return partial(lambda name, module, args, y: model.seen.update({name: y}), "y")


def by_partials_keyword(model):
    return partial(lambda *args, store: store(*args), store=by_closure(model))


def by_method(model):
    return torch.no_grad()(model.store)


def by_its_dicts_method(model):
    update = model.seen.update
    return lambda module, args, y: update(y=y)


def by_made_method(model):
    return MethodType(lambda self, *args: model.store(*args), model)


def by_weak_reference(model):
    references = (weakref.ref(model),)
    return lambda *args: references[0]().store(*args)


class Calling:
    def __init__(self, function):
        self.function = function

    def __call__(self, *args):
        return self.function(*args)


def by_object(model):
    return Calling(by_closure(model))


class Features(nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.net, self.seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), {}
        self.net[1].register_forward_hook(hook(self))

    def store(self, module, args, y):
        self.seen["y"] = y

    def forward(self, x):
        return self.net(x) + self.seen["y"]


@pytest.mark.parametrize(
    "hook",
    [
        *(by_closure, by_its_dict, by_default, by_keyword, by_recursion, by_decorator, by_partial),
        *(by_partials_keyword, by_method, by_its_dicts_method, by_made_method, by_weak_reference),
        by_object,
    ],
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


def linear_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).eval()


def test_a_wrapped_forward_runs_the_copy():
    model, other = linear_layers(), linear_layers()
    model.forward = torch.no_grad()(model.forward)
    (fast := optimize(model)).load_state_dict(other.state_dict())
    compare(fast, other, torch.randn(3, 4), ours=2)


def test_a_hook_that_removes_itself_leaves_the_originals():
    model, calls = linear_layers(), []
    handle = model[1].register_forward_hook(lambda *args: calls.append(args[0]) or handle.remove())
    fast = optimize(model)
    for _ in range(2):
        compare(fast, model, torch.randn(3, 4), ours=2)
    assert len(calls) == 2 and set(calls) == {model[1], fast[1]}


def test_what_another_hook_holds_stays_the_callers():
    model, seen = linear_layers(), {}
    model[1].register_forward_hook(partial(lambda store, *args: None, seen))
    model[1].register_forward_hook(lambda module, args, y: seen.update(y=y))
    with torch.no_grad():
        optimize(model)(torch.randn(3, 4))
    assert list(seen) == ["y"]


def test_an_object_that_holds_the_model_is_not_copied():
    owner = Calling(model := linear_layers())
    model[1].register_forward_hook(lambda module, args, y: setattr(owner, "y", y))
    with torch.no_grad():
        optimize(model)(torch.randn(3, 4))
    assert owner.y.shape == (3, 4)


class Shared:
    def __deepcopy__(self, memo):
        return memo.setdefault(id(self), self)


class Slotted:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)

    def __deepcopy__(self, memo):
        return Slotted()


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")

    def __reduce__(self):
        return ReadOnly, (dict(self),)


def through_the_old_forward(module, x):
    return module.old_forward(x) * 2


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m[0]])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, optimize, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_forward_that_is_wrapped_as_accelerate_does_it(part, clone):
    fast, other, x = optimize(linear_layers()), linear_layers(), torch.randn(3, 4)
    with torch.no_grad():
        fast(x)
    for module in map(part, (fast, other)):
        module.old_forward = module.forward
        module.forward = update_wrapper(
            partial(through_the_old_forward, module), module.old_forward
        )
    (twin := clone(fast)).load_state_dict(other.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(twin(x), other(x))


def test_a_wrapped_forward_of_an_optimized_model_runs_the_copy():
    model, other = optimize(linear_layers()), linear_layers()
    model.forward = torch.no_grad()(model.forward)
    (fast := optimize(model)).load_state_dict(other.state_dict())
    compare(fast, other, torch.randn(3, 4), ours=2)


@pytest.mark.parametrize("way", ["model", "weakref.proxy(model)", "[model]"])
def test_a_hook_that_still_finds_the_original_warns(way, recwarn):
    names = {"model": (model := linear_layers()), "weakref": weakref}
    exec(f"found = {way}\ndef hook(*arguments): found", names)
    exec("def harmless(module, args, y): module.found", names)
    model[0].register_forward_hook(names["harmless"])
    optimize(model)
    assert not recwarn
    model[1].register_forward_hook(names["hook"])
    with pytest.warns(RuntimeWarning, match="hook still refers to the original.*inplace=True"):
        optimize(model)


def test_objects_that_copy_in_their_own_way():
    model = linear_layers()
    model.shared, model.slotted, model.table = Shared(), Slotted(), ReadOnly(owner=lambda: model)
    model.shared.owner = lambda: model
    fast = optimize(model)
    assert model.shared.owner() is model and fast.table["owner"]() is fast
