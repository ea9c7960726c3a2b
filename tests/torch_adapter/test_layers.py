import copy
import functools
import gc
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as hooks
from torch.nn.utils import parametrizations, parametrize
from torch.utils._python_dispatch import BaseTorchDispatchMode

import primitive_cache as pc
from primitive_cache.torch import optimize, summary
from support.cases import Draw, convolution
from support.torches import assert_same, compare, lookups, steps, trained

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning", "ignore:little or"
)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d])
def test_convolutions_give_eagers_values_and_strides(kind):
    for seed in range(60):
        draw, transposed = Draw(seed), "Transpose" in kind.__name__
        (x, weight, bias), options = convolution(draw, int(kind.__name__[-2]), transposed)
        channels = weight.shape[1] * options["groups"], len(weight)
        if not transposed and x.size:
            options["padding_mode"] = draw.pick("zeros", "zeros", "replicate")
        model = kind(
            *channels[:: -1 if transposed else 1],
            weight.shape[2:],
            bias=bias is not None,
            **options,
        )
        x = torch.tensor(x, dtype=torch.float32)
        if x.dim() == weight.ndim and draw.pick(0, 1):
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        if weight.ndim == 4 and draw.pick(0, 0, 1):
            model.to(memory_format=torch.channels_last)
        compare(optimize(model), model, x, ours=1)


@pytest.fixture(params=[False, True], ids=["layers", "fused"])
def pair(request):
    model = trained(
        nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(6, 5))
    )
    fast = optimize(model, fuse=request.param)
    return fast, model, torch.randn(2, 4, 8)


def test_the_original_is_left_alone(pair):
    fast, model, x = pair
    compare(model, model, x, ours=0)
    assert list(fast.state_dict()) == list(model.state_dict()) and type(fast) is type(model)
    assert optimize(model, inplace=True) is model and optimize(model, inplace=True) is model
    compare(fast, model, x, ours=2)
    assert "replaced Conv1d" in summary(model) and steps(model, x) == "[conv+relu linear]"


class Doubled(nn.Conv1d):
    def forward(self, x):
        return super().forward(x) * 2


class Scaled(nn.Linear):
    weight = property(lambda self: self._parameters["weight"] * 2)


CHANGES = {
    "in place": lambda m: m[0].weight[1:].mul_(2),
    "bias": lambda m: m[3].bias[1:].add_(1),
    "statistics": lambda m: m[1].running_var[1:].add_(1),
    "training step": lambda m: (m.train()(torch.arange(64.0).view(2, 4, 8)), m.eval()),
    "state dict": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "assigned state": lambda m: m.load_state_dict(
        {k: v * 2 for k, v in m.state_dict().items()}, assign=True
    ),
    "swapped": lambda m: torch.utils.swap_tensors(m[3].weight, nn.Parameter(torch.ones(5, 6))),
    "new data": lambda m: setattr(m[3].weight, "data", torch.ones(5, 6)),
    "expanded data": lambda m: setattr(m[3].weight, "data", torch.arange(6.0).expand(5, 6)),
    "fewer rows": lambda m: [setattr(p, "data", p.data[:3]) for p in m[3].parameters()],
    "other strides": lambda m: setattr(m[3].weight, "data", m[3].weight.data.view(6, 5).T),
    "other class": lambda m: setattr(m[0], "__class__", Doubled),
    "patched": lambda m: setattr(m[0], "_conv_forward", lambda *args: torch.conv1d(*args) * 2),
    "misaligned data": lambda m: setattr(
        m[3].weight,
        "data",
        torch.frombuffer(
            bytearray(b"?" + np.arange(30, dtype="f4").tobytes()), dtype=torch.float32, offset=1
        )
        .view(6, 5)
        .T,
    ),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "option": lambda m: setattr(m[1], "eps", 0.5),
    "geometry": lambda m: vars(m[0]).update(dilation=(2,), padding=(1,)),
    "new child": lambda m: m.__setitem__(2, nn.Tanh()),
    "hook": lambda m: m[0].register_forward_hook(lambda module, args, y: y + 1),
    "train": lambda m: m.train(),
    "parametrized": lambda m: parametrize.register_parametrization(m[0], "weight", nn.Tanh()),
    "shared memory": lambda m: m.share_memory(),
    "all through data": lambda m: m[0].weight.data.mul_(2),
    "part through data": lambda m: m[0].weight.data[1:].mul_(2),
}
#: These leave the convolution to PyTorch.
DISABLING = "hook", "parametrized"
#: So do these, unless a capture sees through them.
PATCHES = "other class", "patched"


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_takes_effect(pair, change):
    fast, model, x = pair
    compare(fast, model, x, ours=2)
    with torch.no_grad():
        CHANGES[change](fast), CHANGES[change](model)
    is_captured = "captured" in summary(fast)
    compare(fast, model, x, ours=1 if change in DISABLING + PATCHES * (not is_captured) else 2)


