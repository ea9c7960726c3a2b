"""Which calls wait for a capture, and which never do."""

import copy
import functools
import itertools
import pickle
from collections import OrderedDict

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from primitive_cache.torch import optimize, seal, stats, summary
from primitive_cache.torch.capture import budget, forward
from support.torches import TwoLines, assert_same, compare, steps


class Maps(nn.Module):
    def __init__(self, body=lambda self, x: self.b(self.a(x).relu_())):
        super().__init__()
        self.a, self.b, self.body = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 3, 3), body

    def forward(self, pixels, scale=None, shift=None):
        y = self.body(self, pixels)
        return y if scale is None else y * scale + shift


def captures(model):
    return len(stats(model)["captures"])


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def test_keywords_and_positions_share_a_graph():
    fast, x, a, b = optimize(model := Maps().eval()), torch.randn(2, 3, 9, 8), *torch.randn(2, 1)
    a, b = a.clone(), b.clone()
    with torch.no_grad():
        for result in fast(x, a, b), fast(x, shift=b, scale=a), fast(shift=b, pixels=x, scale=a):
            assert_same(result, model(x, a, b))
        with pytest.raises(TypeError, match="multiple values"):
            fast(x, a, b, pixels=x)
    assert (captures(fast), stats(fast)["plans"]) == (1, 3)


def test_a_decorator_of_the_users_sees_the_arguments_as_they_came():
    def counting(function):
        @functools.wraps(function)
        def wrapper(self, *args, **kwargs):
            return function(self, *args, **kwargs) + len(args)

        return wrapper

    class Decorated(Maps):
        forward = counting(Maps.forward)

    fast, x = optimize(model := Decorated().eval()), torch.randn(2, 3, 9, 8)
    with torch.no_grad():
        assert_same((fast(x), fast(pixels=x)), (model(x), model(pixels=x)))
    assert stats(fast)["plans"] == 2


@pytest.mark.parametrize("first", [torch.no_grad, torch.inference_mode])
def test_both_modes_and_their_tensors_share_a_graph(first):
    fast, outside = optimize(model := Maps().eval()), torch.randn(2, 3, 9, 8)
    with torch.inference_mode():
        inside = outside.clone()
    for mode in first, torch.no_grad, torch.inference_mode:
        for x in inside, outside:
            with mode():
                assert_same(result := fast(x), expected := model(x))
                assert result.is_inference() == expected.is_inference()
    assert (captures(fast), stats(fast)["plans"]) == (1, 6)


@pytest.mark.parametrize(
    ("body", "count"),
    [(lambda m, x: m.a(x), 1), (lambda m, x: m.a(x) * torch.get_num_threads(), 2)],
)
def test_another_thread_count_needs_a_graph_only_if_the_model_reads_it(body, count):
    fast, threads = optimize(model := TwoLines(body).eval()), torch.get_num_threads()
    try:
        for each in 1, 2, 1:
            torch.set_num_threads(each)
            compare(fast, model, torch.randn(2, 4), ours=1)
    finally:
        torch.set_num_threads(threads)
    assert captures(fast) <= count
    assert count > 1 or stats(fast)["plans"] == 3


def test_another_default_dtype_is_noticed():
    model = TwoLines(lambda m, x: m.a(x) + torch.ones(4)).eval()
    compare(fast := optimize(model), model, x := torch.randn(2, 4), ours=1)
    try:
        torch.set_default_dtype(torch.float64)
        compare(fast, model, x, ours=1)
    finally:
        torch.set_default_dtype(torch.float32)


STRIDED = {
    "channels last": channels_last,
    "transposed": lambda n, c, h, w: torch.randn(n, c, w, h).mT,
    "cropped": lambda n, c, h, w: torch.randn(n, c, h + 3, w + 5)[..., 1:-2, 2:-3],
    "broadcast": lambda n, c, h, w: torch.randn(n, 1, h, w).expand(-1, c, -1, -1),
}


