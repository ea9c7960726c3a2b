"""Many kinds of convolution beside PyTorch eager, in both layouts, with and without a residual."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.bench.speed import filters
from primitive_cache.bench.speed.timing import race, show
from primitive_cache.bench.streams.log_line import Sliding
from primitive_cache.caching.cache import store_of

_SHORTEST = 1e-4  # Seconds. A shorter call measures Python, and does not count.


def _random(shape: Sequence[int], is_last: bool = False) -> Any:
    maps = np.random.default_rng(0).standard_normal(shape, np.float32)
    return np.moveaxis(np.moveaxis(maps, 1, -1).copy(), -1, 1) if is_last else maps


def _race(s: Sliding, is_last: bool, adds: bool) -> tuple[float, float, str]:
    """Return our time, PyTorch's, and our kernel's name."""
    x, w, b = _random(s.src, is_last), _random(s.weight), _random(s.dst[1:2])
    options = s.window.stride, s.window.before, s.window.dilation, s.groups
    layer = getattr(pc, f"Conv{x.ndim - 2}d")(w, b, *options)
    tensors = map(torch.from_numpy, (x, _random(s.weight, is_last), b))
    theirs = partial(getattr(functional, f"conv{x.ndim - 2}d"), *tensors, *options)
    residual = _random(theirs().shape, is_last) if adds else None
    addend = torch.from_numpy(residual) if adds else 0
    with pc.use(pc.PrimitiveCache()) as cache:
        times = race(
            partial(layer, x, residual),
            (lambda: theirs().add_(addend)) if adds else theirs,
            seconds=0.02,
            rounds=5,
        )
    ((plan, _),) = store_of(cache).slots.values()
    names = [name for name in plan.implementation.split() if not name.startswith("reorder")]
    return times[0], times[1], names[0].partition(",")[2]


@torch.inference_mode()
def convolutions(files: Sequence[Path]) -> None:
    rows, ratios = [], []
    for name, problem in filters.problems(files).items():
        cells, kernels = [], dict[str, None]()
        for is_last, adds in itertools.product((False, True), repeat=2):
            ours, theirs, kernel = _race(problem, is_last, adds)
            kernels[kernel], counts = None, max(ours, theirs) > _SHORTEST
            ratios += [theirs / ours] * counts
            cells.append(f"{theirs / ours:.2f}" if counts else "-")
        rows.append((name, *cells, " ".join(kernels)))
    header = "convolution", "row-major", "+ residual", "channels-last", "+ residual", "kernel"
    show("Speed over PyTorch's", header, rows)
    slow = sum(ratio < 0.8 for ratio in ratios)
    print(
        f"Over {len(ratios)} calls, the geometric mean is {geometric_mean(ratios):.2f}, the lowest "
        f"is {min(ratios):.2f}, and {slow} are below 0.8."
    )
