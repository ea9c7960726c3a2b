"""Dynamo's traps: whatever changes after a capture, the answer is the original's."""

import copy
import io
import random
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from primitive_cache.torch import optimize, summary
from primitive_cache.torch.lowering import partition
from support.__init__ import python
from support.torches import assert_same, compare, running, steps

scripting = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="TorchScript is gone")
X = torch.linspace(-1, 1, 12).view(3, 4)


class Net(nn.Module):
    def __init__(self, body=lambda m, x: m.last(m.act(m.first(x)))):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)
        self.body, self.options = body, types.SimpleNamespace(scales={"a": 1})
        self.array = np.ones(2)
        self.register_parameter("extra", None)

    def forward(self, x, *, shift=0):
        return self.body(self, x) + shift


def pair(*body):
    model = Net(*body).eval()
    return optimize(model), model


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).eval()


CHANGES = {
    "m.options.scales['a'] = 5": lambda m: m.options.scales["a"],
    "m.late = 5": lambda m: getattr(m, "late", 1),
    "m.array[0] = 5": lambda m: float(m.array[0]),
    "m.extra = nn.Parameter(torch.tensor(5.0))": lambda m: 1 if m.extra is None else m.extra,
    "m.act.forward = torch.sin": lambda m: 1,
    "m.act = nn.Sigmoid().eval()": lambda m: 1,
    "m.first.bias = None": lambda m: 1,
    "m.first.weight = m.last.weight": lambda m: 1,
    "m.first.weight.data = m.first.weight.data.t()": lambda m: 1,
    "m.act.register_forward_hook(lambda _, x, y: y * 5)": lambda m: 1,
    "m.last.register_forward_pre_hook(lambda _, x: x[0] * 5)": lambda m: 1,
    "m.register_forward_hook(lambda _, x, y: y * 5)": lambda m: 1,
}


@pytest.mark.parametrize(("change", "read"), CHANGES.items(), ids=CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_after_the_capture_is_seen(change, read, mode):
    fast, model = pair(lambda m, x: m.last(m.act(m.first(x))) * read(m))
    with mode():
        before = fast(X), fast(X)
    for m in (fast, model):
        exec(change, {"m": m, "nn": nn, "torch": torch})
    with mode(), running() as ran:
        assert_same(after := fast(X), model(X))
    assert "linear" in " ".join(ran) and not torch.allclose(after, before[1])


def test_a_hook_gets_real_tensors_and_plans_return_once_it_is_removed():
    (fast, model), seen = pair(), []
    compare(fast, model, X, ours="[linear+tanh linear]")
    handle = fast.act.register_forward_hook(lambda _, x, y: seen.append(y.numpy()))
    compare(fast, model, X, ours="linear linear")
    handle.remove()
    compare(fast, model, X, ours="[linear+tanh linear]")
    assert len(seen) == 1 and "1 time, because a module in it has hooks" in summary(fast)


@pytest.mark.parametrize(
    "test",
    [
        lambda x: hasattr(x, "logits"),
        lambda x: x.dtype is torch.float32,
        lambda x: torch.is_inference_mode_enabled(),
        lambda x: len(x) > 2,
        lambda x: x.is_contiguous(),
    ],
)
def test_each_call_takes_its_own_branch(test):
    fast, model = pair(lambda m, x: m.first(x) if test(x) else m.last(x))
    for mode in (torch.inference_mode, torch.no_grad):
        for x in (X, X[:2], X.T.contiguous().T):
            with mode():
                assert_same(fast(x), model(x))


def test_many_models_of_one_class_each_get_plans_and_their_own_weights():
    pairs = [pair() for _ in range(10)]
    for fast, model in pairs * 2:
        compare(fast, model, X, ours="[linear+tanh linear]")


def test_the_backend_serves_two_models_of_one_class():
    models = [mlp(), mlp()]
    compiled = [torch.compile(m, backend="primitive_cache", dynamic=True) for m in models]
    for fast, model in [*zip(compiled, models, strict=True)] * 2:
        compare(fast, model, X, ours="[linear+tanh linear]")
    with pytest.warns(RuntimeWarning, match="it computes gradients"):
        compiled[0](X).sum().backward()
    assert models[0][0].weight.grad.any()


def test_after_the_most_captures_the_layers_answer_and_the_graphs_stay():
    fast, model = pair(lambda m, x: m.first(x) * m.options.scales["a"])
    for scale in (*range(2, 20), 2):
        fast.options.scales["a"] = model.options.scales["a"] = scale + 0.5
        for _ in range(2):
            compare(fast, model, X, ours="[linear]" if scale < 18 else "linear")
    assert "4 times, because it has been captured 16 times" in summary(fast)


def test_a_square_first_image_and_keywords_need_no_second_capture():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).eval()
    fast = optimize(model)
    for shape in ((3, 3, 9, 9), (2, 3, 30, 11), (17, 3, 90, 200)):
        compare(lambda x: fast(input=x), model, torch.randn(shape), ours="[conv+relu conv]")
    assert "captured 1 graph," in summary(fast)
    compare(fast, model, torch.randn(1, 3, 5, 5), ours="[conv+relu conv]")
    compare(fast, model, torch.randn(0, 3, 5, 5), ours="")


