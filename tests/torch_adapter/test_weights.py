"""Any write to a weight or buffer reaches the answer, wherever its memory lies."""

import copy
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import primitive_cache as pc
from primitive_cache.backends.onednn.program import WeightLayout
from primitive_cache.torch import optimize, repack, stats
from support.torches import compare, trained

X = torch.randn(3, 2, 6, generator=torch.Generator().manual_seed(0))
NAMES = "0.weight", "0.bias", "1.running_var", "4.weight", "4.bias"


def eager():
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
    return trained(nn.Sequential(*layers))


@pytest.fixture(params=[False, True], ids=["layers", "fused"])
def fuse(request):
    return request.param


@pytest.fixture
def packed(monkeypatch):
    shapes, pack = [], WeightLayout.pack
    monkeypatch.setattr(WeightLayout, "pack", lambda *a: shapes.append(a[1].shape) or pack(*a))
    return shapes


def tensor(model, name):
    return getattr(model[int(name[0])], name[2:])


def check(fast):
    (model := eager()).load_state_dict(fast.state_dict())
    compare(fast, model, X, ours=2)


def write_and_check(fast, aliases):
    """Change the last element of each, and then swap two, which no sum would show."""
    check(fast)
    for alias in aliases:
        flat = alias().reshape(-1)
        flat[-1] += 1
        check(fast)
        flat[[1, 2]] = flat[[2, 1]]
        del flat
        check(fast)


ALIASES = {
    "data": lambda t: t.data,
    "numpy": lambda t: t.detach().numpy(),
    "dlpack": lambda t: np.from_dlpack(t.detach()),
    "storage": lambda t: torch.empty(0).set_(t.untyped_storage()),
}


@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
@pytest.mark.parametrize("is_older", [False, True])
def test_a_write_through_an_alias(fuse, alias, is_older):
    fast = optimize(eager(), fuse=fuse)
    held = [alias(tensor(fast, name)) for name in NAMES if is_older]
    made = [lambda name=name: alias(tensor(fast, name)) for name in NAMES]
    write_and_check(fast, [lambda each=each: each for each in held] or made)


def test_weights_are_compared_only_while_an_alias_lives(fuse):
    before = pc.memory().weights.current
    check(fast := optimize(eager(), fuse=fuse))
    usual = pc.memory().weights.current - before
    assert not stats(fast)["compared_weights"]
    held = fast[4].weight.detach().numpy()
    check(fast)
    assert stats(fast)["compared_weights"] == ["4.weight"]
    del held
    with torch.no_grad():
        for _ in range(40):
            fast(X)
    assert not stats(fast)["compared_weights"] and pc.memory().weights.current - before == usual


def test_weights_that_numpy_owns(fuse):
    arrays = {name: t.numpy().copy() for name, t in eager().state_dict().items()}
    (fast := eager()).load_state_dict(
        {n: torch.from_numpy(a) for n, a in arrays.items()}, assign=True
    )
    optimize(fast, inplace=True, fuse=fuse)
    write_and_check(fast, [lambda name=name: arrays[name] for name in NAMES])


def test_weights_in_one_flat_buffer(fuse):
    flat = nn.utils.parameters_to_vector((fast := eager()).parameters()).detach()
    nn.utils.vector_to_parameters(flat, fast.parameters())
    write_and_check(optimize(fast, inplace=True, fuse=fuse), [lambda: flat])


def test_a_write_by_another_process(fuse):
    check(fast := optimize(eager(), fuse=fuse).share_memory())
    worker = multiprocessing.get_context("fork").Process(target=fast[4].weight.data[1:].zero_)
    worker.start(), worker.join()
    assert not fast[4].weight[1:].any()
    check(fast)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_mapped_checkpoint(fuse, tmp_path, is_late):
    torch.save(eager().state_dict(), path := tmp_path / "weights.pt")
    fast = optimize(eager(), fuse=fuse) if is_late else eager()
    fast.load_state_dict(torch.load(path, mmap=True), assign=True)
    if not is_late:
        check(optimize(fast, inplace=True, fuse=fuse))
        assert str(path) not in Path("/proc/self/maps").read_text()
        assert not stats(fast)["compared_weights"]
    write_and_check(fast, [lambda name=name: tensor(fast, name).data for name in NAMES])


def test_a_file_that_is_mapped_as_shared_stays_so(fuse, tmp_path):
    (weight := (fast := eager())[4].weight).detach().numpy().tofile(path := tmp_path / "weight")
    weight.data = torch.from_numpy(np.memmap(path, np.float32, "r+")).view(3, 16)
    optimize(fast, inplace=True, fuse=fuse)
    write_and_check(fast, [lambda: np.memmap(path, np.float32, "r+")])


def test_weights_from_inference_mode(fuse):
    with torch.inference_mode():
        fast = optimize(eager(), inplace=True, fuse=fuse)
        write_and_check(fast, [lambda: fast[0].weight, lambda: fast[4].bias])


def test_a_reader_that_keeps_clearing_the_flag_costs_no_more_packing(fuse, packed):
    check(fast := optimize(eager(), fuse=fuse))
    packed.clear()
    for _ in range(10):
        fast[4].weight.data_ptr()
        check(fast)
    assert packed == [(3, 16)] * 2
    write_and_check(fast, [lambda: fast[4].weight.data])


def test_a_layer_that_runs_both_ways_is_packed_once(packed):
    fast = optimize(model := nn.Sequential(nn.Linear(64, 64), nn.Tanh()).eval())
    compare(fast, model, x := torch.randn(3, 64), ours="[linear+tanh]")
    compare(fast[0], model[0], x, ours="linear")
    assert packed == [(64, 64)]


def test_a_frozen_model_needs_repack_only_for_writes_that_pytorch_does_not_count(fuse):
    model, x = nn.Sequential(nn.Linear(128, 128), nn.Tanh()).eval(), torch.randn(3, 128)
    fast = optimize(model, fuse=fuse, freeze=True)

    def fused_step(m):
        with torch.enable_grad():
            m(x).sum().backward()
        m(x)
        torch.optim.SGD(m.parameters(), 0.1, fused=True).step()

    compare(fast, model, x, ours=1)
    for change in (
        lambda m: m[0].weight[1:].mul_(2),
        lambda m: (m[0].weight.data[1:].neg_(), repack(m)),
        fused_step,
    ):
        with torch.no_grad():
            change(fast), change(model)
        compare(fast, model, x, ours=1)
        assert torch.equal(copy.deepcopy(fast)[0].weight, fast[0].weight)
