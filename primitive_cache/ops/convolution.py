"""Convolutions, plain and transposed, and their gradients.

Results have the usual (batch, channels, ...) shape, and lie channels-last in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from primitive_cache.dispatch import arrays, checks
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.checks import read_activation
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import InputError
from primitive_cache.ir.descriptors import Convolution, Descriptor, Epilogue, Fill, WeightGradient
from primitive_cache.ir.key import ConvolutionOptions, Geometry
from primitive_cache.ir.precision import for_filter, read_precision
from primitive_cache.ir.tensors import Dims, Tensor, channels_last
from primitive_cache.ir.windows import Window, padded, reaches, tighten
from primitive_cache.ops import reduction

Ints = int | Sequence[int]


class Filter(NamedTuple):
    """What the weights and options say, whatever the input."""

    window: Window
    groups: int
    in_channels: int
    out_channels: int
    #: None for a plain convolution.
    output_padding: Dims | None


def read_filter(weight: Dims, geometry: tuple[Any, ...]) -> Filter:
    """Validate a convolution's options, which are laid out as `Geometry`."""
    spatial, stride, padding, dilation, groups, extra = Geometry(*geometry)
    if len(weight) != spatial + 2 or 0 in weight:
        raise InputError(
            f"weight must have {spatial + 2} dimensions, none empty, but its shape is {weight}"
        )
    kernel = weight[2:]
    stride = checks.per_axis("stride", stride, spatial, 1)
    dilation = checks.per_axis("dilation", dilation, spatial, 1)
    groups = checks.integer("groups", groups, 1)
    if weight[0] % groups:
        raise InputError(f"groups={groups} does not divide the first axis of weight, {weight[0]}")
    if isinstance(padding, str) and extra is None:
        if padding not in ("same", "valid"):
            raise InputError(f"padding must be integers, 'same' or 'valid', not {padding!r}")
        if padding == "same" and set(stride) != {1}:
            raise InputError(f"padding='same' needs a stride of 1, not {stride}")
        totals = [d * (k - 1) * (padding == "same") for k, d in zip(kernel, dilation, strict=True)]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    else:
        before = after = checks.per_axis("padding", padding, spatial, 0)
    window = Window(kernel, stride, dilation, before, after)
    if extra is None:
        return Filter(window, groups, weight[1] * groups, weight[0], None)
    extra = checks.per_axis("output_padding", extra, spatial, 0)
    if any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise InputError(f"output_padding={extra} must be smaller than the stride or the dilation")
    return Filter(window, groups, weight[0], weight[1] * groups, extra)


def _steps(output: Output, window: Window, src: Dims) -> Dims:
    """Return a plain convolution's output sizes."""
    sizes, extents = padded(window, src[2:]), reaches(window)
    output.limit("the input with its padding", prod(src[:2]) * prod(sizes))
    if any(size < extent for size, extent in zip(sizes, extents, strict=True)):
        raise InputError(
            f"the input with its padding, {sizes}, is smaller than the kernel of weight, {extents}"
        )
    return tuple((n - e) // s + 1 for n, e, s in zip(sizes, extents, window.stride, strict=True))


def _check_channels(src: Dims, weight: Dims, f: Filter) -> None:
    if src[1] != f.in_channels:
        raise InputError(
            f"input has {src[1]} channels, but weight of shape {weight} with groups={f.groups} "
            f"takes {f.in_channels}"
        )


_UNPACKED = ConvolutionOptions(())[1:]


@rule("convolution", "input", "weight", "bias?", "residual?", options=ConvolutionOptions)
def _convolution(
    output: Output,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    geometry: tuple[Any, ...],
    activation: Any,
    packed: bool,
    row_major: bool,
    precision: Any,
) -> Descriptor:
    f = read_filter(weight.shape, geometry)
    src = checks.batched("input", input, len(f.window.kernel))
    _check_channels(src.shape, weight.shape, f)
    checks.shaped("bias", bias, (f.out_channels,))
    if f.output_padding is None:
        sizes = _steps(output, f.window, src.shape)
        window = tighten(f.window, src.shape[2:], sizes)
    else:
        axes = src.shape[2:], f.window.stride, reaches(f.window), f.window.before, f.output_padding
        sizes = tuple((n - 1) * s + r - 2 * p + e for n, s, r, p, e in zip(*axes, strict=True))
        if min(sizes) < 1:
            raise InputError(
                f"padding={f.window.before} leaves no output: its size would be {sizes}"
            )
        output.limit("the result with its padding", prod(padded(f.window, sizes)) * f.out_channels)
        window = tighten(f.window, sizes, src.shape[2:])
    missing = src.ndim - input.ndim
    shape = (src.shape[0], f.out_channels, *sizes)[missing:]
    order = None if row_major else [axis - missing for axis in channels_last(src.ndim)[missing:]]
    dst = output(shape, order).insert(0, missing)
    checks.shaped("residual", residual, shape)
    function = None if activation is None else read_activation(activation)
    epilogue = Epilogue(bias, residual and residual.insert(0, missing), function)
    transposed = f.output_padding is not None
    may_lower = packed and src.dtype == "float32"
    lowered = for_filter(read_precision(precision), weight.shape, f.groups) if may_lower else None
    fields = dst, src, weight, window, f.groups, epilogue, transposed, packed
    return Convolution(*fields, asked=f.window, precision=lowered)


def _gradient(
    output: Output, grad: Tensor, src: Dims, weight: Dims, geometry: Any
) -> tuple[Window, int]:
    f = read_filter(weight, geometry)
    _check_channels(src, weight, f)
    sizes = _steps(output, f.window, src)
    checks.shaped("grad_output", grad, (src[0], f.out_channels, *sizes))
    return tighten(f.window, src[2:], sizes), f.groups


@rule("convolution_backward_data", "grad_output", "weight")
def _backward_data(
    output: Output, grad: Tensor, weight: Tensor, geometry: Any, shape: Dims
) -> Descriptor:
    window, groups = _gradient(output, grad, shape, weight.shape, geometry)
    dst = output(shape, channels_last(len(shape)))
    return Convolution(dst, grad, weight, window, groups, Epilogue(), transposed=True)


@rule("convolution_backward_weights", "grad_output", "input")
def _backward_weights(
    output: Output, grad: Tensor, src: Tensor, geometry: Any, shape: Dims
) -> Descriptor:
    window, groups = _gradient(output, grad, src.shape, shape, geometry)
    dst = output(shape)
    return WeightGradient(dst, src, grad, window, groups) if src.size else Fill(dst, 0.0)


def conv1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    out: Array = None,
) -> Array:
    """Convolve (batch, in, length) with `weight` (out, in / groups, ...)."""
    geometry = 1, stride, padding, dilation, groups, None
    return run("convolution", (geometry, *_UNPACKED), (input, weight, bias, None), out)


