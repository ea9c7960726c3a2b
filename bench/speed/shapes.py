"""Sizes that never return, beside PyTorch eager."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.backends.onednn.binding import library
from primitive_cache.bench import workers
from primitive_cache.bench.speed.requests import Sizes
from primitive_cache.bench.speed.timing import race, rss, show
from primitive_cache.bench.text import mebibytes, seconds

_SHUFFLED = np.random.default_rng(0).permutation(np.arange(40, 3001)).tolist()
_SIZES, _OTHER_SIZES = _SHUFFLED[:400], _SHUFFLED[400:415]
_TURN = 10
_RECURRING = 33  # After so many calls, a size has its own primitives.
#: Each layer's class, the shape of its weights, and its options.
_LAYERS: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {
    "Linear 384 to 384": ("Linear", (384, 384), {}),
    "Linear 384 to 1,536": ("Linear", (1536, 384), {}),
    "Conv2d 1x1, 64 to 256": ("Conv2d", (256, 64, 1, 1), {}),
    "Conv1d 3, 128": ("Conv1d", (128, 128, 3), {"padding": 1}),
    "Conv1d 3, 256, stride 2": ("Conv1d", (256, 256, 3), {"stride": 2}),
    "Conv1d 11, 64, dilated": ("Conv1d", (64, 64, 11), {"padding": 25, "dilation": 5}),
    "Conv1d 31, 256, depthwise": ("Conv1d", (256, 1, 31), {"padding": 15, "groups": 256}),
    "ConvTranspose1d 16, 64 to 32": ("ConvTranspose1d", (64, 32, 16), {"stride": 8, "padding": 4}),
}
_FUNCTIONS = {"ConvTranspose1d": "conv_transpose1d"}


def _random(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _rivals() -> Iterator[tuple[str, Callable[..., Any], Callable[..., Any], Callable[[int], Any]]]:
    """Yield a name, our call, PyTorch's, and what makes an input that lies channels-last."""
    for name, (kind, shape, options) in _LAYERS.items():
        is_transposed, function = kind in _FUNCTIONS, _FUNCTIONS.get(kind, kind.lower())
        channels = shape[0] if is_transposed else shape[1] * options.get("groups", 1)
        w, b, rows = _random(*shape), _random(shape[is_transposed]), _random(3000, channels)

        def make(size: int, rows: Any = rows, ndim: int = len(shape)) -> Any:
            maps = rows[:size].reshape(*[1] * (ndim - 2), size, -1)
            return maps if ndim == 2 else np.moveaxis(maps, -1, 1)

        tensors = {"weight": torch.from_numpy(w), "bias": torch.from_numpy(b)}
        theirs = partial(getattr(functional, function), **tensors, **options)
        yield name, getattr(pc, kind)(w, b, **options), theirs, make
        ours = partial(getattr(pc, function), weight=w, bias=b, **options)
        yield "  as a function", ours, theirs, make


def _timed(function: Callable[..., object], inputs: list[Any]) -> float:
    start = perf_counter()
    for x in inputs:
        function(x)
    return perf_counter() - start


def _extras(function: Callable[..., object], inputs: list[Any]) -> list[float]:
    """Time each size where it is new, less 1.1 times its time in a cache where it recurs."""
    other, extras = pc.PrimitiveCache(), []
    with pc.use(other):
        _timed(function, inputs * _RECURRING)
    for x in inputs:
        with pc.use(other):
            _timed(function, [x])  # This one pays for the result's fresh pages.
        new = _timed(function, [x])
        with pc.use(other):
            extras.append(new - 1.1 * _timed(function, [x]))
    return extras


@torch.inference_mode()
def streams() -> None:
    rows, ratios = [], []
    gc.collect()
    for name, ours, theirs, make in _rivals():
        totals = np.zeros(2)
        with pc.use(pc.PrimitiveCache()):
            for start in range(0, len(_SIZES), _TURN):
                inputs = [make(size) for size in _SIZES[start : start + _TURN]]
                totals += _timed(ours, inputs), _timed(theirs, list(map(torch.from_numpy, inputs)))
            extras = _extras(ours, list(map(make, _OTHER_SIZES)))
        ratios.append(totals[1] / totals[0])
        cells = seconds(totals[0] / len(_SIZES)), f"{ratios[-1]:.2f}", f"{median(extras) * 1e6:.0f}"
        rows.append((name, *cells))
    rows.append(("geometric mean", "", f"{geometric_mean(ratios):.2f}", ""))
    header = "layer", "a call", "x PyTorch", "a new size less 1.1 recurring ones, us"
    show("400 sizes from 40 to 3,000, from an empty cache", header, rows)


