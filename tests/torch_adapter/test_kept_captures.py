"""Captures in the folder that PRIMITIVE_CACHE_DIR names."""

import errno
import functools
import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from primitive_cache.bench.cli import info
from primitive_cache.errors import ConfigError
from primitive_cache.torch import optimize, stats, summary
from primitive_cache.torch.capture.kept import likeness
from support.torches import assert_same

FACTOR, IS_ON = 2.0, True
X = torch.linspace(-2, 2, 3 * 5 * 64).view(3, 5, 64).clone()


@functools.cache
@torch.compiler.assume_constant_result
def is_on():
    return IS_ON


def helper(x):
    return functional.max_pool1d(x.flatten(0, -2), 3, 1, 1).view_as(x).tanh() if is_on() else x


class Made:
    size = 1

    def __init__(self, first=1, *, second=1):
        self.total = first + second + self.size


class Net(nn.Module):
    shift = 1.0

    def __init__(self):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(64, 128), nn.Linear(128, 64), nn.LeakyReLU(0.1)
        self.sizes = [1, 2]

    def last(self, x):
        return x.cumsum(1) + (7 if hasattr(self, "extra") else 0)

    def forward(self, x, flag=False):
        y = helper(self.b(self.act(self.a(x)))) * FACTOR + self.shift + sum(self.sizes)
        y = y + float(os.environ.get("NET_OFFSET", "0")) + Made().total + abs(-self.shift)
        self.device = y.device
        return self.last(-y if flag else y)[:, : (x.shape[1] + 1) // 2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMITIVE_CACHE_DIR", str(path := tmp_path / "kept" / "ü x"))
    yield path
    gc.collect()


def answer(model=None, x=X, tolerance=None, keywords=None, **options):
    """Check a new optimized copy against eager. Return its counts of captured and loaded graphs."""
    fast = optimize(model := (model or Net()).eval(), **options)
    with torch.no_grad():
        ours, theirs = (each(x, **keywords or {}) for each in (fast, model))
    torch.testing.assert_close(ours, theirs, atol=tolerance or 1e-4, rtol=1e-4)
    assert stats(fast)["plans"]
    return len(stats(fast)["captures"]), stats(fast)["loaded_captures"]


def test_other_weights_and_sizes_need_no_capture_and_no_file_holds_them(folder):
    model = Net()
    nn.init.constant_(model.a.weight, 0.0123)
    assert answer(model) == (1, 0)
    assert [answer(), answer(x=torch.randn(1, 9, 64))] == [(0, 1)] * 2
    weights = model.a.weight.detach().numpy().tobytes()[:16]
    assert not any(weights in path.read_bytes() for path in folder.iterdir())


def test_a_mixture_of_experts_is_kept(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False}
    config, x = transformers.MixtralConfig(**sizes, **heads), torch.randint(9, (2, 5))
    counts = [answer(transformers.MixtralModel(config), x) for _ in range(2)]
    assert counts[0][0] and counts[1] == (0, counts[0][0])


def test_a_loaded_graph_reports_alike_and_still_sees_changes(folder):
    models = [optimize(Net().eval()) for _ in range(2)]
    with torch.no_grad():
        for fast in models:
            fast(X)
        first, second = map(stats, models)
        assert (second["loaded_captures"], second["share"]) == (1, 1)
        assert all(first[key] == second[key] for key in ("fusions", "within_plans", "cuts"))
        plain = Net().eval()
        for model in fast, plain:
            model.load_state_dict(fast.state_dict())
            model.b.weight.data.mul_(2), model.sizes.append(4)
            plain.load_state_dict(fast.state_dict())
        assert_same(fast(X), plain(X))


def _other_code(patch, model):
    patch.setattr(helper, "__code__", (lambda x: x.sigmoid()).__code__)


CHANGES = {
    "global": lambda patch, model: patch.setitem(globals(), "FACTOR", 3.0),
    "function": lambda patch, model: patch.setitem(globals(), "helper", torch.sin),
    "code": _other_code,
    "method": lambda patch, model: patch.setattr(Net, "last", lambda self, x: x * 3),
    "class attribute": lambda patch, model: patch.setattr(Net, "shift", 1.5),
    "default": lambda patch, model: patch.setattr(Net.forward, "__defaults__", (True,)),
    "new object": lambda patch, model: patch.setattr(Made.__init__, "__defaults__", (2,)),
    "its keyword": lambda patch, model: patch.setitem(Made.__init__.__kwdefaults__, "second", 2),
    "its class": lambda patch, model: patch.setattr(Made, "size", 2),
    "builtin": lambda patch, model: patch.setitem(globals(), "abs", float),
    "attribute": lambda patch, model: setattr(model.act, "negative_slope", 0.5),
    "new attribute": lambda patch, model: setattr(model, "extra", None),
    "child": lambda patch, model: setattr(model, "act", nn.ELU()),
    "item": lambda patch, model: model.sizes.__setitem__(0, 5),
    "length": lambda patch, model: model.sizes.append(5),
    "variable": lambda patch, model: patch.setenv("NET_OFFSET", "2"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_captured_again_and_both_are_kept(folder, monkeypatch, change):
    assert answer() == (1, 0)
    with monkeypatch.context() as patch:
        change(patch, model := Net())
        assert [answer(model), answer(model)] == [(1, 0), (0, 1)]
    assert answer() == (0, 1)


def test_a_result_that_is_constant_in_one_process_may_differ_in_the_next(folder, monkeypatch):
    assert answer() == (1, 0)
    monkeypatch.setitem(globals(), "IS_ON", False)
    monkeypatch.setitem(globals(), "is_on", functools.cache(is_on.__wrapped__))
    assert [answer(), answer()] == [(1, 0), (0, 1)]


def test_another_option_or_argument_is_captured_again(folder):
    assert answer() == (1, 0)
    assert answer(precision="int8", tolerance=0.3) == answer(x=X[0]) == (1, 0)
    assert answer(keywords={"flag": False}) == answer(keywords={"flag": True}) == (1, 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut or damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "cut or damaged"),
        (lambda data: b"", "no file of primitive-cache's"),
        (lambda data: b"cos\nabort\n(tR.", "no file of primitive-cache's"),
    ],
)
def test_a_broken_file_costs_one_capture_and_a_warning(folder, damage, message):
    answer(), gc.collect()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning, match=message):
        assert answer() == (1, 0)
    assert answer() == (0, 1)


