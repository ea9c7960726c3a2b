"""The estimated bytes of each family's entries, beside what they add to RSS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import primitive_cache as pc
from primitive_cache.backends.onednn import pages
from primitive_cache.bench import workers
from primitive_cache.bench.speed.timing import rss, show
from primitive_cache.caching import parts

_WARM_UP, _MOST_SHAPES, _ENOUGH_BYTES = 3, 150, 24 << 20


def _x(*shape: int) -> Any:
    """Return maps that lie channels-last, or else a row-major array. No row is flat."""
    if len(shape) < 3:
        return _plain(*shape)
    return np.moveaxis(_plain(shape[0], *shape[2:], shape[1]), -1, 1)


def _plain(*shape: int) -> Any:
    array = np.ones(shape, np.float32)
    array.reshape(-1)[::2] = -1
    return array


def _conv(x: Any, outputs: int, kernel: int, **options: Any) -> Any:
    inputs = x.shape[1] // options.get("groups", 1)
    function = (pc.conv1d, pc.conv2d, pc.conv3d)[x.ndim - 3]
    return function(x, _plain(outputs, inputs, *[kernel] * (x.ndim - 2)), **options)


def _backward(x: Any, outputs: int, kernel: int) -> Any:
    grad = _x(len(x), outputs, *(n - kernel + 1 for n in x.shape[2:]))
    return pc.conv_backward(grad, x, _plain(outputs, x.shape[1], kernel, kernel))


#: Each makes a call of a new shape from a number.
CASES: dict[str, Callable[[int], object]] = {
    "conv2d 3x3, 3 to 16": lambda n: _conv(_x(1, 3, 9, 30 + n), 16, 3),
    "conv2d 3x3, 64": lambda n: _conv(_x(1, 64, 9, 30 + n), 64, 3, padding=1),
    "conv2d 3x3, 256, row-major": lambda n: _conv(_plain(1, 256, 3, 30 + n), 256, 3, padding=1),
    "conv2d 1x1, 256": lambda n: _conv(_x(1, 256, 4, 30 + n), 256, 1),
    "conv2d 7x7, stride 2": lambda n: _conv(_x(1, 3, 20, 200 + n), 64, 7, stride=2, padding=3),
    "conv2d 16x16 patches": lambda n: _conv(_x(1, 3, 32, 160 + n), 96, 16, stride=16),
    "conv2d depthwise 3x3": lambda n: _conv(_x(1, 96, 9, 30 + n), 96, 3, padding=1, groups=96),
    "conv2d depthwise 31x31": lambda n: _conv(_x(1, 32, 9, 40 + n), 32, 31, padding=15, groups=32),
    "conv2d 32 groups": lambda n: _conv(_x(1, 128, 9, 30 + n), 128, 3, padding=1, groups=32),
    "conv1d 11, dilated": lambda n: _conv(_x(1, 64, 900 + n), 64, 11, padding=25, dilation=5),
    "conv1d 31": lambda n: _conv(_x(1, 64, 900 + n), 64, 31, padding=15),
    "conv1d 128": lambda n: _conv(_x(1, 96, 200 + n), 96, 128, padding=64, groups=2),
    "conv1d 3 over 100,000": lambda n: _conv(_x(1, 8, 100_000 + n), 16, 3, padding=1),
    "conv1d 7 over 50,000": lambda n: _conv(_x(1, 64, 50_000 + n), 64, 7, padding=3),
    "conv1d 1,001": lambda n: _conv(_x(1, 1, 4000 + n), 16, 1001),
    "conv3d 3x3x3": lambda n: _conv(_x(1, 32, 4, 4, 10 + n), 32, 3, padding=1),
    "conv_transpose1d 16": lambda n: pc.conv_transpose1d(
        _x(1, 64, 50 + n), _x(64, 32, 16), None, 8, 4
    ),
    "conv_transpose1d 100": lambda n: pc.conv_transpose1d(_x(1, 16, 20 + n), _x(16, 16, 100)),
    "conv_transpose2d 4x4": lambda n: pc.conv_transpose2d(
        _x(1, 64, 4, 20 + n), _x(64, 32, 4, 4), None, 2, 1
    ),
    "conv_backward 3x3": lambda n: _backward(_x(2, 32, 9, 30 + n), 32, 3),
    "conv_backward 1x1": lambda n: _backward(_x(2, 64, 9, 30 + n), 64, 1),
    "Linear 384 to 1,536": lambda n: pc.Linear(_x(1536, 384))(_x(10 + n, 384)),
    "Linear in int8": lambda n: pc.Linear(_x(256, 256), precision="int8")(_x(10 + n, 256)),
    "Linear with gelu": lambda n: pc.Linear(_x(64, 64), activation="gelu")(_x(10 + n, 64)),
    "linear": lambda n: pc.linear(_x(10 + n, 384), _x(384, 384)),
    "linear, one row": lambda n: pc.linear(_x(1, 384 + n), _x(384, 384 + n)),
    "matmul, batched": lambda n: pc.matmul(_plain(12, 10 + n, 32), _plain(12, 32, 10 + n)),
    "relu": lambda n: pc.relu(_x(100 + n)),
    "gelu": lambda n: pc.gelu(_x(100_000 + n)),
    "add": lambda n: pc.add(_x(100 + n), _x(100 + n)),
    "add, broadcast": lambda n: pc.add(_x(100 + n, 1), _x(1, 300)),
    "cat of 2": lambda n: pc.cat([_x(4, 10 + n)] * 2, 1),
    "cat of 100": lambda n: pc.cat([_x(4, 10 + n)] * 100, 1),
    "cat of 30 shapes": lambda n: pc.cat([_x(4, 10 + n + k) for k in range(30)], 1),
    "reshape, copying": lambda n: pc.reshape(_x(1, 64, 9, 30 + n), -1),
    "softmax over 100": lambda n: pc.softmax(_x(4, 100 + n)),
    "log_softmax over 150,000": lambda n: pc.log_softmax(_x(2, 150_000 + n)),
    "layer_norm over 384": lambda n: pc.layer_norm(_x(1 + n, 384), 384, _x(384), _x(384)),
    "layer_norm over 4,000": lambda n: pc.layer_norm(_x(2, 4000 + n), 4000 + n),
    "layer_norm over 16,000": lambda n: pc.layer_norm(
        _x(2 + n % 9, 16_000 + n), 16_000 + n, _x(16_000 + n)
    ),
    "layer_norm over 160,000": lambda n: pc.layer_norm(_x(1, 160_000 + n), 160_000 + n),
    "rms_norm over 4,096": lambda n: pc.rms_norm(_x(1 + n, 4096), 4096, _x(4096)),
    "group_norm": lambda n: pc.group_norm(_x(2, 64, 9, 30 + n), 8, _x(64), _x(64)),
    "attention, causal": lambda n: pc.scaled_dot_product_attention(
        x := _plain(4, 900 + n, 8), x, x, is_causal=True
    ),
    "batch_norm": lambda n: pc.batch_norm(_x(1, 64, 9, 30 + n), _x(64), abs(_x(64))),
    "batch_norm, 4,096 channels": lambda n: pc.batch_norm(_x(2 + n, 4096), _x(4096), abs(_x(4096))),
    "sum of 100": lambda n: pc.sum(_x(4, 100 + n), 1),
    "mean of 1,000,000": lambda n: pc.mean(_x(1_000_000 + n)),
    "max": lambda n: pc.max(_x(100 + n, 40), 0),
    "max_pool2d 3x3": lambda n: pc.max_pool2d(_x(1, 64, 9, 30 + n), 3, 2, 1),
    "max_pool2d 13x13": lambda n: pc.max_pool2d(_x(1, 64, 20, 30 + n), 13, 1, 6),
    "max_pool1d 200": lambda n: pc.max_pool1d(_x(1, 64, 400 + n), 200, 1, 100),
    "avg_pool1d 50": lambda n: pc.avg_pool1d(_x(1, 3, 400 + n), 50, 1, 25),
    "avg_pool1d 200": lambda n: pc.avg_pool1d(_x(1, 64, 400 + n), 200, 1, 100),
    "avg_pool1d 200, no overlap": lambda n: pc.avg_pool1d(_x(1, 64, 8000 + n), 200),
    "avg_pool1d 1,000": lambda n: pc.avg_pool1d(_x(1, 4, 2000 + n), 1000, 10),
    "avg_pool1d 10,000": lambda n: pc.avg_pool1d(_x(1, 1, 20_000 + n), 10_000, 1, 5000),
    "adaptive_avg_pool2d to 1": lambda n: pc.adaptive_avg_pool2d(_x(1, 512, 5, 7 + n), 1),
    "adaptive_avg_pool2d to 7": lambda n: pc.adaptive_avg_pool2d(_x(1, 64, 20, 30 + n), 7),
    "adaptive_avg_pool1d to 9,000": lambda n: pc.adaptive_avg_pool1d(_x(1, 2, 20_000 + n), 9000),
    "interpolate bilinear": lambda n: pc.interpolate(_x(1, 3, 50, 99 + n), None, 2, "bilinear"),
    "interpolate bicubic": lambda n: pc.interpolate(_x(1, 3, 50, 99 + n), 224, None, "bicubic"),
    "interpolate linear, 480,000": lambda n: pc.interpolate(
        _x(1, 1, 160_000 + n), None, 3, "linear"
    ),
    "interpolate nearest, 480,000": lambda n: pc.interpolate(_x(1, 1, 160_000 + n), None, 3),
    "interpolate nearest, uneven": lambda n: pc.interpolate(_x(1, 1, 16_000 + n), 22_050),
}


def _held() -> int:
    """Return RSS without the free heap, and without scratch memory, which no entry owns."""
    pages.trim_heap()
    return rss() - pc.memory().scratch.current


def measure(name: str) -> tuple[int, int, int]:
    """Return the entries made, their estimated bytes, and the growth of RSS. For a new process."""
    call = CASES[name]
    parts._EXACT_SIZES = _WARM_UP + _MOST_SHAPES  # Tiles are such entries too.
    with pc.use(pc.PrimitiveCache(size=-1)):
        for n in range(_WARM_UP):  # The largest shapes, so that scratch memory is at its size.
            call(_MOST_SHAPES + n)
        before, first = _held(), pc.stats()
        for n in reversed(range(_MOST_SHAPES)):
            call(n)
            if pc.stats().nbytes > _ENOUGH_BYTES:
                break
        last = pc.stats()
        return last.entries - first.entries, last.nbytes - first.nbytes, _held() - before


def compare() -> None:
    rows, ratios = [], []
    for name in CASES:
        with workers.pool(1) as pool:
            entries, estimate, growth = pool.submit(measure, name).result()
        ratios.append(growth / estimate)
        sizes = (f"{nbytes // entries >> 10:,}" for nbytes in (estimate, growth))
        rows.append((name, *sizes, f"{ratios[-1]:.2f}"))
    show("KiB per entry", ("call", "estimate", "RSS", "ratio"), rows)
    print(f"RSS is {min(ratios):.2f} to {max(ratios):.2f} times the estimate.")
    if not 0.5 <= min(ratios) <= max(ratios) <= 2:
        raise SystemExit("An estimate is off by more than a factor of 2.")
