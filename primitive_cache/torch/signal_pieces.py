"""Run a single 1-d convolution on overlapping pieces of a signal, whose lengths do return.

Tiles need channels-last signals, and PyTorch's are row-major.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from primitive_cache.ir.tiles import round_down

#: A longer signal, in elements, is faster in pieces that stay in the CPU's caches.
LONG = 1 << 18
_LEAST_MARGINS = 8


def by_pieces(layer: Any, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Each piece gets the layer's own padding, and the results that this spoils are dropped."""
    (stride,), length = layer.stride, x.shape[-1]
    step, gain = (1, stride) if isinstance(layer, nn.ConvTranspose1d) else (stride, 1)
    reach = layer.dilation[0] * layer.kernel_size[0]
    margin = reach + (0 if isinstance(layer.padding, str) else layer.padding[0])
    margin += -margin % step
    size = round_down(min(length // 2, LONG * length // max(x.numel(), 1)), 1) // step * step
    if size < _LEAST_MARGINS * margin:
        return run(x)
    last = (length - size) // step * step
    end = run(x[..., last:].contiguous())
    result = end.new_empty(*end.shape[:-1], last // step * gain + end.shape[-1])
    for start in (*range(0, last, size - 2 * margin), last):
        found = end if start == last else run(x[..., start : start + size].contiguous())
        first, spoiled = start // step * gain, margin // step * gain * bool(start)
        result[..., first + spoiled : first + found.shape[-1]] = found[..., spoiled:]
    return result