class Decoder(Net):
    def forward(self, x, cache):
        keys = torch.cat([self.body(self, cache["keys"]), self.first(x)], 2)
        return self.last(nn.functional.scaled_dot_product_attention(x, keys, keys)), keys


def decode(body, lengths):
    fast, x = optimize(model := Decoder(body).eval()), torch.randn(1, 3, 1, 4)
    for length in lengths:
        cache = {"keys": torch.randn(1, 3, length, 4)}
        with torch.no_grad(), running() as names:
            assert_same(fast(x, cache), model(x, cache))
        assert any(name.startswith("[") and "linear" in name for name in names)
    return summary(fast)


def test_a_cache_of_one_token_shares_its_graph_with_longer_ones():
    assert "captured 1 graph," in decode(lambda m, past: past, (1, 2, 9, 1))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, past: past,
        lambda m, past: past * past.squeeze().dim(),
        lambda m, past: past + 1 if past.shape[2] == 1 else past,
        lambda m, past: past * 2 if past.transpose(1, 2).is_contiguous() else past,
        lambda m, past: m.last(past.transpose(1, 2)).transpose(1, 2),
        lambda m, past: past[:, :, 1:],
    ],
)
def test_a_cache_of_one_token_or_none_is_told_apart_where_it_matters(body):
    decode(body, (1, 3, 0, 1))


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, saved])
def test_a_copy_of_a_captured_model_has_its_own_weights(copied):
    fast = optimize(model := mlp())
    compare(fast, model, X, ours=2)
    twin, other = copied(fast), mlp()
    twin.load_state_dict(other.state_dict())
    compare(twin, other, X, ours="[linear+tanh linear]")
    compare(fast, model, X, ours="[linear+tanh linear]")


def test_errors_are_pytorchs_own_and_a_bad_call_costs_no_later_plan(caplog):
    fast = optimize(model := mlp())
    with torch.no_grad(), pytest.raises(RuntimeError, match="mat1 and mat2 shapes"):
        fast(torch.ones(3, 5))
    compare(fast, model, X, ours="[linear+tanh linear]")
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_forward_may_catch_a_layers_error():
    def guarded(m, x):
        try:
            return m.first(x)
        except RuntimeError:
            return x

    compare(*pair(guarded), torch.ones(3), ours="")


def test_an_error_that_only_the_capture_meets_reaches_no_except():
    def guarded(m, x):
        y = m.first(x)
        try:
            return y * y.nbytes  # Symbolic sizes have none.
        except RuntimeError:
            return y

    compare(*pair(guarded), X, ours=1)


def test_an_except_for_short_inputs_is_not_kept_for_long_ones():
    def guarded(m, x):
        try:
            return m.conv(x)
        except RuntimeError:
            return m.conv(nn.functional.pad(x, (0, 8)))

    model = Net(guarded)
    model.conv = nn.Conv1d(4, 4, 8)
    fast = optimize(model.eval())
    for length in 5, 20:
        compare(fast, model, torch.randn(2, 4, length), ours=1)