@torch.inference_mode()
def attention(sizes: Sizes) -> None:
    prompts, rows, x = sizes["context_tokens"][:24], [], _random(1, 2, 64, 64)
    gc.collect()  # That which importing PyTorch has made due takes 0.1 s, on either side.
    functions: Any = pc.scaled_dot_product_attention, functional.scaled_dot_product_attention
    ours, theirs = (
        seconds(_timed(partial(function, given, given), [given]))
        for function, given in zip(functions, (x, torch.from_numpy(x)), strict=True)
    )
    print(f"The first attention of a process takes {ours}, and PyTorch's {theirs}.\n")
    for name, heads, shared, width, lengths, is_decoding in (
        ("prompts, 12 heads of 64", 12, 12, 64, prompts, False),
        ("prompts, 16 heads of 128 on 4", 16, 4, 128, prompts[:12], False),
        ("sentences, 12 heads of 32", 12, 12, 32, sizes["tokens"][:200], False),
        ("one query, 12 heads of 64", 12, 12, 64, prompts, True),
        ("one query, 16 heads of 128 on 4", 16, 4, 128, prompts, True),
    ):
        options: Any = {"is_causal": name.startswith("prompts"), "enable_gqa": heads != shared}
        q, k = (_random(1, max(lengths), n, width).swapaxes(1, 2) for n in (heads, shared))
        v, totals = k.copy(order="K"), np.zeros(2)
        with pc.use(pc.PrimitiveCache()):
            for n in lengths:
                arrays = q[:, :, : 1 if is_decoding else n], k[:, :, :n], v[:, :, :n]
                for side, given in enumerate((arrays, list(map(torch.from_numpy, arrays)))):
                    start = perf_counter()
                    for _ in range(1 if options["is_causal"] else 12):  # A model's layers.
                        functions[side](*given, **options)
                    totals[side] += perf_counter() - start
        rows.append((name, seconds(totals[0] / len(lengths)), f"{totals[1] / totals[0]:.2f}"))
    show("Attention, from an empty cache", ("lengths of", "a length", "x PyTorch"), rows)


@torch.inference_mode()
def normalizations() -> None:
    rows, weight = [], _random(320)
    maps = _random(2, 320, 32, 32)
    for name, x, args in (
        ("rms_norm", _random(1000, 320), ((320,), weight)),
        ("group_norm", maps, (32, weight, weight)),
        ("group_norm", np.moveaxis(np.moveaxis(maps, 1, -1).copy(), -1, 1), (32, weight, weight)),
    ):
        tensors = [torch.from_numpy(a) if type(a) is np.ndarray else a for a in (x, *args)]
        ours, theirs = race(
            partial(getattr(pc, name), x, *args), partial(getattr(functional, name), *tensors)
        )
        layout = "" if x.flags.c_contiguous else ", channels-last"
        rows.append((f"{name} {x.shape}{layout}", seconds(ours), f"{theirs / ours:.2f}"))
    show("Normalizations", ("call", "ours", "x PyTorch"), rows)


def misses() -> None:
    """oneDNN's own part is the time inside its functions that make descriptors and primitives."""
    lib, inside, rows = library.load(), [0.0], []

    def timed(function: Callable[..., int], *args: object) -> int:
        start = perf_counter()
        status = function(*args)
        inside[0] += perf_counter() - start
        return status

    names = [f"{kind}_forward_primitive_desc_create" for kind in ("convolution", "inner_product")]
    names += "matmul_primitive_desc_create", "primitive_desc_next_impl"
    names += "primitive_create", "memory_desc_create_with_strides"
    with ExitStack() as stack:
        for dll, name in product((lib.dll, lib.quick), (f"dnnl_{name}" for name in names)):
            stack.callback(setattr, dll, name, function := getattr(dll, name))
            setattr(dll, name, partial(timed, function))
        for name, layer, make in (
            (
                "Conv2d 3x3, 64",
                pc.Conv2d(_random(64, 64, 3, 3), padding=1),
                lambda n: np.moveaxis(_random(1, 8 + n % 15, 8 + n // 15, 64), -1, 1),
            ),
            ("Linear 384 to 384", pc.Linear(_random(384, 384)), lambda n: _random(n + 1, 384)),
        ):
            ours, theirs = [], []
            for x in map(make, range(150)):
                with pc.use(pc.PrimitiveCache()):
                    inside[0] = 0
                    ours.append(_timed(layer, [x]) - _timed(layer, [x]))
                    theirs.append(inside[0])
            a, b = median(ours), median(theirs)
            rows.append((name, seconds(a), seconds(b), f"{a / b:.2f}"))
    show("A miss that creates, less a hit", ("layer", "ours", "oneDNN's part", "ratio"), rows)


def _growth() -> int:
    convolutions = [
        pc.Conv1d(_random(64, 64, k) / 20, padding=k // 2, stride=s, activation="relu")
        for k, s in ((5, 2), (3, 1), (3, 1))
    ]
    linears = pc.Linear(_random(256, 64), activation="gelu"), pc.Linear(_random(64, 256))
    signal, before = _random(1, 5100, 64), 0
    for index, size in enumerate(np.random.default_rng(0).permutation(np.arange(100, 5100))):
        before = rss() if index == 500 else before
        x = signal[:, :size].swapaxes(1, 2)
        for layer in convolutions:
            x = layer(x)
        linears[1](linears[0](x.swapaxes(1, 2)))
    return rss() - before


def flatness() -> None:
    with workers.pool(1) as pool:
        growth = mebibytes(pool.submit(_growth).result())
    print(f"From 500 to 5,000 lengths through Conv1d and Linear layers, RSS grows by {growth}.")