@pytest.mark.parametrize("draw", STRIDED.values(), ids=STRIDED)
def test_other_strides_need_no_capture_and_give_eagers_strides(draw):
    model = Maps(lambda m, x: {"y": m.b(m.a(x).relu_()), "rest": (x * 2, None)}).eval()
    fast = optimize(model)
    with torch.no_grad():
        fast(torch.randn(2, 3, 9, 8))
        for x in draw(2, 3, 9, 8), draw(3, 3, 7, 11), draw(2, 3, 12, 6):
            ours, theirs = fast(x), model(x)
            assert_same(ours["y"], theirs["y"])
            assert_same(ours["rest"][0], theirs["rest"][0])
    assert (captures(fast), stats(fast)["plans"]) == (1, 3)


def test_one_graph_serves_a_batch_of_one_within_an_ordered_dict():
    fast = optimize(model := TwoLines(lambda m, x: m.a(next(iter(x.values())))).eval())
    with torch.no_grad():
        for batch in 3, 1:
            assert_same(fast(x := OrderedDict(states=torch.randn(batch, 4))), model(x))
    assert (captures(fast), stats(fast)["plans"]) == (1, 2)


def test_weights_that_are_repeated_for_the_batch_are_folded_for_a_batch_of_one():
    model = TwoLines(lambda m, x: m.a(x) @ m.b.weight.repeat(len(x), 1, 1)).eval()
    compare(fast := optimize(model), model, torch.randn(3, 5, 4), ours=1)
    compare(fast, model, torch.randn(1, 5, 4), ours=1)
    assert captures(fast) == 2


def test_views_of_other_tensors_share_a_graph():
    fast = optimize(model := TwoLines(lambda m, x: m.a(x)).eval())
    with torch.no_grad():
        for x in torch.randn(9, 5, 4)[:3], torch.randn(7, 8).view(2, 7, 4), torch.randn(1, 3, 4):
            assert_same(fast(x), model(x))
    assert (captures(fast), stats(fast)["plans"]) == (1, 3)


def _writes_through_a_view(m, x):
    y = x * 2
    y.flatten(1).add_(1)
    return m.a(y)


def _keeps_its_input(m, x):
    m.last = x
    return m.a(x)