def test_another_version_is_captured_again(folder, monkeypatch):
    answer()
    monkeypatch.setitem(likeness.versions(), "PyTorch", "9.0")
    with pytest.warns(RuntimeWarning, match="another version of PyTorch"):
        assert answer() == (1, 0)


@pytest.mark.parametrize("mode", [0o777, 0o775, 0o1777])
def test_a_folder_that_others_can_write_to_is_refused(folder, mode):
    answer(), gc.collect()
    folder.chmod(mode)
    with pytest.warns(RuntimeWarning, match="written by other users"):
        assert answer() == (1, 0)
    assert "written by other users" in info.gather()["folder"]["problem"]


def _failing(number):
    def write(path, data):
        raise OSError(number, os.strerror(number))

    return write


def test_a_full_disk_costs_a_warning_and_leaves_no_file(folder, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", _failing(errno.ENOSPC))
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert answer() == (1, 0)
    assert not list(folder.iterdir())


def test_a_read_only_folder_serves_what_it_has(folder, monkeypatch):
    answer()
    monkeypatch.setattr(Path, "write_bytes", _failing(errno.EROFS))
    assert [answer(), answer(x=X[0])] == [(0, 1), (1, 0)]


def test_the_folder_is_bounded_and_other_files_stay(folder, monkeypatch):
    answer(), gc.collect()
    (own := folder / "notes.capture").write_bytes(b"x" * 500_000)
    most = int(2.5 * info.gather()["folder"]["bytes"])
    monkeypatch.setenv("PRIMITIVE_CACHE_DIR_MAX_BYTES", str(most))
    for x in X[0], X[None], X[None, None]:
        answer(x=x)
    facts = info.gather()
    assert (facts["folder"]["captures"], own.exists()) == (2, True)
    assert facts["folder"]["bytes"] <= most
    assert f"{folder} holds 2 captures" in "\n".join(info.lines(facts))
    assert answer(x=X[None, None]) == (0, 1)


def test_a_kept_graph_may_return_a_local_class(folder):
    class Result:
        pass

    class Local(Net):
        def forward(self, x):
            result = Result()
            result.y = self.b(self.a(x))
            return result

    fast = optimize(Local().eval())
    with torch.no_grad():
        assert type(fast(X)) is Result
        other = optimize(Local().eval())
        assert type(other(X)) is Result
    assert stats(other)["loaded_captures"] == 1


def test_a_graph_that_cannot_be_kept_says_so(folder):
    class Branching(Net):
        def forward(self, x):
            y = self.b(self.a(x))
            return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))

    for _ in range(2):
        fast = optimize(model := Branching().eval())
        with torch.no_grad():
            assert_same(fast(X), model(X))
        assert not stats(fast)["loaded_captures"] and "did not keep a capture" in summary(fast)


PROGRAM = """
import json, torch, primitive_cache as pc
from primitive_cache.torch import optimize, stats

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.b(self.a(x).relu()) + 1

fast = optimize(model := Net().eval())
with torch.inference_mode():
    for rows in 5, 9, 30:
        before = pc.stats().misses
        torch.testing.assert_close(fast(x := torch.randn(rows, 8)), model(x))
print(json.dumps([len(stats(fast)["captures"]), pc.stats().misses - before]))
"""


def test_a_later_process_finds_captures_and_plans_until_the_source_changes(tmp_path):
    def run(text, **variables):
        (tmp_path / "serve.py").write_text(text)
        command, options = [sys.executable, "serve.py"], {"capture_output": True, "text": True}
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, **options)
        assert not done.returncode, done.stderr
        return json.loads(done.stdout), done.stderr

    kept = {"PRIMITIVE_CACHE_DIR": "kept"}
    assert run(PROGRAM, **kept) == ([1, 1], "")
    assert run(PROGRAM, **kept) == ([0, 0], "")
    counts, errors = run(PROGRAM.replace("+ 1", "+ 2"), **kept)
    assert counts == [1, 1]
    assert "serve.py has changed" in errors


def test_nothing_is_written_without_the_variable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("HOME", str(tmp_path))
    assert [answer(), answer()] == [(1, 0)] * 2
    assert not list(tmp_path.iterdir())
    assert info.gather()["folder"] is None


def test_a_bad_bound_is_an_error_at_once(folder, monkeypatch):
    monkeypatch.setenv("PRIMITIVE_CACHE_DIR_MAX_BYTES", "lots")
    with pytest.raises(ConfigError, match="PRIMITIVE_CACHE_DIR_MAX_BYTES"):
        optimize(Net())