def test_a_new_class_with_the_same_forward_counts():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    compare(fast := optimize(model, fuse=False), model, x, ours=1)
    fast.__class__ = model.__class__ = Scaled
    compare(fast, model, x, ours=0)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_patch_of_a_layers_class_counts(is_early, monkeypatch):
    model, x, stock = nn.Linear(4, 4), torch.randn(2, 4), nn.Linear.forward
    compare(fast := optimize(model), model, x, ours=1)
    monkeypatch.setattr(nn.Linear, "forward", functools.wraps(stock)(lambda m, x: stock(m, x) + 1))
    compare(optimize(model) if is_early else fast, model, x, ours=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fast_and_has_weights_of_its_own(pair, clone):
    fast, model, x = pair
    compare(fast, model, x, ours=2)
    twin = clone(fast)
    nn.init.zeros_(fast[0].weight)
    compare(twin, model, x, ours=2)
    assert steps(twin, x) == steps(fast, x)


def test_gradients_autocast_and_other_dtypes_go_to_pytorch(pair):
    fast, model, x = pair
    for each in (fast, model):
        each(x).sum().backward()
    assert_same(fast[0].weight.grad, model[0].weight.grad)
    assert lookups() == 0
    with torch.autocast("cpu"):
        compare(fast, model, x, ours=0)
    compare(torch.vmap(fast), torch.vmap(model), x[None], ours=0)
    if hasattr(torch.jit, "trace"):
        with torch.no_grad():
            compare(torch.jit.trace(fast, x), model, x + 1, ours=0)
    compare(fast.double(), model.double(), x.double(), ours=0)


WATCHERS = {
    "function mode": lambda: torch.device("cpu"),
    "dispatch mode": BaseTorchDispatchMode,
    "forward gradients": forward_ad.dual_level,
    "global hook": lambda: hooks.register_module_forward_hook(lambda m, args, y: y + 1),
    "global pre-hook": lambda: hooks.register_module_forward_pre_hook(lambda m, args: args[0] + 1),
}


@pytest.mark.parametrize("watcher", WATCHERS.values(), ids=WATCHERS)
def test_calls_that_something_watches_go_to_pytorch(pair, watcher):
    with watcher():
        compare(*pair, ours=0)
    compare(*pair, ours=2)


def test_unusual_tensors_and_arguments_go_to_pytorch():
    class Marked(torch.Tensor):
        pass

    model, x = nn.ConvTranspose1d(4, 4, 3, stride=2), torch.randn(1, 4, 5)
    fast = optimize(model)
    for call in (
        lambda m: m(x.as_subclass(Marked)),
        lambda m: m(torch.complex(x, x).conj().imag),
        lambda m: m(x, [12]),
        lambda m: m(x, output_size=[12]),
    ):
        with torch.no_grad():
            assert_same(result := call(fast), expected := call(model))
        assert type(result) is type(expected) and lookups() == 0
    compare(fast, model, x, ours=1)


def test_errors_are_pytorchs(pair):
    with torch.no_grad(), pytest.raises(RuntimeError, match="to have 4 channels"):
        pair[0](torch.ones(2, 3, 8))


def test_nan_is_not_hidden_and_the_input_stays_resizable(pair):
    fast, model, x = pair
    compare(fast, model, x, ours=2)
    x[0, 0, 0] = torch.nan
    compare(fast, model, x, ours=2 * ("captured" not in summary(fast)))
    with torch.inference_mode():
        fast(x)
    assert x.resize_(1000).shape == (1000,)


def test_the_thread_count_is_pytorchs(pair, cache):
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            compare(*pair, ours=2)
    finally:
        torch.set_num_threads(threads)
    assert {key[2] for key in cache._slots} == {1, 3}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_weight_norm(normalize, fuse):
    model, x = nn.Sequential(normalize(nn.Conv1d(4, 4, 3)), nn.GELU()), torch.randn(1, 4, 9)
    fast = optimize(model, fuse=fuse)
    for _ in range(2):
        compare(fast, model, x, ours=1)
        for parameter in (*fast.parameters(), *model.parameters()):
            parameter.detach().add_(0.5)


def test_what_is_left_is_reported_with_its_reason():
    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    class Plain(nn.Linear):
        pass

    model = nn.Sequential(
        Own(4, 4), nn.Linear(4, 4), parametrizations.orthogonal(nn.Linear(4, 4)), Plain(4, 4)
    )
    model[1].register_forward_pre_hook(lambda module, args: args[0] + 1)
    compare(fast := optimize(model), model, torch.randn(3, 4), ours=1)
    for phrase in (
        "own forward [1]: 0",
        "has hooks [1]: 1",
        "unknown parametrization [1]: 2",
        "replaced Linear [1]: 3",
    ):
        assert phrase in summary(fast)
    with torch.inference_mode():
        assert "replaced" in summary(optimize(nn.Linear(4, 4), inplace=True))


def test_layers_with_their_own_forward_get_no_warning_if_a_capture_takes_them():
    class Own(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    model = nn.Sequential(Own(4, 4), Own(4, 4)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compare(fast := optimize(model), model, torch.randn(3, 4), ours=2)
    assert summary(fast).startswith("100% ")
    with pytest.warns(RuntimeWarning, match="has its own forward"):
        optimize(model, fuse=False)


def test_layers_that_we_cannot_stand_in_for_keep_their_forward():
    patched = nn.Linear(4, 4)
    patched.forward = torch.tanh
    for model, phrase in (
        (patched, "its forward was replaced"),
        (nn.Linear(4, 4).double(), "not plain float32"),
        (nn.MultiheadAttention(4, 2), "only inside a captured model"),
        (nn.RNN(1, 1), "RNN is not supported"),
    ):
        fast = optimize(model)
        assert phrase in summary(fast)
        forwards = {vars(module).get("forward") for module in fast.modules()}
        assert forwards == {torch.tanh if model is patched else None}


def test_an_automatic_size_grows_less_readily():
    pc.set_default(cache := pc.PrimitiveCache(size="auto"))
    auto = cache._store._ledger.auto
    before = auto.par_size
    optimize(nn.Linear(4, 4))
    assert auto.par_size < before


def test_packed_weights_are_counted_and_freed():
    gc.collect()
    before, model = pc.memory().weights.current, nn.Linear(256, 256)
    compare(fast := optimize(model), model, torch.randn(3, 256), ours=1)
    assert pc.memory().weights.current - before == model.weight.nbytes
    del fast
    gc.collect()
    assert pc.memory().weights.current == before


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(4, 6, 3, padding=3, dilation=3),
        lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=2, groups=2),
        lambda: nn.Conv1d(4, 6, 10, stride=5, padding=12),
        lambda: nn.Conv1d(4, 6, 2, stride=3),
        lambda: nn.Conv1d(4, 6, 5, padding=2, padding_mode="reflect"),
        lambda: nn.ConvTranspose1d(4, 6, 8, stride=4, padding=2, output_padding=3),
        lambda: nn.ConvTranspose1d(4, 6, 2, stride=3, padding=5, dilation=2),
    ],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_new_lengths_of_a_single_1d_layer_share_a_few_primitives(make, batch):
    fast = optimize(model := make().eval(), fuse=False)
    with torch.no_grad():
        for length in 30, 31, *range(1100, 2000, 37):
            assert_same(fast(x := torch.randn(*batch, 4, length)), model(x))
    assert pc.stats().misses <= 2 + model.stride[0]
    assert "ran 0 plans and 27 single layers" in summary(fast)
