"""After any kind of training, an optimized model answers with its new weights."""

import copy
import io
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations

from primitive_cache.backends.onednn.program import WeightLayout
from primitive_cache.torch import optimize, repack
from support.torches import assert_same, compare, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

X = torch.randn(3, 2, 6, generator=torch.Generator().manual_seed(0))


def eager():
    """Return a model in which only a part of each parameter gets a gradient from `loss`."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    )
    trained(model)[1].bias.data[0] = -100
    return model


def loss(model):
    return model(X)[:, 1:].square().mean()


@pytest.fixture(params=[False, True], ids=["layers", "fused"])
def fuse(request):
    return request.param


@pytest.fixture
def check(fuse):
    """Evaluate on our kernels, as eager does. The answer must be new, unless `changed` is false."""
    answers = weakref.WeakKeyDictionary()

    def check(fast, changed=True):
        (model := eager()).load_state_dict(fast.state_dict())
        compare(fast.eval(), model, X, ours="[conv+relu linear]" if fuse else "conv linear")
        answer = model(X).detach()
        if fast in answers:
            assert torch.allclose(answer, answers[fast], rtol=1e-3, atol=1e-3) != changed
        answers[fast] = answer

    return check


@pytest.fixture
def fast(fuse, check):
    check(fast := optimize(eager(), fuse=fuse))
    return fast


@pytest.fixture
def packed(monkeypatch):
    """The shapes of the weights that were packed."""
    shapes, pack = [], WeightLayout.pack
    monkeypatch.setattr(
        WeightLayout, "pack", lambda self, array: (shapes.append(array.shape), pack(self, array))[1]
    )
    return shapes


def by_hand(parameters, gradients=None):
    parameters = list(parameters)
    for p, gradient in zip(parameters, gradients or [p.grad for p in parameters], strict=True):
        p.data -= 0.05 * gradient


def give_gradients(model):
    """As a parameter server does: the model sees neither a forward nor a backward."""
    (worker := eager()).load_state_dict(model.state_dict())
    loss(worker).backward()
    for p, other in zip(model.parameters(), worker.parameters(), strict=True):
        p.grad = other.grad


class ThroughData(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        if closure:
            closure()
        for group in self.param_groups:
            for p in group["params"]:
                p.data.sub_(p.grad, alpha=0.05)


STYLES = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
OPTIMIZERS = {
    f"{style} {kind.__name__}": partial(kind, lr=0.05, weight_decay=0, **options)
    for kind in (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)
    for style, options in STYLES.items()
} | {"LBFGS": partial(optim.LBFGS, lr=0.1, max_iter=2), "through data": ThroughData}
FUSED = OPTIMIZERS["fused Adam"]


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_optimizer_in_every_order(fast, check, make):
    optimizer = make(fast.parameters())

    def closure(training, evaluate):
        optimizer.zero_grad()
        (value := loss(fast.train(training))).backward()
        if evaluate:
            with torch.inference_mode():
                fast.eval()(X)
        return value

    for training in (False, True):
        for evaluate in (False, True):
            optimizer.step(partial(closure, training, evaluate))
            check(fast)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "LBFGS"])
def test_a_step_with_gradients_from_elsewhere(fast, check, name):
    give_gradients(fast)
    OPTIMIZERS[name](fast.parameters()).step()
    check(fast)


def test_a_step_on_frozen_parameters_that_were_given_gradients(fast, check):
    give_gradients(fast.requires_grad_(False))
    FUSED(fast.parameters()).step()
    check(fast)


def test_an_optimizer_that_needs_no_gradients(fast, check):
    class Search(ThroughData):
        def step(self):
            self.param_groups[0]["params"][0].data[1:] += 1

    Search(fast.requires_grad_(False).parameters()).step()
    check(fast)


def test_a_step_under_a_gradient_scaler(fast, check):
    optimizer, scaler = FUSED(fast.parameters()), torch.amp.GradScaler("cpu")
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(loss(fast)).backward()
        check(fast, changed=False)
        scaler.step(optimizer)
        scaler.update()
        check(fast)


@pytest.mark.parametrize("name", ["plain Adam", "fused Adam", "through data"])
def test_a_compiled_step(fast, check, name):
    torch.compiler.reset()
    optimizer = OPTIMIZERS[name](fast.parameters())
    # Dynamo takes our own optimizer whole, so with that one any break of the graph is our hook's.
    step = torch.compile(optimizer.step, backend="aot_eager", fullgraph=name == "through data")
    for _ in range(2):
        give_gradients(fast)
        step()
        optimizer.zero_grad()
        check(fast)


def test_training_through_a_compiled_model(fast, check):
    torch.compiler.reset()
    loss(torch.compile(fast, backend="aot_eager", fullgraph=True)).backward()
    by_hand(fast.parameters())
    check(fast)


@pytest.mark.parametrize("part", [slice(None), 0, 1, 4], ids=["all", "conv", "norm", "linear"])
def test_steps_by_hand(fast, check, part):
    parameters = list(fast.requires_grad_(False)[part].requires_grad_().parameters())
    by_hand(parameters, torch.autograd.grad(loss(fast), parameters))
    check(fast)
    loss(fast).backward()
    check(fast, changed=False)
    for _ in range(2):
        by_hand(parameters)
        check(fast)


def test_steps_by_hand_under_autocast(fast, check):
    with torch.autocast("cpu"):
        value = loss(fast)
    by_hand(fast.parameters(), torch.autograd.grad(value, list(fast.parameters())))
    check(fast)


def test_a_moving_average_of_another_model(fast, check):
    for p in fast.parameters():
        p.data.lerp_(torch.ones_like(p), 0.1)
    check(fast)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_statistics_that_only_a_forward_changes(fast, check, mode):
    with mode():
        fast.train()(X * 3)
    check(fast)


def test_statistics_that_another_module_changes(fast, check):
    other = nn.BatchNorm1d(4)
    other.running_mean, other.running_var = fast[1].running_mean, fast[1].running_var
    other(torch.randn(5, 4) * 3)
    check(fast)


def test_an_optimizer_made_before_optimize(fuse, check):
    optimizer = FUSED((model := eager()).parameters())
    check(twin := optimize(model, fuse=fuse))
    check(optimize(model, inplace=True, fuse=fuse))
    give_gradients(model)
    optimizer.step()
    check(model)
    check(twin, changed=False)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, reloaded])
def test_a_copy_trains_on_its_own(fast, check, clone):
    check(twin := clone(fast))
    give_gradients(twin)
    FUSED(twin.parameters()).step()
    check(twin)
    check(fast, changed=False)


@pytest.mark.parametrize("update", [by_hand, lambda parameters: FUSED(parameters).step()])
@pytest.mark.parametrize("tie", ["parameters", "memory"])
def test_training_another_model_with_the_same_weights(fast, check, fuse, tie, update):
    other = eager()
    if tie == "parameters":
        other.load_state_dict(fast.state_dict(keep_vars=True), assign=True)
    else:
        for p, ours in zip(other.parameters(), fast.parameters(), strict=True):
            p.data = ours.data
        check(optimize(other, inplace=True, fuse=fuse))
    loss(other).backward()
    update(other.parameters())
    check(fast)


@pytest.mark.filterwarnings("ignore:little or nothing")
def test_a_call_with_gradients_reaches_every_model_with_those_weights(fast, check, fuse):
    (other := eager()).load_state_dict(fast.state_dict(keep_vars=True), assign=True)
    parameters = list(optimize(other, inplace=True, fuse=fuse).parameters())
    by_hand(parameters, torch.autograd.grad(loss(other), parameters))
    check(fast)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_head_tied_to_an_embedding_that_trains_alone(sparse):
    model = nn.Sequential(nn.Embedding(5, 4, sparse=sparse), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    fast, tokens = optimize(model), torch.tensor([3, 4])
    for _ in range(3):
        compare(fast, model, tokens, ours=1)
        for each in (fast, model):
            each[0](tokens).sum().backward()
            by_hand(each[0].parameters())


def test_weight_norm(fuse):
    model = nn.Sequential(parametrizations.weight_norm(nn.Conv1d(2, 4, 3)), nn.GELU()).eval()
    fast = optimize(model, fuse=fuse)
    for _ in range(3):
        compare(fast, model, X, ours=1)
        for each in (fast, model):
            loss(each).backward()
            FUSED(each.parameters()).step()


def test_only_what_trains_is_packed_again(fast, check, fuse, packed):
    check(teacher := optimize(eager(), fuse=fuse))
    fast[:2].requires_grad_(False)
    optimizer = FUSED(fast.parameters())
    for repeat in range(3):
        packed.clear()
        optimizer.zero_grad()
        loss(fast).backward()
        teacher.requires_grad_(False)(X.clone().requires_grad_()).sum().backward()
        optimizer.step()
        check(fast)
        check(teacher, changed=False)
        # At first the frozen layer is also packed unfolded, for the calls that train.
        assert packed == [(3, 16)] or (not repeat and packed == [(4, 2, 3), (3, 16)])


def test_weights_that_are_nan_are_packed_once(packed):
    nn.init.constant_((model := nn.Linear(6, 2)).weight, torch.nan)
    fast = optimize(model)
    for _ in range(2):
        compare(fast, model, X, ours=1)
    assert packed == [(2, 6)]


def test_a_write_through_numpy(fast, check):
    for layer in (fast[0], fast[4]):
        layer.weight.detach().numpy()[1:] *= 2
        check(fast)


def test_other_optimizers_work_as_before(fast):
    parameters = [
        nn.Parameter(tensor) for tensor in (torch.eye(2).to_sparse(), torch.ones(2, device="meta"))
    ]
    for p in parameters:
        p.grad = p.detach().clone()
    optim.SGD(parameters, lr=0.5).step()
    assert_same(parameters[0].detach().to_dense(), torch.eye(2) / 2)


def test_torch_func_gets_eagers_gradients(fast):
    def gradients(model):
        call = partial(torch.func.functional_call, model)
        return torch.func.grad(lambda p: loss(partial(call, p)))(dict(model.named_parameters()))

    assert_same(gradients(fast), gradients(eager()))


def test_watching_keeps_no_weights_alive_and_adds_no_hook(fuse, check):
    fast = optimize(eager(), fuse=fuse)
    for _ in range(2):
        check(fast, changed=False)
        repack(fast)
    assert not fast[0].weight._post_accumulate_grad_hooks
    storage = weakref.ref(fast[0].weight.untyped_storage())
    del fast
    assert storage() is None