def conv2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    out: Array = None,
) -> Array:
    """Convolve (batch, in, height, width) with `weight` (out, in / groups, ...)."""
    geometry = 2, stride, padding, dilation, groups, None
    return run("convolution", (geometry, *_UNPACKED), (input, weight, bias, None), out)


def conv3d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    out: Array = None,
) -> Array:
    """Convolve (batch, in, depth, height, width) with `weight` (out, in / groups, ...)."""
    geometry = 3, stride, padding, dilation, groups, None
    return run("convolution", (geometry, *_UNPACKED), (input, weight, bias, None), out)


def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    out: Array = None,
) -> Array:
    """The transpose of `conv1d`, with `weight` (in, out / groups, ...)."""
    geometry = 1, stride, padding, dilation, groups, output_padding or 0
    return run("convolution", (geometry, *_UNPACKED), (input, weight, bias, None), out)


def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    out: Array = None,
) -> Array:
    """The transpose of `conv2d`, with `weight` (in, out / groups, ...)."""
    geometry = 2, stride, padding, dilation, groups, output_padding or 0
    return run("convolution", (geometry, *_UNPACKED), (input, weight, bias, None), out)


def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    out: Array = None,
) -> Array:
    """The transpose of `conv3d`, with `weight` (in, out / groups, ...)."""
    geometry = 3, stride, padding, dilation, groups, output_padding or 0
    return run("convolution", (geometry, *_UNPACKED), (input, weight, bias, None), out)


def conv_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    output_mask: Sequence[bool] = (True, True, True),
) -> tuple[Array, Array, Array]:
    """Return the gradients of `conv1d`, `conv2d` or `conv3d` for its input, weight and bias.

    Those that `output_mask` turns off are not computed, and are None.
    """
    grad = arrays.adopt("grad_output", grad_output)
    input, weight = arrays.adopt("input", input), arrays.adopt("weight", weight)
    wanted = checks.mask(output_mask)
    if weight.ndim not in (3, 4, 5):
        raise InputError(f"weight must have 3 to 5 dimensions, but its shape is {weight.shape}")
    for name, array in (("input", input), ("grad_output", grad)):
        if array.ndim != weight.ndim or 0 in array.shape[1:]:
            raise InputError(
                f"{name} must have {weight.ndim} dimensions like weight, and only its batch may be "
                f"empty, but its shape is {array.shape}"
            )
    geometry = Geometry(weight.ndim - 2, stride, padding, dilation, groups)
    return (
        run("convolution_backward_data", (geometry, input.shape), (grad, weight))
        if wanted[0]
        else None,
        run("convolution_backward_weights", (geometry, weight.shape), (grad, input))
        if wanted[1]
        else None,
        reduction.sum(grad, (0, *range(2, grad.ndim))) if wanted[2] else None,
    )
