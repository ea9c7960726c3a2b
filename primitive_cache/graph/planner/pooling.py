"""Pooling and reductions."""

from __future__ import annotations

import math
from typing import Any

from primitive_cache.dispatch import checks
from primitive_cache.errors import InputError
from primitive_cache.graph import ops
from primitive_cache.graph.planner import binder, rows
from primitive_cache.graph.planner.layouts import Value, result_of
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.tensors import Dims, Tensor, channels_last


def _resized(a: Walk, value: Value, sides: Dims) -> tuple[Tensor, Tensor, Value]:
    """Return the operands of what treats each channel alike, and the value of its result."""
    src = checks.batched("input", a.regular(Value(value.maps)), len(sides))
    order = channels_last(4) if value.lanes else src.order
    dst = a.like(src.like((*src.shape[:2], *sides), order))
    if not value.lanes:
        return src, dst, Value(dst)
    lanes = value.lanes * (math.prod(sides) > 1)
    return src, dst, Value(dst.like((*value.tensor.shape[:2], *sides)), lanes)


def _counts(o: Any, sides: Dims) -> Dims:
    counts, gaps = [], getattr(o, "dilation", (1,) * o.spatial)
    axes = zip(sides, o.kernel, o.stride, o.padding, gaps, strict=True)
    for size, kernel, stride, padding, gap in axes:
        count = (size + 2 * padding - gap * (kernel - 1) - 1 + (stride - 1) * o.ceil_mode) // stride
        # No window starts past the input.
        counts.append(count + (not o.ceil_mode or count * stride < size + padding))
    if any(count < 1 for count in counts):
        raise InputError("a window is larger than its input")
    return tuple(counts)


@plans("max_pool", "avg_pool")
def _pool(a: Walk, o: Any, value: Value) -> Value:
    """The rule would guard each size's remainder by each stride, so it waits for the true sizes."""
    if a.node.op == "max_pool":
        depth = (n + (step - 1) * o.ceil_mode for n, step in zip(o.padding, o.stride, strict=True))
        a.fill_border(value, tuple(depth), -math.inf)
    elif not o.ceil_mode and (o.counts_padding or not any(o.padding)):
        a.fill_border(value, o.padding)
    elif value.extent:  # Its divisor depends on where the map ends.
        value = Value(a.plain(value))
    src, dst, result = _resized(a, value, _counts(o, value.tensor.shape[2:]))
    a.add(binder.exactly, (a.node.op, *o), bool(value.extent), on=[src, dst])
    return result._replace(extent=value.extent and _counts(o, value.extent))


@plans("adaptive_avg_pool")
def _adaptive_pool(a: Walk, o: ops.AdaptivePool, value: Value) -> Value:
    src, dst, result = _resized(a, value, o.sizes)
    if value.extent:
        a.by_host(a.node.op, o, value.cropped(src), dst)
    else:
        a.apply(a.node.op, o, src, dst)
    return result


def _described_reduction(kind: str, dst: Tensor, src: Tensor) -> ds.Descriptor:
    return ds.Copy(dst, ((src, dst),)) if src.shape == dst.shape else ds.Reduce(dst, kind, src)


@plans("reduce")
def _reduce(a: Walk, o: ops.Reduce, value: Value) -> Value:
    src = a.regular(value)
    result = a.like(result_of("reduce", (o.kind, o.axes, True), src))
    axes = sorted(axis % src.ndim for axis in o.axes)
    kept = [axis for axis in range(src.ndim) if axis not in axes]
    hosted = o.kind, tuple(range(-len(axes), 0))
    operands = [tensor.permute(kept + axes) for tensor in (src, result)]
    if src.order[src.ndim - len(axes) :] == tuple(axes):
        rows.add(a, _described_reduction, o.kind, operands, core=len(axes), hosted=hosted)
    else:  # oneDNN is slow along an outer axis.
        a.by_host(*hosted, *operands)
    return Value(result if o.keeps_axes else result.permute(kept))
