"""What a release promises, as files that `tests/releases` holds every later version to.

With the release checked out, this writes its files:

    PYTHONPATH=tests python -m support.releases tests/releases/COMMIT

The files name this module's classes and repeat its calls, so only add to those.
"""

import contextlib
import importlib
import inspect
import io
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np

import primitive_cache as pc
from primitive_cache.bench.cli import main

MODULES = "", ".policies", ".bench", ".torch", ".observe.metrics"
COMMANDS = {
    "info": "info --json",
    "list": "bench --list --json",
    "simulated": "bench loop --simulate --limit 99 --policy lru --max-bytes 1MiB --json",
    "live": "bench loop --limit 9 --policy lru --json",
    "advise": "advise speech --limit 5000 --json",
}
_KEYED_BY_DATA = "operators", "exports", "unbuilt", "cuda"


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Return each public callable's parameters, and None for each other public attribute."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module("primitive_cache" + suffix)
        for name in module.__all__:
            path, thing = f"{module.__name__}.{name}", getattr(module, name)
            found[path] = _parameters(thing)
            for member in dir(thing) if isinstance(thing, type) else ():
                value = getattr(thing, member)
                is_method = inspect.isfunction(value)
                if member[0] != "_" or (is_method and member in ("__call__", "__len__")):
                    found[f"{path}.{member}"] = _parameters(value) if is_method else None
    results = {"stats()": pc.stats(), "memory()": pc.memory(), "memory().total": pc.memory().total}
    for call, result in results.items():
        found |= {f"{call}.{name}": None for name in dir(result) if name[0] != "_"}
    return found


def _printed(words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(words.split())
    return text.getvalue()


def flags():
    return {
        f"{command} {flag}"
        for command in ("", "bench", "advise", "record", "tune", "info")
        for flag in re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", _printed(f"{command} --help"), re.M)
    }


def _fields(path, value):
    yield f"{path}: {type(value).__name__}"
    if isinstance(value, list):
        for item in value:
            yield from _fields(f"{path}[]", item)
    elif isinstance(value, dict) and not path.endswith(_KEYED_BY_DATA):
        for name, item in value.items():
            yield from _fields(f"{path}.{name}", item)


def json_fields():
    """Return the path and type of everything in the commands' JSON."""
    return {
        field
        for name, words in COMMANDS.items()
        for field in _fields(name, json.loads(_printed(words)))
    }


def values(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def layers():
    """Return each kind of layer, with its function, arguments and input."""
    made = [(pc.Linear, pc.linear, (values(4, 6), values(4)), values(3, 6))]
    for n in (1, 2, 3):
        x, weight = values(2, 4, *[5] * n), values(4, 2, *[3] * n)
        for name, function, options in (
            (f"Conv{n}d", f"conv{n}d", (1, "same", 2, 2)),
            (f"ConvTranspose{n}d", f"conv_transpose{n}d", (2, 1, 1, 2)),
        ):
            made.append(
                (getattr(pc, name), getattr(pc, function), (weight, values(4), *options), x)
            )
    return made


def call_every_operator():
    x, w, row = values(2, 4, 6, 6), values(4, 4, 3, 3), values(4)
    for layer, function, arguments, input in layers():
        layer(*arguments, activation=("leaky_relu", 0.2))(input, function(input, *arguments))
    pc.conv_backward(x, x, w, padding=1)
    pc.linear_backward(x, x, values(6, 6))
    pc.leaky_relu(x, 0.5), pc.clamp(x, max=1), pc.gelu(x, "tanh"), pc.relu(x, out=x.copy())
    pc.add(x, 1), pc.div(x, x[0]), pc.cat([x, x[:, :2]], 1), pc.reshape(x.T, -1)
    pc.softmax(x, 1), pc.log_softmax(x), pc.layer_norm(x, (6, 6), eps=0.1)
    pc.batch_norm(x, row, row + 2, row, None, eps=0.1)
    pc.max_pool2d(x, 3, 2, 1, 1, True), pc.avg_pool2d(x, (3, 2), 2, 1, True, False, 3)
    pc.adaptive_avg_pool2d(x, (None, 4)), pc.sum(x, (0, 2), True), pc.max(x)
    pc.interpolate(x, (7, 9)), pc.interpolate(x, None, 1.5, "bicubic", True, False)


def model():
    """Return a model whose optimized form holds every kind of object that `optimize` leaves."""
    import torch

    from support.torches import Residual, trained

    torch.manual_seed(0)
    return trained(Residual())


def large_model():
    """Return a model with a weight that `freeze` moves, and a filter for Winograd's method."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Linear(20, 4), nn.LayerNorm(4)
    return nn.Sequential(*layers).eval()


def call_plans():
    """Run exact plans, buckets, Winograd's method and attention. Return each call's error."""
    import torch
    from torch import nn

    from primitive_cache.torch import optimize

    encoder = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)).eval()
    errors = []
    for eager, shapes in (
        (model(), [(2, 4, height, 6) for height in (6, 8, 10, 12)]),
        (large_model(), [(1, 64, 20, 20)]),
        (encoder, [(2, length, 8) for length in (5, 9, 40)]),
    ):
        fast = optimize(eager)
        with torch.no_grad():
            inputs = [torch.from_numpy(values(*shape)) for shape in shapes]
            errors += [float((fast(x) - eager(x)).abs().max()) for x in inputs]
    return errors


def write(folder):
    import torch

    from primitive_cache.torch import optimize

    surface = {"signatures": signatures(), "flags": sorted(flags()), "json": sorted(json_fields())}
    for name, part in surface.items():
        items = part.items() if isinstance(part, dict) else part
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    with pc.use(pc.PrimitiveCache()), pc.record(folder / "operators.jsonl"):
        call_every_operator()
    made = [layer(*arguments, activation="tanh") for layer, _, arguments, _ in layers()]
    (folder / "layers.pickle").write_bytes(pickle.dumps(made))
    models = [optimize(model()), optimize(model(), fuse=False)]
    frozen = optimize(large_model(), freeze=True)
    with torch.no_grad():  # So that their reports are not empty.
        for each in models:
            each(torch.ones(2, 4, 6, 6))
        frozen(torch.from_numpy(values(1, 64, 4, 20)))
    torch.save(models, folder / "models.pt")
    torch.save(frozen, folder / "frozen.pt")
    with pc.use(pc.PrimitiveCache()), pc.record(folder / "plans.jsonl"):
        call_plans()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
