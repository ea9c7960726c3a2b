"""Reshaping and joining. A result is a view where the strides allow, and else a cached copy."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

from primitive_cache.dispatch import arrays, checks
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import InputError
from primitive_cache.ir.descriptors import Copy, Descriptor
from primitive_cache.ir.dtypes import DTYPES
from primitive_cache.ir.tensors import Dims, Tensor

_FLOATS = [name for name, dtype in DTYPES.items() if dtype.is_float]


@rule("contiguous", "input")
def _contiguous(output: Output, src: Tensor) -> Descriptor:
    dst = output(src.shape)
    return Copy(dst, ((src, dst),))


@rule("cat", "tensors[]")
def _cat(output: Output, *args: Any) -> Descriptor:
    *parts, dim = args
    first: Tensor = parts[0]
    if not first.ndim:
        raise InputError("tensors[0] has no dimension to join along")
    axis = checks.axis("dim", dim, first.ndim)
    for index, part in enumerate(parts):
        if (
            part.ndim != first.ndim
            or part.narrow(axis, 0, 1).shape != first.narrow(axis, 0, 1).shape
        ):
            raise InputError(
                f"tensors[{index}] of shape {part.shape} must match tensors[0] of shape "
                f"{first.shape}, except along dim={dim}"
            )
    *starts, total = accumulate((part.shape[axis] for part in parts), initial=0)
    dst = output(first.narrow(axis, 0, total).shape, max(parts, key=lambda part: part.size).order)
    pairs = ((p, dst.narrow(axis, at, p.shape[axis])) for p, at in zip(parts, starts, strict=True))
    return Copy(dst, tuple(pair for pair in pairs if pair[0].size))


def cat(tensors: Sequence[Array], dim: int = 0, *, out: Array = None) -> Array:
    """Join arrays along an existing axis."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise InputError("tensors must be a list or tuple of at least one array")
    return run("cat", (dim,), tuple(tensors), out)


def _resolve(shape: Any, size: int) -> Dims:
    """Validate a new shape for `size` elements, and fill in its -1."""
    dims = checks.integers("shape", checks.plain(shape), -1)
    known = prod(n for n in dims if n != -1)
    if dims.count(-1) == 1 and known:
        dims = tuple(size // known if n == -1 else n for n in dims)
    if -1 in dims or prod(dims) != size:
        raise InputError(f"shape {shape} does not fit the {size} elements of input")
    return dims


def _has_view(array: Array, shape: Dims) -> bool:
    """Whether the new shape has an axis boundary wherever the old strides jump."""
    boundaries = set(accumulate(shape, mul))
    axes = [(n, stride) for n, stride in zip(array.shape, array.strides, strict=True) if n != 1]
    outer = 1
    for (n, stride), (next_n, next_stride) in zip(axes, axes[1:], strict=False):  # noqa: RUF007
        outer *= n
        if stride != next_n * next_stride and outer not in boundaries:
            return False
    return True


def reshape(input: Array, shape: int | Sequence[int], *, out: Array = None) -> Array:
    """Give the elements, in row-major order, a new shape. One size may be -1."""
    array = arrays.adopt("input", input)
    dims = _resolve(shape, array.size)
    viewable = array.flags.c_contiguous or _has_view(array, dims)
    if not viewable or array.dtype.name not in _FLOATS:  # The operator refuses other dtypes.
        array = run("contiguous", (), (array,))
    array = array.reshape(dims)
    return array if out is None else run("contiguous", (), (array,), out)


def flatten(input: Array | Sequence[Array], *, out: Array = None) -> Array:
    """Turn a batch into one row per sample. A list holds one sample per item, all of one shape."""
    if isinstance(input, list | tuple):
        samples = [arrays.adopt(f"input[{index}]", item) for index, item in enumerate(input)]
        if len(shapes := {sample.shape for sample in samples}) != 1:
            raise InputError(f"input must hold arrays of one shape, but has {sorted(shapes)}")
        input = cat([sample[None] for sample in samples])
    array = arrays.adopt("input", input)
    if not array.ndim:
        raise InputError("input must have a batch axis")
    return reshape(array, (array.shape[0], prod(array.shape[1:])), out=out)


def deflatten(input: Array, shape: int | Sequence[int], *, out: Array = None) -> Array:
    """Undo `flatten`: give each row the `shape` of one sample."""
    array = arrays.adopt("input", input)
    if array.ndim != 2:
        raise InputError(f"input must have one row per sample, but its shape is {array.shape}")
    try:
        sample = _resolve(shape, array.shape[1])
    except ValueError:
        raise InputError(
            f"shape {shape} must be that of one sample, which has {array.shape[1]} elements"
        ) from None
    return reshape(array, (array.shape[0], *sample), out=out)