def product_rebinds(m, x):
    y = before = m.first(x)
    y @= m.last.weight
    return y - before


def size_rebinds(m, x):
    n = before = x.shape[0]
    n += m.first(x)
    return m.last(n * before)


@pytest.mark.parametrize("body", [product_rebinds, size_rebinds])
@pytest.mark.parametrize("is_backend", [False, True])
def test_an_augmented_assignment_that_makes_a_new_object_leaves_the_old_one(body, is_backend):
    fast, model = pair(body)
    if is_backend:
        fast = torch.compile(model, backend="primitive_cache", dynamic=True)
    compare(fast, model, X, ours=2)


@pytest.mark.parametrize("name", ["T", "mT", "H", "mH"])
def test_a_weights_transpose_is_no_write_to_it(name):
    compare(*pair(lambda m, x: m.first(x) + getattr(m.first.weight, name)[0]), X, ours=1)


def test_a_forward_that_uses_vmap_runs_in_pytorch():
    fast, model = pair(lambda m, x: torch.vmap(torch.sin)(m.first(x).T))
    with pytest.warns(RuntimeWarning, match="uses vmap or another transform"):
        compare(fast, model, X, ours=0)


@pytest.mark.parametrize("make", [mlp, lambda: nn.Linear(4, 4).eval()])
def test_script_export_trace_and_compile_still_work(make):
    fast = optimize(model := make())
    compare(fast, model, X, ours=len(list(model.parameters())) // 2)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for other in (
            *(
                (torch.jit.script(fast), torch.jit.trace(fast, X))
                if hasattr(torch.jit, "script")
                else ()
            ),
            torch.export.export(fast, (X,)).module(),
            torch.compile(fast, backend="eager", fullgraph=True),
        ):
            assert_same(other(X * 2), model(X * 2))


def during_a_capture(monkeypatch, work):
    """Run `work` in this thread while another is in the middle of a capture."""
    begun, done, lowered = threading.Event(), threading.Event(), partition.Partition.lowered

    def slow(self):
        begun.set()
        assert done.wait(60)
        return lowered(self)

    monkeypatch.setattr(partition.Partition, "lowered", slow)
    (thread := threading.Thread(target=steps, args=(optimize(mlp()), X))).start()
    try:
        assert begun.wait(60)
        return work()
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("draw", [lambda: torch.rand(8).tolist(), random.random])
def test_a_capture_does_not_rewind_other_threads_random_numbers(monkeypatch, draw):
    assert during_a_capture(monkeypatch, draw) != draw()


def test_a_capture_leaves_other_threads_their_plans_and_branches(monkeypatch):
    fast, model = pair()
    compare(fast, model, X, ours=2)

    def work():
        compare(fast, model, X, ours="[linear+tanh linear]")
        return torch.compiler.is_compiling(), torch._dynamo.config.specialize_float

    assert during_a_capture(monkeypatch, work) == (False, False)


def test_a_capture_leaves_dynamos_settings_as_they_were():
    before = torch._dynamo.config.get_config_copy()
    compare(*pair(), X, ours=2)
    assert torch._dynamo.config.get_config_copy() == before


