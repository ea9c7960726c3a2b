"""Where Dynamo alone would give another answer than eager."""

import collections
import contextlib
import copy
import functools
import os
import random
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from primitive_cache.torch import optimize, stats, summary
from support.torches import TwoLines, assert_same, compare

X = torch.linspace(-1, 1, 56).view(14, 4)
pytestmark = pytest.mark.filterwarnings("ignore:little or nothing")


def pair(body):
    model = TwoLines(body).eval()
    return optimize(model), model


INEXACT = {
    "digits": lambda y: y * round(y.shape[0], -1),
    "mixed max": lambda y: y.long() * max(y.shape[0] / 2, 40),
    "mixed min": lambda y: y.long() * min(y.shape[0], 40.0),
    "NumPy's number": lambda y: y.sum() * np.sqrt(y.shape[0]),
    "NumPy's ties": lambda y: y[np.argsort(np.arange(140) % 2) % 14],
    "data": lambda y: (setattr(y, "data", y[:3].clone()), y * len(y))[1],
}


@pytest.mark.parametrize("finish", INEXACT.values(), ids=INEXACT)
def test_what_dynamo_imitates_inexactly_is_left_to_eager(finish):
    fast, model = pair(lambda m, x: finish(m.a(x)))
    for x in (X, X[:9]):
        with contextlib.suppress(IndexError):
            model(x)
            compare(fast, model, x, ours="linear")
    assert "cannot capture" in summary(fast)


@pytest.fixture(params=["alone", "beside a thread"])
def threads(request):
    """Beside another thread, a capture must not rewind the generators."""
    stop = threading.Event()
    other = threading.Thread(target=stop.wait)
    if request.param != "alone":
        other.start()
    yield
    stop.set()
    if other.ident:
        other.join()


