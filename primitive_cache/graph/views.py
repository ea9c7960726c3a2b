"""Views as strides."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from primitive_cache.errors import InputError
from primitive_cache.ir.tensors import Dims, Tensor


def resolved(options: Any, sizes: Sequence[int]) -> Any:
    """Put a call's sizes in place of their names."""
    if type(options) is tuple:
        return tuple([resolved(option, sizes) for option in options])
    return sizes[int(options[1:])] if type(options) is str else options


def reshaped(tensor: Tensor, shape: Dims) -> Tensor | None:
    """Return None if that needs a copy."""
    if prod(shape) != tensor.size or min(shape, default=1) < 1:
        raise InputError(f"a tensor of shape {tensor.shape} cannot have the shape {shape}")
    old = [axis for axis in zip(tensor.shape, tensor.strides, strict=True) if axis[0] > 1]
    strides, left, stride = [], 1, 1
    for size in reversed(shape):
        while left % size:  # The old axes that are in use hold too few: take in one more.
            count, step = old.pop()
            if left > 1 and step != stride * left:
                return None
            left, stride = left * count, stride if left > 1 else step
        strides.append(stride)
        left, stride = left // size, stride * size
    return tensor.view(shape, reversed(strides))


def viewed(tensor: Tensor, op: str, options: tuple[Any, ...]) -> Tensor:
    """Apply any view but a reshape. The result lies within `tensor`."""
    if op == "expand":
        pairs = zip(reversed(tensor.shape), reversed(options[0]), strict=False)
        if len(options[0]) < tensor.ndim or any(n not in (1, wanted) for n, wanted in pairs):
            raise InputError(f"a tensor of shape {tensor.shape} cannot expand to {options[0]}")
        return tensor.broadcast(options[0])
    if op == "permute":
        if sorted(options[0]) != list(range(tensor.ndim)):
            raise InputError(f"{options[0]} is no order of {tensor.ndim} axes")
        return tensor.permute(options[0])
    axis = range(tensor.ndim)[options[0]]
    positions = range(tensor.shape[axis])
    if op == "select":
        kept = tensor.narrow(axis, positions[options[1]], 1)
        return kept.permute([other for other in range(tensor.ndim) if other != axis])
    positions = positions[slice(*options[1:])]
    if not positions or positions.step < 0:
        raise InputError("a slice is empty")
    length = positions[-1] - positions[0] + 1
    return tensor.narrow(axis, positions[0], length).step(axis, positions.step)