@pytest.mark.parametrize(
    "body",
    [
        _writes_through_a_view,
        _keeps_its_input,
        lambda m, x: m.a(x.mul_(2)),
        lambda m, x: m.a(x) + x.is_contiguous(),
        lambda m, x: m.a(x) + (x.contiguous() is x),
        lambda m, x: m.a(x) + (x.stride(1) == 1),
        lambda m, x: (m.a(x), x[:, :2]),
    ],
)
def test_a_model_that_could_tell_a_copy_gets_its_own_arguments(body):
    fast = optimize(model := Maps(body).eval())
    with torch.no_grad():
        for x in torch.randn(2, 3, 9, 8), *(channels_last(2, 3, 9, 8) for _ in range(3)):
            ours, theirs = x.clone(), x.clone()
            assert_same(result := fast(ours), model(theirs))
            assert_same(ours, theirs)
    assert getattr(fast, "last", ours) is ours
    assert type(result) is not tuple or result[1].data_ptr() == ours.data_ptr()
    assert captures(fast) > 1


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.b(m.a(x).relu()),
        lambda m, x: m.a(x.reshape(x.shape[0] * x.shape[1], 4)).view(len(x), -1).softmax(-1),
        lambda m, x: m.a(x) @ m.b(x).mT + torch.ones(x.size(0), 1, 1),
        lambda m, x: m.a(x).mean(0) if x.shape[0] > 0 else x,
    ],
)
def test_one_graph_serves_a_batch_of_one(body):
    fast = optimize(model := TwoLines(body).eval())
    with torch.no_grad():
        for batch in 3, 1, 2, 1:
            assert_same(fast(x := torch.randn(batch, 5, 4)), model(x))
    assert (captures(fast), stats(fast)["plans"]) == (1, 4)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.a(x) + (1 if x.shape[0] == 1 else 2),
        lambda m, x: m.a(x) + (1 if len(x) > 1 else 2),
        lambda m, x: m.a(x) + (1 if len(x) - 1 else 2),
        lambda m, x: m.a(x) + (1 if len(x) // 2 else 2),
        lambda m, x: m.a(x) + (1 if len(x) in (0, 1) else 2),
        lambda m, x: m.a(x) + (1 if x.shape[:1] == (1,) else 2),
        lambda m, x: m.a(x) + (1 if x.shape[:1].numel() < 2 else 2),
        lambda m, x: m.a(x) + (1 if x[:, 0, 0].numel() < 2 else 2),
        lambda m, x: m.a(x) + min(len(x), 2),
        lambda m, x: m.a(x) + max(len(x), 2),
        lambda m, x: m.a(x) + 1 // len(x),
        lambda m, x: m.a(x) + (1 if 1 in x.shape else 2),
        lambda m, x: m.a(x) + (1 if 3 in x.shape else 2),
        lambda m, x: m.a(x) + (1 if (t := x.transpose(0, 1)).contiguous() is t else 2),
        lambda m, x: m.a(x).squeeze(),
        lambda m, x: m.a(x.squeeze(0)),
        lambda m, x: m.a(x[:2]),
        lambda m, x: m.a(x[::2]),
        lambda m, x: m.a(x)[-2:].sum(0),
        lambda m, x: torch.cat([m.a(x)[1:], x]),
        lambda m, x: m.a(x).mT.reshape(-1, 5) * 2,
    ],
)
def test_a_batch_of_one_is_eagers_where_the_model_treats_it_apart(body):
    fast = optimize(model := TwoLines(body).eval())
    with torch.no_grad():
        for batch in 3, 1, 2, 1:
            assert_same(fast(x := torch.randn(batch, 5, 4)), model(x))
    assert stats(fast)["plans"]


def _apart_for_one(m, x):
    return m.a(x).squeeze() if x.ndim == 3 else m.a(x)


def _for_one_alone(m, x):
    return m.a(x).view(5, 4) if x.ndim == 3 else m.a(x)


@pytest.mark.parametrize(
    ("body", "batches", "count"),
    [
        (lambda m, x: m.a(x).softmax(-1), (1, 3, 1), 2),
        (_apart_for_one, (1, 3, 1), 3),
        (_for_one_alone, (1, 1), 2),
    ],
)
def test_a_later_kind_with_a_batch_of_one_gets_a_graph_for_all_if_that_holds(body, batches, count):
    fast = optimize(model := TwoLines(body).eval())
    with torch.no_grad():
        for shape in (3, 4), *((batch, 5, 4) for batch in batches):
            assert_same(fast(x := torch.randn(shape)), model(x))
    assert (captures(fast), stats(fast)["plans"]) == (count, 1 + len(batches))


@pytest.mark.parametrize(
    "norm", [lambda y: functional.group_norm(y, 4), lambda y: functional.instance_norm(y.T[None])]
)
def test_a_norm_of_a_single_value_fails_as_in_eager(norm):
    fast = optimize(model := TwoLines(lambda m, x: norm(m.a(x))).eval())
    with torch.no_grad():
        torch.testing.assert_close(fast(x := torch.randn(3, 4)), model(x), atol=1e-3, rtol=1e-3)
        with pytest.raises(ValueError, match="more than 1"):
            fast(x[:1])


def test_after_seal_a_new_kind_runs_layer_by_layer_and_is_counted():
    fast = optimize(model := TwoLines(lambda m, x: m.b(m.a(x).relu())).eval())
    compare(fast, model, torch.randn(2, 4), ours="[linear+relu linear]")
    seal(fast)
    for _ in range(2):
        compare(fast, model, torch.randn(2, 3, 4), ours="linear linear")
    compare(fast, model, torch.randn(7, 4), ours="[linear+relu linear]")
    assert (captures(fast), stats(fast)["fallbacks"]) == (1, {forward.SEALED: 2})
    assert "is sealed" in summary(fast)


