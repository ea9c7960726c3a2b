"""Max, average and adaptive average pooling."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from primitive_cache.dispatch import checks, nan
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import InputError
from primitive_cache.ir import taps
from primitive_cache.ir.descriptors import AdaptivePooling, Descriptor, Fill, Pooling, Reduce
from primitive_cache.ir.tensors import Dims, Tensor
from primitive_cache.ir.windows import Window, padded, reaches, tighten
from primitive_cache.ops.convolution import Ints

Sizes = int | Sequence[int | None]

_LARGE_WINDOW = 1024


def resized(output: Output, input: Tensor, sizes: Dims) -> Tensor:
    """Return the result for new spatial sizes, in the input's layout and with a batch axis."""
    dst = output(input.shape[: -len(sizes)] + sizes, input.order)
    return dst.insert(0, len(sizes) + 2 - dst.ndim)


def _slide(
    output: Output, src: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: Any
) -> tuple[Window, Dims]:
    """Validate a pooling window, and count its steps."""
    spatial = src.ndim - 2
    kernel = checks.per_axis("kernel_size", kernel, spatial, 1)
    stride = kernel if stride in (None, ()) else checks.per_axis("stride", stride, spatial, 1)
    padding = checks.per_axis("padding", padding, spatial, 0)
    if any(p > k // 2 for p, k in zip(padding, kernel, strict=True)):
        raise InputError(f"padding={padding} must be at most half of kernel_size={kernel}")
    window = Window(
        kernel, stride, checks.per_axis("dilation", dilation, spatial, 1), padding, padding
    )
    ceil = checks.flag("ceil_mode", ceil)
    counts = []
    for size, reach, step, pad in zip(src.shape[2:], reaches(window), stride, padding, strict=True):
        count = (size + 2 * pad - reach + (step - 1) * ceil) // step + 1
        counts.append(
            count - ((count - 1) * step >= size + pad)
        )  # No window starts past the input.
    if min(counts) < 1:
        raise InputError(f"kernel_size={kernel} does not fit into input of size {src.shape[2:]}")
    # EfficientNet's global pooling has a kernel of 1,280, of which only the input counts.
    axes = zip(kernel, src.shape[2:], padding, window.dilation, strict=True)
    kernel = tuple(k if pad or gap > 1 else min(k, size) for k, size, pad, gap in axes)
    tight = tighten(window._replace(kernel=kernel), src.shape[2:], tuple(counts))
    output.limit(
        "the input with its padding", prod(src.shape[:2]) * prod(padded(tight, src.shape[2:]))
    )
    return tight, tuple(counts)


@rule("max_pool", "input")
def _max_pool(output: Output, input: Tensor, spatial: int, *options: Any) -> Descriptor:
    src = checks.batched("input", input, spatial)
    window, counts = _slide(output, src, *options)
    for size, dilation, before in zip(src.shape[2:], window.dilation, window.before, strict=True):
        if before and dilation > size:
            raise InputError(f"dilation={dilation} can step over all of an input of size {size}")
    return Pooling(resized(output, input, counts), "max", src, window)


@rule("avg_pool", "input")
def _avg_pool(output: Output, input: Tensor, spatial: int, *options: Any) -> Descriptor:
    kernel, stride, padding, ceil_mode, count_include_pad, divisor = options
    src = checks.batched("input", input, spatial)
    window, counts = _slide(output, src, kernel, stride, padding, 1, ceil_mode)
    dst = resized(output, input, counts)
    counts_padding = checks.flag("count_include_pad", count_include_pad) and any(window.before)
    if divisor is None:
        return _average(dst, "avg" if counts_padding else "avg_inside", src, window)
    if not checks.integer("divisor_override", divisor):
        raise InputError("divisor_override must not be 0")
    return Pooling(dst, "avg", src, window, int(divisor))


def _average(dst: Tensor, kind: str, src: Tensor, window: Window) -> Descriptor:
    """Large windows that tile the input are a mean, which backends spread over more threads."""
    counts = dst.shape[2:]
    axes = zip(src.shape[2:], counts, window.kernel, window.stride, window.before, strict=True)
    are_tiles = all(n == c * k and (s == k or c == 1) and not b for n, c, k, s, b in axes)
    if not are_tiles or prod(window.kernel) <= _LARGE_WINDOW:
        return Pooling(dst, kind, src, window)
    for axis, count in reversed(list(enumerate(counts, start=2))):
        src, dst = src.split(axis, count), dst.split(axis, count)
    return Reduce(dst, "mean", src)


def adaptive(output: Output, input: Tensor, src: Tensor, counts: Dims) -> Descriptor:
    dst, sizes = resized(output, input, counts), src.shape[2:]
    if not dst.size:
        return Fill(dst, 0.0)
    if any(size % count for size, count in zip(sizes, counts, strict=True)):
        taps.positions(max(n for n, size in zip(counts, sizes, strict=True) if n != size))
        return AdaptivePooling(dst, src)
    kernel = tuple(size // count for size, count in zip(sizes, counts, strict=True))
    ones, zeros = (1,) * len(sizes), (0,) * len(sizes)
    return _average(dst, "avg_inside", src, Window(kernel, kernel, ones, zeros, zeros))


@rule("adaptive_avg_pool", "input")
def _adaptive_avg_pool(output: Output, input: Tensor, spatial: int, wanted: Any) -> Descriptor:
    src = checks.batched("input", input, spatial)
    if isinstance(wanted, tuple) and len(wanted) == spatial:
        wanted = tuple(n if w is None else w for n, w in zip(src.shape[2:], wanted, strict=True))
    return adaptive(output, input, src, checks.per_axis("output_size", wanted, spatial, 0))


def max_pool1d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    out: Array = None,
) -> Array:
    """Return each window's largest value. `stride` defaults to `kernel_size`."""
    options = 1, kernel_size, stride, padding, dilation, ceil_mode
    return nan.run_maxima("max_pool", options, input, out)


def max_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    out: Array = None,
) -> Array:
    """Return each window's largest value. `stride` defaults to `kernel_size`."""
    options = 2, kernel_size, stride, padding, dilation, ceil_mode
    return nan.run_maxima("max_pool", options, input, out)


