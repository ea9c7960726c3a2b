"""`summary` and `stats` count the whole model, and name each cut and each capture's reason."""

import io
import json
import pickletools
import zipfile

import pytest
import torch
from torch import nn
from torch.nn import functional

from primitive_cache.graph.planner.walk import Walk
from primitive_cache.torch import optimize, stats, summary
from support.torches import TwoLines, compare, steps

pytestmark = pytest.mark.filterwarnings("ignore:little or nothing")
X = torch.linspace(-1, 1, 12).view(3, 4)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.recurrent = nn.Embedding(99, 4), nn.RNN(4, 4)
        self.head = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))

    def forward(self, tokens):
        return self.head(self.recurrent(self.table(tokens))[0])


def test_a_layer_that_we_lack_counts():
    fast = optimize(model := Tagger().eval())
    for _ in range(3):
        assert stats(fast)["share"] == 32 / (32 + 32) and summary(fast).startswith("50% ")
        compare(fast, model, torch.ones(5, dtype=torch.long), ours=2)


@pytest.mark.parametrize(
    ("body", "share"),
    [
        (lambda m, x: m.a(x) + m.own[:3, :4], 1),
        (lambda m, x: m.a(x) @ m.own, 1),
        (lambda m, x: torch.einsum("bi,io->bo", m.a(x), m.own), 0.5),
        (lambda m, x: m.a(x) @ m.own.flip(0), 1),
        (lambda m, x: m.a(x) @ m.own * x.sum().tolist() if x.tolist() else x, 0.5),
    ],
)
def test_a_bare_parameter_counts_if_it_may_be_in_a_product(body, share):
    (model := TwoLines(body).eval()).own = nn.Parameter(torch.randn(4, 8))
    assert "linear" in steps(fast := optimize(model), X)
    assert stats(fast)["share"] == share


@torch.library.custom_op("tests::experts", mutates_args=())
def experts(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


experts.register_fake(lambda x, weight: x @ weight)


def test_a_custom_operation_counts_as_a_product():
    (model := TwoLines(lambda m, x: experts(m.a(x), m.own)).eval()).own = nn.Parameter(
        torch.randn(4, 8)
    )
    compare(fast := optimize(model), model, X, ours=1)
    assert stats(fast)["share"] == 0.5 and stats(fast)["kept_by_pytorch"] == {"experts": ["own"]}


def test_a_layer_that_stops_running_on_our_kernels_stops_counting():
    fast = optimize(TwoLines(lambda m, x: m.b(m.a(x))).eval(), fuse=False)
    with fast.a.register_forward_hook(lambda *given: None):
        steps(fast, X)
    assert stats(fast)["share"] == 0.5 and stats(fast)["kept_by_pytorch"] == {
        "Linear": ["a.weight"]
    }
    steps(fast, X)
    assert stats(fast)["share"] == 1


def test_each_operation_of_pytorchs_is_named_with_its_reason():
    def body(m, x):
        y = m.b(functional.pad(m.a(x.cos()).flip(0), (1, -1)))
        y[:, 0].zero_()
        return m.a(y).sin()

    compare(fast := optimize(model := TwoLines(body).eval()), model, X, ours=3)
    assert [node.partition(",")[0] for node in stats(fast)["within_plans"]] == ["flip", "pad"]
    assert "within a plan: pad, because it crops [1]" in summary(fast)
    assert "cut a plan at zero_, because it may write to a tensor" in summary(fast)


def test_an_input_that_eager_rejects_leaves_the_share_as_it_was():
    fast = optimize(nn.Sequential(nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 3)).eval())
    steps(fast, torch.ones(2, 4, 9))
    with pytest.raises(RuntimeError, match="size"):
        steps(fast, torch.ones(2, 4, 3))
    assert stats(fast)["share"] == 1


def test_each_capture_has_its_reason():
    (model := TwoLines(lambda m, x: m.a(x) * m.scale).eval()).scale = 2.0
    fast = optimize(model)
    steps(fast, X), steps(fast, X[:1, None])
    fast.scale = 3.0
    steps(fast, X[:1, None])
    first, second, third = stats(fast)["captures"]
    assert "first call" in first and "kwargs['x']" in second and "module.scale == 2.0" in third
    assert "captured 3 graphs" in summary(fast) and third in summary(fast)
    assert json.loads(json.dumps(stats(fast))) == stats(fast)


@pytest.mark.parametrize("error", [ValueError, RuntimeError, IndexError])
def test_a_bug_in_the_planner_is_no_refusal(monkeypatch, error):
    def plan(*given):
        raise error("a bug")

    monkeypatch.setattr(Walk, "plan", plan)
    with pytest.raises(error, match="a bug"):
        steps(optimize(TwoLines(lambda m, x: m.a(x)).eval()), X)


def test_a_saved_model_names_one_function_of_ours_and_keeps_its_counts():
    steps(fast := optimize(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval()), X)
    torch.save(fast, file := io.BytesIO())
    opcodes = pickletools.genops(zipfile.ZipFile(file).read("archive/data.pkl"))
    names = {name for code, name, _ in opcodes if code.name == "GLOBAL" and "primitive" in name}
    assert names == {"primitive_cache.torch.stored restore"}
    assert stats(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) == stats(fast)
