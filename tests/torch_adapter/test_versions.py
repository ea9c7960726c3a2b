"""A PyTorch that lacks or has changed what a capture needs gives single layers and one warning."""

import functools
import warnings

import pytest
import torch
from torch import nn

from primitive_cache.torch import internals, optimize, stats, summary
from primitive_cache.torch.capture import private_api, self_check
from primitive_cache.torch.lowering import partition
from support import python
from support.torches import compare

X = torch.linspace(-1, 1, 12).view(3, 4)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).eval()


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    private_api.load()
    monkeypatch.setattr(self_check, "_trial", functools.cache(self_check._trial.__wrapped__))


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr(private_api, "NEWEST_TESTED", (2, 12))


def assert_layers_and_one_warning(prepare, phrase):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = prepare(model := mlp())
        for _ in range(3):
            compare(fast, model, X, ours="linear linear")
    (message,) = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert "layer by layer" in message and phrase in message and phrase in summary(fast)


@pytest.mark.usefixtures("newer")
def test_a_newer_pytorch_that_passes_the_self_check_gets_plans(recwarn):
    state = (model := mlp(), torch.get_rng_state())[1]
    fast = optimize(model)
    assert self_check._trial.cache_info().currsize == 1 and torch.equal(
        state, torch.get_rng_state()
    )
    compare(fast, model, X, ours="[linear+tanh linear]")
    assert not [w for w in recwarn if w.category is RuntimeWarning]


def test_a_tested_pytorch_needs_no_self_check():
    compare(optimize(model := mlp()), model, X, ours=2)
    assert self_check._trial.cache_info().currsize == (not self_check.is_tested())


NAMES = [
    "torch._dynamo.run",
    "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx",
    "torch._dynamo.utils._get_fake_value_impl",
    "torch._C._select_conv_backend",
    "torch._dynamo.output_graph.OutputGraphCommon",
    "torch.fx.experimental.symbolic_shapes.ShapeEnv._produce_dyn_sizes_from_int_tuple",
    "torch._dynamo.guards.CheckFunctionManager",
]
BEFORE_2_14 = ["torch._dynamo.variables.lists.iter_contains"] * (private_api.version() < (2, 14))


@pytest.mark.parametrize("name", NAMES + BEFORE_2_14)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_missing_name(monkeypatch, name, is_late):
    def prepare(model):
        fast = is_late and optimize(model)
        monkeypatch.delattr(name)
        return fast or optimize(model)

    assert_layers_and_one_warning(prepare, name.rpartition(".")[2])


@pytest.mark.parametrize("name", [*NAMES[:3], *NAMES[4:]])
@pytest.mark.parametrize("is_newer", [False, True])
def test_a_name_that_takes_other_arguments(monkeypatch, request, name, is_newer):
    if is_newer:
        request.getfixturevalue("newer")
    monkeypatch.setattr(name, lambda *, other: None)
    assert_layers_and_one_warning(optimize, "captures do not work")


@pytest.mark.usefixtures("newer")
def test_the_self_check_finds_a_setting_that_no_longer_works(monkeypatch):
    monkeypatch.setitem(private_api._DYNAMOS_SETTINGS, "skip_nnmodule_hook_guards", True)
    assert_layers_and_one_warning(optimize, "misses a change")


@pytest.mark.usefixtures("newer")
def test_an_error_that_only_the_users_model_meets(monkeypatch):
    def prepare(model):
        fast = optimize(model)
        monkeypatch.setattr(partition.Partition, "lowered", lambda self: 1 / 0)
        return fast

    assert_layers_and_one_warning(prepare, "raised ZeroDivisionError")


def test_a_bug_of_ours_surfaces_on_a_tested_pytorch(monkeypatch):
    monkeypatch.setattr(private_api, "NEWEST_TESTED", (9, 0))
    monkeypatch.setattr(partition.Partition, "lowered", lambda self: 1 / 0)
    with torch.no_grad(), pytest.raises(ZeroDivisionError):
        optimize(mlp())(X)


def test_the_backend_leaves_graphs_to_a_pytorch_that_lacks_a_name(monkeypatch):
    monkeypatch.setattr(internals, "missing", ["torch.gone"])
    torch.compiler.reset()
    with pytest.warns(RuntimeWarning, match="lacks torch.gone"):
        compare(torch.compile(model := mlp(), backend="primitive_cache"), model, X, ours=0)


@pytest.mark.usefixtures("newer")
def test_the_backend_on_a_newer_pytorch(monkeypatch):
    torch.compiler.reset()
    compare(torch.compile(model := mlp(), backend="primitive_cache"), model, X, ours=2)
    monkeypatch.setattr(partition.Partition, "lowered", lambda self: 1 / 0)
    torch.compiler.reset()
    with pytest.warns(RuntimeWarning, match="raised ZeroDivisionError"):
        compare(torch.compile(model, backend="primitive_cache"), model, X, ours=0)


def test_without_the_flag_weights_are_compared():
    python("""
        import pytest, torch
        del torch._lazy_clone
        from primitive_cache.torch import optimize
        from support.torches import compare

        with pytest.warns(RuntimeWarning, match="lacks torch._lazy_clone"):
            fast = optimize(model := torch.nn.Sequential(torch.nn.Linear(4, 4)).eval())
        for _ in range(2):
            compare(fast, model, torch.ones(2, 4), ours="linear")
            fast[0].weight.data[2, 2] = model[0].weight.data[2, 2] = 5
    """)


def test_an_older_pytorch_gets_the_layers(monkeypatch, recwarn):
    monkeypatch.setattr(torch, "__version__", "2.12.1")
    compare(fast := optimize(model := mlp()), model, X, ours="linear linear")
    assert "needs PyTorch 2.13" in summary(fast) and not stats(fast)["captures"] and not recwarn


def test_importing_the_adapter_hooks_nothing():
    python("""
        import signal, torch
        from torch.nn.modules import module
        from torch.optim import optimizer

        def hooks():
            tables = [v for m in (module, optimizer) for n, v in vars(m).items() if n.endswith("hooks")]
            sizes = [len(table) for table in tables if isinstance(table, dict)]
            return sizes, list(sys.meta_path), signal.getsignal(signal.SIGINT)

        before = hooks()
        import primitive_cache.torch
        assert hooks() == before and len(before[0]) > 4 and "torch._dynamo" not in sys.modules
    """)