def max_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    out: Array = None,
) -> Array:
    """Return each window's largest value. `stride` defaults to `kernel_size`."""
    options = 3, kernel_size, stride, padding, dilation, ceil_mode
    return nan.run_maxima("max_pool", options, input, out)


def avg_pool1d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Array = None,
) -> Array:
    """Return each window's mean. `stride` defaults to `kernel_size`."""
    options = 1, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return run("avg_pool", options, (input,), out)


def avg_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Array = None,
) -> Array:
    """Return each window's mean. `stride` defaults to `kernel_size`."""
    options = 2, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return run("avg_pool", options, (input,), out)


def avg_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Array = None,
) -> Array:
    """Return each window's mean. `stride` defaults to `kernel_size`."""
    options = 3, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return run("avg_pool", options, (input,), out)


def adaptive_avg_pool1d(input: Array, output_size: Sizes, *, out: Array = None) -> Array:
    """Average over windows that give `output_size`. None keeps an axis as it is."""
    return run("adaptive_avg_pool", (1, output_size), (input,), out)


def adaptive_avg_pool2d(input: Array, output_size: Sizes, *, out: Array = None) -> Array:
    """Average over windows that give `output_size`. None keeps an axis as it is."""
    return run("adaptive_avg_pool", (2, output_size), (input,), out)


def adaptive_avg_pool3d(input: Array, output_size: Sizes, *, out: Array = None) -> Array:
    """Average over windows that give `output_size`. None keeps an axis as it is."""
    return run("adaptive_avg_pool", (3, output_size), (input,), out)