def test_a_fork_waits_for_another_threads_capture():
    python("""
        import os, threading, time, torch
        from torch import nn
        from primitive_cache.torch import optimize, summary
        from primitive_cache.torch.lowering import partition

        def answer():
            fast = optimize(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval())
            with torch.no_grad():
                fast(torch.ones(2, 4))
            assert "ran 1 plan " in summary(fast)

        begun, lowered = threading.Event(), partition.Partition.lowered
        partition.Partition.lowered = lambda self: (begun.set(), time.sleep(0.3), lowered(self))[2]
        threading.Thread(target=answer).start()
        begun.wait()
        if not (child := os.fork()):
            answer()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_the_parts_of_a_model_that_cannot_be_captured_are():
    model = Net(lambda m, x: m.act(x) if x.sum().item() < 1 else x).eval()
    model.act = mlp()
    compare(fast := optimize(model), model, X, ours=2)
    compare(fast, model, X, ours="[linear+tanh linear]")
    assert "because Dynamo cannot capture Net" in summary(fast)


@scripting
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "part", [lambda m: m[0], lambda m: m[0][0], lambda m: m[1], lambda m: m[:1]]
)
def test_a_part_can_be_scripted_and_the_model_stays_as_it_is(part):
    fast = optimize(model := nn.Sequential(mlp(), nn.Linear(4, 4)).eval())
    modules = list(fast.modules())
    assert_same(torch.jit.script(part(fast))(X), part(model)(X))
    assert list(fast.modules()) == modules and part(fast).forward.__name__ == "forward"


@scripting
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripting_copies_no_attribute():
    (
        fast := optimize(model := nn.Sequential(shared := mlp(), shared).eval())
    ).lock = threading.Lock()
    scripted = torch.jit.script(fast)
    assert_same(scripted(X), model(X))
    assert next(scripted.parameters()).data_ptr() == next(fast.parameters()).data_ptr()
    with torch.no_grad():
        assert_same(fast(X), model(X))
    assert "ran 1 plan " in summary(fast)


@scripting
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("prepared", [lambda m: m, lambda m: m[0], lambda m: nn.Sequential(m[0])])
def test_a_module_still_prepares_itself_for_scripting(prepared):
    kind = type("Own", (nn.Sequential,), {"__prepare_scriptable__": prepared})
    model = kind(*mlp()).eval()
    assert_same(torch.jit.script(optimize(model))(X), prepared(model)(X))


@pytest.mark.parametrize("is_named", [True, False])
def test_attention_that_is_causal_only_for_a_prompt_is_captured(is_named):
    def body(m, x):
        query, memory = m.first(x)[None, None], X[None, None]
        attend, flag = nn.functional.scaled_dot_product_attention, x.size(0) > 2
        if is_named:
            return m.last(attend(query, memory, memory, is_causal=flag))
        return m.last(attend(query, memory, memory, None, 0.0, flag))

    fast = optimize(model := Net(body).eval())
    for length in (3, 2, 5, 1, 2):
        compare(fast, model, torch.randn(length, 4), ours=2)
    assert "fell back" not in summary(fast) and " 0 single layers" in summary(fast)


def test_a_model_that_torch_compile_runs_warns():
    (compiled := mlp()).compile(backend="eager")
    for model in (torch.compile(mlp(), backend="eager"), compiled):
        with pytest.warns(RuntimeWarning, match="without torch.compile"):
            assert summary(optimize(model, inplace=True)).startswith("0% of the products")


def test_the_backend_does_not_warn_of_an_empty_batch():
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Conv1d(4, 4, 3)).eval()
    fast = torch.compile(model, backend="primitive_cache", dynamic=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        compare(fast, model, torch.randn(2, 3, 9), ours=2)
        compare(fast, model, torch.randn(0, 3, 9), ours=0)


def test_a_first_call_with_an_empty_batch_does_not_warn():
    fast = optimize(model := nn.Sequential(nn.Conv1d(3, 4, 3), nn.Conv1d(4, 4, 3)).eval())
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        compare(fast, model, torch.randn(0, 3, 9), ours=0)
        compare(fast, model, torch.randn(2, 3, 9), ours=2)


def test_an_idle_model_warns_once_with_the_cure_and_the_summary_counts():
    fast = optimize(mlp())
    with pytest.warns(RuntimeWarning, match="gradients are on.*inference_mode") as caught:
        fast(X), fast(X)
    assert len(caught) == 1 and summary(fast).startswith("0% of the products")
    steps(fast, X)
    assert summary(fast).startswith("100% of the products")
    assert "times, because gradients are on" in summary(fast)
    with pytest.warns(RuntimeWarning, match="dtype=torch.float32"):
        optimize(mlp().half())