def test_seal_reaches_optimized_parts_and_not_their_copies():
    outer = nn.Sequential(optimize(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))).eval())
    seal(outer)
    assert steps(outer, x := torch.randn(2, 4)) == "linear linear"
    for other in copy.deepcopy(outer), pickle.loads(pickle.dumps(outer)), optimize(outer):
        assert steps(other.eval(), x) == "[linear linear]"
    for bad in nn.Linear(4, 4), None:
        with pytest.raises(ValueError, match="did not come from optimize"):
            seal(bad)


@pytest.mark.parametrize(
    ("limit", "reason"), [("MOST_SECONDS", "takes more than"), ("_FOR_A_NODE", "formulas")]
)
def test_past_its_budget_a_capture_ends_and_says_why(monkeypatch, limit, reason):
    monkeypatch.setattr(budget, limit, -5.0)
    fast = optimize(model := TwoLines(lambda m, x: m.b(m.a(x))).eval())
    for _ in range(2):
        compare(fast, model, torch.randn(2, 4), ours="linear linear")
    assert reason in summary(fast)


@pytest.mark.parametrize("halvings", [0, 6])
def test_a_slow_node_ends_a_capture_only_if_its_sizes_are_long_formulas(monkeypatch, halvings):
    def body(m, x):
        for _ in range(halvings):
            x = functional.pad(x, (0, 0, 0, len(x) % 3))[::2]
        return m.b(m.a(x))

    monkeypatch.setattr(budget, "thread_time", itertools.count(step=10).__next__)
    monkeypatch.setattr(budget, "MOST_SECONDS", float("inf"))
    fast = optimize(model := TwoLines(body).eval())
    compare(
        fast, model, torch.randn(999, 4), ours="linear linear" if halvings else "[linear linear]"
    )


def test_a_warm_up_may_send_each_of_many_kinds_once():
    fast = optimize(model := TwoLines(lambda m, x: m.a(x)).eval())
    for rank in range(2, 9):
        compare(fast, model, torch.randn((2,) * (rank - 1) + (4,)), ours="[linear]")


def test_a_kind_that_cannot_be_captured_leaves_other_kinds_alone():
    def body(m, x):
        return m.b(m.a(x)) if x.ndim != 3 or x.sum() < 1e9 else x

    fast = optimize(model := TwoLines(body).eval())
    for shape, ran in ((2, 4), "[linear linear]"), ((2, 3, 4), "linear linear"):
        for _ in range(2):
            compare(fast, model, torch.randn(shape), ours=ran)
    compare(fast, model, torch.randn(2, 3, 5, 4), ours="[linear linear]")


def test_a_model_that_adds_hooks_at_several_calls_is_captured_afterwards():
    config = transformers.BartConfig(
        vocab_size=50, d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=16
    )
    fast, tokens = optimize(transformers.BartModel(config).eval()), torch.randint(3, 50, (2, 5))
    with torch.no_grad():
        fast.encoder(tokens, output_hidden_states=True)
        fast(tokens, output_hidden_states=True)
        before = stats(fast)
        fast(tokens, output_hidden_states=True)
    after = stats(fast)
    assert after["fallbacks"] == before["fallbacks"] and after["plans"] > before["plans"]


def test_a_model_that_needs_a_graph_for_each_size_stops_getting_them(monkeypatch):
    monkeypatch.setattr(forward, "_NOTICEABLE", 0)
    model = TwoLines(lambda m, x: sum(m.a(x[:, at]) for at in range(x.shape[1]))).eval()
    fast = optimize(model)
    for length in 2, 2, 3, 3, 4, 5, 6, 2:
        compare(fast, model, torch.randn(2, length, 4), ours=length)
    assert (captures(fast), stats(fast)["plans"]) == (2, 5)
    assert "each size needs another capture" in summary(fast)