OWN_GENERATOR = random.Random()
DRAWS = {
    "imported": lambda uniform=random.uniform: uniform(1, 2),
    "several": lambda: random.random() + random.randint(1, 9) + random.randrange(5),
    "inlined": lambda: random.gauss(2, 0.1) + random.choice([1, 2, 3]),
    "own generator": lambda: OWN_GENERATOR.uniform(1, 2),
    "before a break": lambda: random.random() + len(str(torch.ones(1))),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_pythons_random_numbers_are_drawn_once(threads, draw):
    fast, model = pair(lambda m, x: m.a(x) * draw())
    results = []
    for each in (fast, model):
        random.seed(0), OWN_GENERATOR.seed(1)
        with torch.no_grad():
            results.append((each(X), each(X), random.random(), OWN_GENERATOR.random()))
    assert_same(*results)


def factorized(m, x):
    m.calls.add_(1)
    x.mul_(2)
    y = m.a(x) + 0 * torch.rand(4)
    m.seen = 1
    try:
        return torch.linalg.cholesky(m.sign * (y.T @ y + torch.eye(4)))
    except RuntimeError:
        return y


names = {}  # pytest would rewrite the `assert` into a branch.
exec("def f(m, x): m.calls.add_(1); m.seen = 1; assert m.sign.sum() > 0; return m.a(x)", names)
asserting = names["f"]


def indexing(m, x):
    m.seen = 1
    return m.a(x)[(m.sign.long() - 1) * 50]


@pytest.mark.parametrize("body", [factorized, asserting, indexing])
def test_a_kernels_error_has_eagers_effects(body):
    model, outcomes = TwoLines(body).eval(), []
    model.register_buffer("calls", torch.zeros(1)), model.register_buffer("sign", torch.ones(1))
    for each in (fast := optimize(model), model):
        torch.manual_seed(0)
        outcomes.append(results := [])
        for sign in (1, -1, 1):
            each.sign.fill_(sign)
            each.seen = 0
            with torch.no_grad():
                try:
                    result = each(x := X.clone())
                except (AssertionError, IndexError) as error:
                    result = hash(type(error))
            results.append((result, x, each.calls.clone(), each.seen, torch.rand(1)))
    assert_same(*outcomes)
    assert stats(fast)["plans"] >= 2 and len(stats(fast)["captures"]) == 1, summary(fast)


def by_key(y, given):
    try:
        return y * given["scale"]
    except KeyError:
        return y


def by_attribute(y, given):
    try:
        return y * given.scale
    except AttributeError:
        return y


def by_any_error(y, given):
    try:
        return y * given["scale"]
    except:  # noqa: E722
        return y


def moved():
    (ordered := collections.OrderedDict(a=1, b=2)).move_to_end("a")
    return ordered


class Given(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.a, self.finish = nn.Linear(4, 4), finish

    def forward(self, x, given):
        return self.finish(self.a(x), given)


@pytest.mark.parametrize(
    ("finish", "first", "second"),
    [
        (by_key, {"other": 1}, {"scale": 3}),
        (by_any_error, {}, {"scale": 3}),
        (by_attribute, types.SimpleNamespace(), types.SimpleNamespace(scale=3)),
        (lambda y, o: y * next(iter(o.values())), collections.OrderedDict(a=1, b=2), moved()),
        (lambda y, zero: 1 / (y * zero), 0.0, -0.0),
    ],
)
def test_an_argument_that_dynamo_cannot_tell_from_the_last(finish, first, second):
    fast = optimize(model := Given(finish).eval())
    with torch.no_grad():
        for given in (first, second, first):
            assert_same(fast(X, given), model(X, given))
    assert stats(fast)["plans"] == 3


SETTINGS = collections.ChainMap({}, {"scale": 1})


@pytest.mark.parametrize(
    ("read", "table", "key"),
    [
        (lambda m: 1 + ("THE_SCALE" in os.environ), lambda m: os.environ, "THE_SCALE"),
        (lambda m: len(os.getenv("THE_SCALE", "")) + 1, lambda m: os.environ, "THE_SCALE"),
        (lambda m: len(os.environ.get(f"{m.prefix}_SCALE", "")), lambda m: os.environ, "THE_SCALE"),
        (lambda m: int(SETTINGS["scale"]), lambda m: SETTINGS.maps[0], "scale"),
        (lambda m: int(m.settings["scale"]), lambda m: m.settings.maps[0], "scale"),
    ],
)
def test_a_key_that_is_set_later(monkeypatch, read, table, key):
    model = TwoLines(lambda m, x: m.a(x) * read(m)).eval()
    model.prefix, model.settings = "THE", copy.deepcopy(SETTINGS)
    compare(fast := optimize(model), model, X, ours=1)
    monkeypatch.setenv("UNRELATED", "1")
    compare(fast, model, X, ours=1)
    assert len(stats(fast)["captures"]) == 1
    before = model(X)
    for each in (fast, model):
        monkeypatch.setitem(table(each), key, "5")
    assert not torch.equal(model(X), before)
    compare(fast, model, X, ours=1)


@functools.lru_cache
def drawn_once(size):
    return torch.randn(size, size)


@functools.cache
def counted(size):
    return torch.arange(size)


def test_a_cached_function_is_captured_only_if_it_would_give_the_same_again():
    compare(*pair(lambda m, x: m.a(x) @ drawn_once(4)), X, ours="linear")
    compare(*pair(lambda m, x: m.a(x) * counted(4)), X, ours="[linear]")


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_harmless_cached_function_draws_no_warning():
    before = list(warnings.filters)
    compare(*pair(lambda m, x: counted(4) + m.a(x)), X, ours="[linear]")
    assert not [f for f in warnings.filters if "Dynamo" in str(f[1]) and f not in before]


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda m, y: 1 / (y * m.zero), lambda m: setattr(m, "zero", -0.0)),
        (lambda m, y: y * m.nested[0][0], lambda m: m.nested[0].__setitem__(0, 5)),
        (lambda m, y: y * len(m.nested[0]), lambda m: m.nested[0].append(5)),
        (lambda m, y: y * next(iter(m.ordered.values())), lambda m: m.ordered.move_to_end("a")),
    ],
)
def test_a_small_change_to_an_attribute(read, change):
    model = TwoLines(lambda m, x: read(m, m.a(x))).eval()
    model.zero, model.nested, model.ordered = 0.0, ([1], 2), collections.OrderedDict(a=1, b=2)
    compare(fast := optimize(model), model, X, ours=1)
    change(fast), change(model)
    compare(fast, model, X, ours=1)


