"""Each operation that plans take, at awkward sizes: is `optimize` ever slower than eager?"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.bench.speed import timing
from primitive_cache.bench.text import seconds
from primitive_cache.torch import optimize, stats

_SEEN, _NEW = 6, 10


class _After(nn.Module):
    """A plan needs a product, so a light one comes before each other operation."""

    def __init__(self, layer: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x: Tensor) -> Any:
        result = self.function(self.layer(x))
        return result[0] if isinstance(result, tuple) else result


class _Case(NamedTuple):
    model: nn.Module
    #: Its input's shape. New sizes differ along `axis`.
    shape: tuple[int, ...]
    axis: int


def _on_rows(function: Any, width: int = 64, shape: tuple[int, ...] = (8000,)) -> _Case:
    return _Case(_After(nn.Linear(16, width), function), (*shape, 16), len(shape) - 1)


def _on_maps(function: Any, channels: int = 32, sides: tuple[int, ...] = (131, 97)) -> _Case:
    layer = getattr(nn, f"Conv{len(sides)}d")(4, channels, 3, padding=1)
    return _Case(_After(layer, function), (1, 4, *sides), 2)


def _alone(layer: nn.Module, *shape: int) -> _Case:
    return _Case(_After(layer, nn.Identity()), shape, 2 if hasattr(layer, "groups") else 0)


def _attention(y: Any, heads: int) -> Tensor:
    split = y.unflatten(-1, (heads, -1)).transpose(1, 2)
    return functional.scaled_dot_product_attention(split, split, split)


def _cases() -> Iterator[tuple[str, _Case]]:
    f: Any = functional
    for name in ("gelu", "elu", "hardswish", "softplus", "mish", "glu"):
        yield name, _on_rows(lambda y, name=name: getattr(f, name)(y.abs()))
    yield "exp and log", _on_rows(lambda y: y.exp().log())
    yield "powers", _on_rows(lambda y: (y**3).abs().rsqrt())
    yield "times a column", _on_rows(lambda y: y * y[:, :1])
    yield "times a column, rows of 3", _on_rows(lambda y: y * y[:, :1], 3, (80_000,))
    yield "outer sum", _on_rows(lambda y: y[:, None, :8] + y[None, :, :8], 8, (200,))
    yield "maximum", _on_rows(lambda y: torch.maximum(y[:, :32], y[:, 32:]))
    yield "where", _on_rows(lambda y: torch.where(y > 0, y, 0.1 * y) + y)
    for width in (2, 17, 3000):
        rows = (400_000 // width,)
        yield f"softmax of {width}", _on_rows(partial(f.softmax, dim=-1), width, rows)
        yield f"layer_norm of {width}", _on_rows(nn.LayerNorm(width + 1), width + 1, rows)
        yield f"sum of {width}", _on_rows(lambda y: y.sum(-1), width, rows)
    yield "rms_norm", _on_rows(nn.RMSNorm(64))
    yield "softmax down rows", _on_rows(partial(f.log_softmax, dim=0))
    yield "mean down rows", _on_rows(lambda y: y.mean(0))
    yield "cat of thin parts", _on_rows(lambda y: torch.cat([y, y[:, :1]], 1), 2, (80_000,))
    yield "stack, innermost", _on_rows(lambda y: torch.stack([y, -y], -1))
    yield "transposition", _on_rows(lambda y: y.t().contiguous())
    yield "many small products", _on_rows(lambda y: (z := y.view(-1, 4, 4)) @ z, 16)
    yield "product of rows", _on_rows(lambda y: y @ y.mT, 64, (3, 211))
    yield "short attention", _on_rows(partial(_attention, heads=8), 128, (16, 19))
    yield "attention, narrow heads", _on_rows(partial(_attention, heads=16), 64, (2, 301))
    for channels in (3, 32):
        for name, function in {
            "max_pool": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            "wide avg_pool": nn.AvgPool2d(15, 1, 7),
            "adaptive_avg_pool": nn.AdaptiveAvgPool2d((7, 5)),
            "softmax over channels": nn.Softmax(1),
            "instance_norm": nn.InstanceNorm2d(channels, affine=True),
            "batch_norm": nn.Sequential(nn.Tanh(), nn.BatchNorm2d(channels)),
            "reflect pad": nn.ReflectionPad2d(3),
            "gate": lambda y: y * y.mean((2, 3), keepdim=True),
            "length over channels": lambda y: y.norm(2, 1),
            "interpolate": nn.Sequential(
                nn.Upsample(None, 2, "bilinear"), nn.Conv2d(channels, 2, 1)
            ),
        }.items():
            yield f"{name}, {channels} channels", _on_maps(function, channels)
    yield "max_pool1d", _on_maps(nn.MaxPool1d(4), 8, (30_001,))
    yield "avg_pool1d", _on_maps(nn.AvgPool1d(41, 20), 8, (30_001,))
    yield "max_pool3d", _on_maps(nn.MaxPool3d(2), 24, (19, 22, 25))
    yield "linear, one output", _alone(nn.Linear(300, 1), 5000, 300)
    yield "linear, one input", _alone(nn.Linear(1, 300), 5000, 1)
    yield "long dilated conv1d", _alone(nn.Conv1d(48, 48, 3, padding=3, dilation=3), 1, 48, 70_001)
    yield "conv1d, long filter", _alone(nn.Conv1d(1, 1, 255, padding=127), 1, 1, 30_001)
    yield "conv1d, many short signals", _alone(nn.Conv1d(16, 16, 5, padding=2), 64, 16, 37)
    yield "depthwise conv1d", _alone(nn.Conv1d(200, 200, 31, padding=15, groups=200), 2, 200, 301)
    yield "conv2d, narrow groups", _alone(nn.Conv2d(48, 48, 3, padding=1, groups=12), 1, 48, 61, 57)
    yield "conv2d, one output", _alone(nn.Conv2d(32, 1, 3, padding=1), 1, 32, 131, 97)
    yield "conv2d, 1x1", _alone(nn.Conv2d(24, 40, 1), 1, 24, 131, 97)
    yield "conv2d, patches", _alone(nn.Conv2d(3, 192, 14, 14), 1, 3, 225, 301)
    yield "conv2d, thin maps", _alone(nn.Conv2d(64, 64, 3, padding=1), 1, 64, 301, 2)
    yield "conv3d", _alone(nn.Conv3d(2, 24, 3, padding=1), 1, 2, 19, 22, 25)
    for rank, sides in ((1, (301,)), (2, (31, 27))):
        kind = getattr(nn, f"ConvTranspose{rank}d")
        yield f"transposed conv{rank}d", _alone(kind(64, 32, 4, 2, 1), 2, 64, *sides)
        yield (
            f"depthwise transposed conv{rank}d",
            _alone(kind(96, 96, 6, 3, groups=96), 2, 96, *sides),
        )
    yield "transposed conv1d, one output", _alone(nn.ConvTranspose1d(256, 1, 16, 8), 1, 256, 2001)
    yield "lstm, narrow", _alone(nn.LSTM(5, 12, bidirectional=True), 301, 3, 5)
    yield "lstm, many sequences", _alone(nn.LSTM(64, 96), 23, 70, 64)
    yield "gru, wide", _alone(nn.GRU(512, 512), 37, 1, 512)


def _input(case: _Case, more: int) -> Tensor:
    shape = list(case.shape)
    shape[case.axis] += more * max(shape[case.axis] // 64, 1)
    return torch.randn(shape)


def _ratios(case: _Case, fast: nn.Module) -> tuple[float, float, float]:
    """Return eager's time, and our speed over its own at a size that returns and at new ones."""
    pc.set_default(pc.PrimitiveCache())
    x = _input(case, 0)
    torch.testing.assert_close(fast(x), case.model(x), atol=2e-4, rtol=2e-4)
    eager, ours = timing.race(partial(case.model, x), partial(fast, x), seconds=0.06, rounds=5)
    spent = torch.zeros(2, _SEEN + _NEW)
    for at in range(_SEEN + _NEW):
        x = _input(case, 1 + at * 7 % (_SEEN + _NEW + 1))
        for side, model in enumerate((case.model, fast)):
            start = perf_counter()
            model(x)
            spent[side, at] = perf_counter() - start
    return eager, eager / ours, float((spent[0] / spent[1])[_SEEN:].median())


def sweep(patterns: Sequence[str]) -> None:
    """Run the cases whose names hold one of the patterns, or else all."""
    warnings.simplefilter("ignore")
    rows, times, threads = {}, {}, torch.get_num_threads()
    for name, case in _cases():
        if not patterns or any(pattern in name for pattern in patterns):
            fast, ratios = optimize(case.model.eval()), list[float]()
            for count in (1, 2):
                torch.set_num_threads(count)
                with torch.inference_mode():
                    times[name], *both = _ratios(case, fast)
                ratios += both
            rows[name] = ratios
            if not stats(fast)["plans"]:
                raise AssertionError(f"no plan ran {name}")
    torch.set_num_threads(threads)
    columns = list(zip(*rows.values(), strict=True))
    rows["geometric mean"], rows["lowest"] = [*map(geometric_mean, columns)], [*map(min, columns)]
    header = "operation", "one thread", "new sizes", "two threads", "new sizes", "eager on two"
    lines = (
        (name, *(f"{ratio:.2f}" for ratio in ratios), seconds(times[name]) if name in times else "")
        for name, ratios in rows.items()
    )
    timing.show("The speed of optimize over eager's", header, lines)
