"""Views, which become strides."""

from __future__ import annotations

from math import prod
from typing import Any

from primitive_cache.errors import InputError
from primitive_cache.graph import ops
from primitive_cache.graph.planner.layouts import Value
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir.tensors import Dims, Tensor


def _reshaped(tensor: Tensor, shape: Dims) -> Tensor | None:
    """Return None if that needs a copy."""
    if prod(shape) != tensor.size or any(size < 1 for size in shape):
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


@plans("reshape")
def _reshape(a: Walk, o: ops.Shape, value: Value) -> Value:
    tensor = a.plain(value)
    return Value(_reshaped(tensor, o.shape) or a.dense(tensor).like(o.shape))


@plans("expand")
def _expand(a: Walk, o: ops.Shape, value: Value) -> Value:
    tensor = a.plain(value)
    pairs = zip(reversed(tensor.shape), reversed(o.shape), strict=False)
    if len(o.shape) < tensor.ndim or any(n not in (1, wanted) for n, wanted in pairs):
        raise InputError(f"a tensor of shape {tensor.shape} cannot expand to {o.shape}")
    return Value(tensor.broadcast(o.shape))


@plans("permute")
def _permute(a: Walk, o: ops.Axes, value: Value) -> Value:
    if sorted(o.order) != list(range(value.tensor.ndim)):
        raise InputError(f"{o.order} is no order of {value.tensor.ndim} axes")
    return Value(a.plain(value).permute(o.order))


@plans("select")
def _select(a: Walk, o: ops.Select, value: Value) -> Value:
    tensor = a.plain(value)
    axis = range(tensor.ndim)[o.axis]
    if not -(size := tensor.shape[axis]) <= o.position < size:
        raise InputError("an index is out of range")
    kept = tensor.narrow(axis, _end(o.position, size, 0), 1)
    return Value(kept.permute([other for other in range(tensor.ndim) if other != axis]))


@plans("slice")
def _slice(a: Walk, o: ops.Slice, value: Value) -> Value:
    tensor = a.plain(value)
    axis = range(tensor.ndim)[o.axis]
    size, step = tensor.shape[axis], 1 if o.step is None else o.step
    start, stop = _end(o.start, size, 0), _end(o.stop, size, size)
    if stop <= start or step < 1:
        raise InputError("a slice is empty")
    return Value(tensor.narrow(axis, start, stop - start).step(axis, step))


def _end(given: Any, size: int, default: int) -> int:
    """Read a slice's end as Python does. `range` would pin a size that varies."""
    if given is None:
        return default
    if isinstance(given, float):
        raise InputError("a slice ends at no whole number")
    end: int = max(given + size, 0) if given < 0 else min(given, size)
    return end