class Helper:
    def scale(self):
        return 2


def test_a_method_of_another_class(monkeypatch):
    helper = Helper()
    compare(*(both := pair(lambda m, x: m.a(x) * helper.scale())), X, ours="[linear]")
    monkeypatch.setattr(Helper, "scale", lambda self: 3)
    compare(*both, X, ours="[linear]")


@pytest.mark.parametrize(
    ("home", "name"),
    [(torch, "relu"), (functional, "relu"), (torch.Tensor, "tanh"), (functional, "linear")],
)
@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
def test_a_patch_of_an_operation(monkeypatch, home, name, is_early, fuse):
    model = TwoLines(lambda m, x: m.b(functional.relu(m.a(x)).tanh())).eval()
    fast, stock = optimize(model, fuse=fuse), getattr(home, name)
    if not is_early:
        compare(fast, model, X, ours=2)
    monkeypatch.setattr(home, name, lambda *args: stock(*args) + 1)
    with torch.no_grad():
        assert_same(fast(X), model(X))


@torch.library.custom_op("tests::turned", mutates_args=())
def turned(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


turned.register_fake(lambda x: x.new_empty(x.shape))


def test_a_custom_operation_whose_strides_are_foretold_wrongly():
    def body(m, x):
        (y := turned(m.a(x))).flatten().mul_(2)
        return y

    fast, model = pair(body)
    with torch.no_grad():
        assert_same(fast(X), model(X))
    assert "misjudges the strides that turned gives" in summary(fast)


@pytest.mark.parametrize(
    "options",
    [
        {"key_padding_mask": torch.tensor([[True] * 3, [False] * 3])},
        {"attn_mask": torch.ones(3, 3).triu() > 0},
        {"attn_mask": torch.eye(3) > 0, "is_causal": True},
        {"attn_mask": torch.ones(3, 3).triu(1) > 0, "key_padding_mask": torch.eye(2, 3) > 0},
    ],
)
def test_multi_head_attention_with_odd_masks(options):
    model = Given(lambda y, attend: attend(y, y, y, need_weights=False, **options)[0]).eval()
    attend, x = nn.MultiheadAttention(4, 2, batch_first=True).eval(), torch.randn(2, 3, 4)
    with torch.no_grad():
        assert_same(optimize(model)(x, attend), model(x, attend))


def test_an_elu_of_tiny_values():
    fast = optimize(model := nn.Sequential(nn.Linear(4, 4, bias=False), nn.ELU()).eval())
    compare(fast, model, X, ours="[linear elu]")
    with torch.no_grad():
        assert_same(fast(X * 1e-6) * 1e6, model(X * 1e-6) * 1e6)


def test_a_single_layer_follows_its_new_class():
    model, x = nn.ConvTranspose2d(4, 4, 3), torch.randn(1, 4, 6, 6)
    compare(fast := optimize(model), model, x, ours=1)
    fast.__class__ = model.__class__ = nn.Conv2d
    compare(fast, model, x, ours=1)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.temperature = nn.Linear(4, 4), 1.0

    def forward(self, x):
        return self.a(x) / self.temperature


def test_a_shallow_copy_has_its_own_attributes():
    compare(fast := optimize(model := Tempered().eval()), model, X, ours="[linear]")
    twins = copy.copy(fast), copy.copy(model)
    for twin in twins:
        twin.temperature = 0.5
    compare(*twins, X, ours="[linear]")
    compare(fast, model, X, ours="[linear]")
    layers = copy.copy(optimize(conv := nn.Conv1d(14, 2, 1))), copy.copy(conv)
    layers[0].stride = layers[1].stride = (2,)
    compare(*layers, X, ours="conv")


@pytest.mark.parametrize("make", [Tempered, lambda: nn.Linear(4, 4)])
def test_a_forward_outlives_its_model(make):
    forward = optimize(model := make().eval()).forward
    for _ in range(2):
        compare(forward, model, X, ours=1)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripting_a_parent_leaves_its_optimized_child():
    parent = nn.Sequential(fast := optimize(model := Tempered().eval()))
    assert_same(torch.jit.script(parent)(X), model(X))
    assert parent[0] is fast
    compare(parent, model, X, ours="[linear]")
