"""The CUDA operators beside PyTorch's, which are cuDNN's and cuBLAS's where those have one."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import cupy
import torch
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.bench.speed.timing import race, show
from primitive_cache.bench.text import mebibytes, seconds

_BATCH = 20  # Calls between two waits for the GPU.
_DTYPES = "float32", "float16"
_NEW_SHAPES = 300

_Call = Callable[[], Any]
#: A name, our call, and PyTorch's on the same memory.
_Case = tuple[str, _Call, _Call]


def _random(dtype: str, *shape: int) -> Any:
    return cupy.random.standard_normal(shape, "float32").astype(dtype)


def _maps(dtype: str, batch: int, channels: int, *sizes: int) -> Any:
    """Return feature maps with their channels last, as both sides like them."""
    return cupy.moveaxis(_random(dtype, batch, *sizes, channels), -1, 1)


def _tensors(*values: Any) -> list[Any]:
    return [torch.from_dlpack(v) if isinstance(v, cupy.ndarray) else v for v in values]  # type: ignore[attr-defined]


def _case(name: str, operator: str, *arguments: Any, **options: Any) -> _Case:
    theirs = getattr(functional, operator, None) or getattr(torch, operator)
    return (
        name,
        partial(getattr(pc, operator), *arguments, **options),
        partial(theirs, *_tensors(*arguments), **options),
    )


def _convolution(name: str, x: Any, outputs: int, kernel: int, stride: int, groups: int) -> _Case:
    depth = x.shape[1] // groups
    weight = _maps(x.dtype, outputs, depth, kernel, kernel)
    operands = weight, _random(x.dtype, outputs), stride, kernel // 2, 1, groups
    return name, partial(pc.Conv2d(*operands), x), partial(torch.conv2d, *_tensors(x, *operands))


def _large(dtype: str) -> Iterator[_Case]:
    x, vector = _random(dtype, 32768, 2048), _random(dtype, 2048)
    yield _case("gelu, 32768x2048", "gelu", x)
    yield _case("add a row", "add", x, vector)
    yield _case("softmax", "softmax", x, 1)
    yield _case("layer_norm", "layer_norm", x, (2048,), vector, vector)
    yield _case("rms_norm", "rms_norm", x, (2048,), vector, 1e-5)
    yield _case("sum of all", "sum", x)
    yield _case("sum of each row", "sum", x, 1)
    yield _case("sum of each column", "sum", x, 0)
    yield _case("softmax, 256x131072", "softmax", x[:16384].reshape(256, -1), 1)
    yield _case("layer_norm, 131072x384", "layer_norm", _random(dtype, 131072, 384), (384,))
    weight = _random(dtype, 2048, 2048)
    yield _case("linear, 4096x2048x2048", "linear", x[:4096], weight, vector)
    maps, vector = _maps(dtype, 32, 128, 112, 112), abs(vector[:128])
    yield _case("batch_norm, 32x128x112x112", "batch_norm", maps, *[vector] * 4)
    yield _case("group_norm", "group_norm", maps, 32, vector, vector)
    yield _case("max_pool2d 3x3", "max_pool2d", maps, 3, 2, 1)
    yield _case("adaptive_avg_pool2d to 1", "adaptive_avg_pool2d", maps, 1)
    yield _case("interpolate, bilinear", "interpolate", maps, (160, 160), mode="bilinear")
    yield _convolution("conv 7x7, 3 to 64 at 224", _maps(dtype, 32, 3, 224, 224), 64, 7, 2, 1)
    yield _convolution("conv 3x3, 64 at 56", _maps(dtype, 32, 64, 56, 56), 64, 3, 1, 1)
    yield _convolution("conv 3x3, 256 at 14", _maps(dtype, 32, 256, 14, 14), 256, 3, 1, 1)
    yield _convolution("conv 1x1, 512 at 28", _maps(dtype, 32, 512, 28, 28), 512, 1, 1, 1)
    yield _convolution("conv 3x3, 32 groups of 4", _maps(dtype, 32, 128, 56, 56), 128, 3, 1, 32)
    yield _convolution("depthwise 3x3, 128 at 112", maps, 128, 3, 1, 128)
    attend = "scaled_dot_product_attention"

    def heads(*shape: int) -> list[Any]:
        return [_random(dtype, *shape) for _ in range(3)]

    yield _case("attention, 32x12x128x64", attend, *heads(32, 12, 128, 64))
    mask = _random(dtype, 16, 1, 1, 512) > -1
    yield _case("with a mask, 16x12x512x64", attend, *heads(16, 12, 512, 64), mask)
    yield _case("causal, 4x16x2048x64", attend, *heads(4, 16, 2048, 64), is_causal=True)


def _small(dtype: str, size: int) -> Iterator[_Case]:
    x, weight = _random(dtype, 1, size, 384), _random(dtype, 384, 384)
    yield _case("gelu", "gelu", x)
    yield _case("layer_norm", "layer_norm", x, (384,), weight[0], weight[1])
    yield _case("linear", "linear", x, weight, weight[0])
    yield _case("attention", "scaled_dot_product_attention", *[_random(dtype, 1, 6, size, 64)] * 3)
    maps, weight = _maps(dtype, 1, 64, 32, size), _maps(dtype, 64, 64, 3, 3)
    yield _case("conv2d", "conv2d", maps, weight, None, 1, 1)


def _waited(call: _Call, times: int = _BATCH) -> None:
    for _ in range(times):
        call()
    cupy.cuda.runtime.deviceSynchronize()


def _once(call: _Call) -> float:
    start = perf_counter()
    _waited(call, 1)
    return perf_counter() - start


def _compare(title: str, cases: Callable[[str], Iterator[_Case]]) -> None:
    rows = []
    for dtype in _DTYPES:
        for name, *calls in cases(dtype):
            ours, theirs = (time / _BATCH for time in race(*(partial(_waited, c) for c in calls)))
            found, expected = (result.double() for result in _tensors(*(c() for c in calls)))
            apart = (found - expected).norm() / expected.norm()
            rows.append((name, dtype, seconds(ours), f"{theirs / ours:.2f}", f"{apart:.0e}"))
    show(title, ("operator", "dtype", "ours", "x PyTorch", "relative difference"), rows)


def _new_shapes() -> None:
    """Each side meets each size once, and then again. A time includes the wait for the GPU."""
    rows = []
    for dtype in _DTYPES:
        times: dict[str, list[list[float]]] = {}
        for size in range(100, 100 + _NEW_SHAPES):
            for name, *calls in _small(dtype, size):
                cupy.cuda.runtime.deviceSynchronize()
                times.setdefault(name, []).append([_once(c) for c in calls for _ in range(2)])
        for name, found in times.items():
            figures, columns = list[float](), list(zip(*found, strict=True))
            for new, known in (columns[:2], columns[2:]):
                figures += statistics.fmean(new), statistics.median(new), statistics.median(known)
            rows.append((name, dtype, *map(seconds, figures)))
    each = "new: mean", "median", "known"
    header = "operator", "dtype", f"ours, {each[0]}", *each[1:], f"PyTorch, {each[0]}", *each[1:]
    show(f"{_NEW_SHAPES} sizes", header, rows)


def _flatness() -> None:
    conv, used = pc.Conv2d(_random("float32", 32, 16, 3, 3), padding=1), []
    with pc.use(pc.PrimitiveCache(size=16)):
        for index in range(2000):
            pc.softmax(conv(cupy.ones((1, 16, 8 + index % 45, 8 + index // 45), "float32")))
            if index in (199, 1999):
                cupy.get_default_memory_pool().free_all_blocks()
                free, total = cupy.cuda.Device().mem_info
                used.append(
                    (str(index + 1), mebibytes(total - free), mebibytes(pc.memory().device.current))
                )
    show("Device memory at size 16", ("shapes", "in use", "ours"), used)


def main() -> None:
    torch.backends.cudnn.allow_tf32 = False  # Ours is full float32 too.
    _flatness()
    copy = partial(_waited, _tensors(_random("float32", 32768, 2048))[0].clone)
    print(f"A copy of 32768x2048 in float32 takes {seconds(race(copy)[0] / _BATCH)}.\n")
    _compare("Large arrays", _large)
    _compare("Small arrays, where Python takes the time", partial(_small, size=64))
    _new_shapes()
