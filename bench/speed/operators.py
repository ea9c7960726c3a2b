"""Single layers beside PyTorch eager and NumPy."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.bench.speed.timing import race, show
from primitive_cache.bench.text import seconds
from primitive_cache.caching.cache import store_of
from primitive_cache.dispatch.call import run, run_layer


def _random(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _resnet50() -> list[tuple[int, int, int, int, int]]:
    """Return (in, out, size, kernel, stride) of its 20 distinct convolutions, as in benchdnn."""
    shapes, inputs, size = [(3, 64, 224, 7, 2)], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        shapes += [(inputs, 4 * width, size, 1, stride), (inputs, width, size, 1, stride)]
        inputs, size = 4 * width, size // stride
        shapes += [
            (width, width, size, 3, 1),
            (width, inputs, size, 1, 1),
            (inputs, width, size, 1, 1),
        ]
    return list(dict.fromkeys(shapes))


@torch.inference_mode()
def tiny() -> None:
    x, w, b = _random(1, 8, 8, 8), _random(8, 8, 3, 3), _random(8)
    tensors = torch.from_numpy(x), torch.from_numpy(w), torch.from_numpy(b)
    ours, *others = race(
        partial(pc.Conv2d(w, b, padding=1), x),
        partial(torch.mkldnn_convolution, *tensors, (1, 1), (1, 1), (1, 1), 1),
        partial(functional.conv2d, *tensors, padding=1),
        seconds=0.5,
    )
    names = "torch.mkldnn_convolution", "F.conv2d (no oneDNN at this size)"
    rows = [
        (name, seconds(t), seconds(ours), f"{t / ours:.1f}")
        for name, t in zip(names, others, strict=True)
    ]
    show("A tiny Conv2d call, 8 to 8 channels at 8x8", ("peer", "peer's", "ours", "ratio"), rows)


@torch.inference_mode()
def linear() -> None:
    w, b = _random(1536, 384), _random(1536)
    layer, rows, ratios = pc.Linear(w, b), [], []
    for count in (1, 2, 4, 8, 16, 32):
        x = _random(count, 384)
        ours, by_torch = race(
            partial(layer, x), partial(functional.linear, *map(torch.from_numpy, (x, w, b)))
        )
        # NumPy runs alone and last: its idle threads spin for long, and would slow its rivals.
        (by_numpy,) = race(lambda x=x: x @ w.T + b)  # type: ignore[misc]
        time.sleep(0.3)
        ratios.append((by_torch / ours, by_numpy / ours))
        rows.append((str(count), seconds(ours), *(f"{ratio:.2f}" for ratio in ratios[-1])))
    rows.append(
        ("geometric mean", "", *(f"{geometric_mean(r):.2f}" for r in zip(*ratios, strict=True)))
    )
    show("Linear, 384 to 1536", ("rows", "ours", "x PyTorch", "x NumPy"), rows)


@torch.inference_mode()
def convolutions() -> None:
    rows, ratios = [], []
    for inputs, outputs, size, kernel, stride in _resnet50():
        x, w = (
            torch.from_numpy(_random(*s))
            for s in ((1, inputs, size, size), (outputs, inputs, kernel, kernel))
        )
        x_last, w_last = (t.contiguous(memory_format=torch.channels_last) for t in (x, w))
        layer = pc.Conv2d(w, None, stride, kernel // 2)
        with pc.use(pc.PrimitiveCache()) as cache:
            ours, ours_nchw, plain, last = race(
                partial(layer, x_last.numpy()),
                partial(layer, x.numpy()),
                partial(functional.conv2d, x, w, None, stride, kernel // 2),
                partial(functional.conv2d, x_last, w_last, None, stride, kernel // 2),
            )
        plan = next(iter(store_of(cache).slots.values()))[0]
        ratios.append((plain / ours, last / ours, plain / ours_nchw))
        name = f"{inputs} to {outputs}, {kernel}x{kernel}/{stride} at {size}"
        rows.append(
            (
                name,
                seconds(ours),
                *(f"{r:.2f}" for r in ratios[-1]),
                plan.implementation.split(",")[-1],
            )
        )
    for name, pick in (("geometric mean", geometric_mean), ("lowest", min)):
        rows.append((name, "", *(f"{pick(r):.2f}" for r in zip(*ratios, strict=True)), ""))
    header = "shape", "ours", "x PyTorch", "x its channels-last", "both from NCHW", "code"
    show("ResNet-50's convolutions at batch 1", header, rows)


def nan_scans() -> None:
    """Time each operator that scans for NaN beside its own kernel alone."""
    maps = _random(1, 56, 56, 64).transpose(0, 3, 1, 2)
    cases: list[tuple[str, Callable[[], object], Callable[[], object]]] = []
    for name, x in (("64 numbers", _random(64)), ("64 maps of 56x56", maps)):
        cases.append((f"relu, {name}", partial(pc.relu, x), partial(run, "unary", ("relu",), (x,))))
    pooling = "max_pool", (2, 3, 2, 1, 1, False), (maps,)
    cases.append(
        ("max_pool2d, 3x3 on those", partial(pc.max_pool2d, maps, 3, 2, 1), partial(run, *pooling))
    )
    for kernel in (3, 1):
        layer = pc.Conv2d(_random(64, 64, kernel, kernel), padding="same", activation="relu")
        bare = partial(run_layer, layer._weights, maps)
        cases.append((f"Conv2d with relu, {kernel}x{kernel} on those", partial(layer, maps), bare))
    rows = []
    for name, *rivals in cases:
        whole, kernel_alone = race(*rivals, seconds=0.5)
        rows.append((name, seconds(whole), seconds(kernel_alone), f"{whole / kernel_alone:.2f}"))
    show("The scan for NaN", ("call", "with it", "without", "ratio of times"), rows)
