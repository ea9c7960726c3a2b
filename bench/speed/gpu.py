"""The CUDA operators beside CuPy, copy bandwidth and cuDNN."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy

import primitive_cache as pc
from primitive_cache.bench.speed.timing import race, show
from primitive_cache.bench.text import mebibytes, seconds

_BATCH = 20


def _race(*rivals: Callable[[], object]) -> list[float]:
    def synchronized(rival: Callable[[], object]) -> None:
        for _ in range(_BATCH):
            rival()
        cupy.cuda.Device().synchronize()

    return [time / _BATCH for time in race(*(partial(synchronized, rival) for rival in rivals))]


def _random(dtype: str, *shape: int) -> Any:
    return cupy.random.standard_normal(shape, "float32").astype(dtype)


def _softmax(x: Any) -> Any:
    exponentials = cupy.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def _layer_norm(x: Any, scale: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) / cupy.sqrt(
        x.var(-1, keepdims=True) + 1e-5
    ) * scale + scale


def _scale_bias_relu(x: Any, scale: Any) -> Any:
    return cupy.maximum(x * scale + scale, 0)


def kernels() -> None:
    rows = []
    for dtype in ("float32", "float16"):
        x, scale = _random(dtype, 32768, 2048), _random(dtype, 2048)
        # A 1x1 depthwise layer is the fused bias and activation, with no product worth the name.
        epilogue = pc.Conv1d(scale.reshape(-1, 1, 1), scale, groups=len(scale), activation="relu")
        pairs = {
            "softmax": (partial(pc.softmax, x), partial(_softmax, x)),
            "layer norm": (
                partial(pc.layer_norm, x, 2048, scale, scale),
                partial(_layer_norm, x, scale),
            ),
            "sum of all": (partial(pc.sum, x), x.sum),
            "scale, bias and relu": (partial(epilogue, x.T), partial(_scale_bias_relu, x, scale)),
        }
        for name, pair in pairs.items():
            ours, theirs, copy = _race(*pair, x.copy)
            rows.append(
                (f"{name}, {dtype}", seconds(ours), f"{theirs / ours:.1f}", f"{copy / ours:.0%}")
            )
    show("32,768 rows of 2,048", ("operator", "ours", "x CuPy", "of copy bandwidth"), rows)


def convolutions() -> None:
    try:
        import torch
    except ImportError:
        torch = None  # type: ignore[assignment]
    if torch is None or not torch.cuda.is_available():
        print("Convolution beside cuDNN needs a CUDA build of PyTorch.\n")
        return
    torch.backends.cudnn.allow_tf32 = False  # Ours is full float32 too.
    rows = []
    for dtype in ("float32", "float16"):
        for channels, size, kernel, groups in (
            (64, 56, 3, 1),
            (256, 14, 3, 1),
            (512, 28, 1, 1),
            (128, 56, 3, 128),
        ):
            x = _random(dtype, 32, size, size, channels).transpose(0, 3, 1, 2)
            w = _random(dtype, channels, kernel, kernel, channels // groups).transpose(0, 3, 1, 2)
            options = None, 1, kernel // 2, 1, groups
            tensors = torch.from_dlpack(x), torch.from_dlpack(w)  # type: ignore[attr-defined]
            ours, theirs = _race(
                partial(pc.Conv2d(w, *options), x), partial(torch.conv2d, *tensors, *options)
            )
            name = f"{channels} channels, {groups} groups, {kernel}x{kernel} at {size}, {dtype}"
            rows.append((name, seconds(ours), f"{theirs / ours:.2f}"))
    show("Conv2d at batch 32", ("shape", "ours", "x cuDNN"), rows)


def flatness() -> None:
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
