"""Operations that only move values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.errors import InputError, RefusalError
from primitive_cache.graph import ops
from primitive_cache.graph.planner.layouts import BLOCKED, Value, result_of
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir.tensors import Dims, Tensor, channels_last

_MODES = "constant", "reflect", "replicate", "circular"


@plans("cat")
def _cat(a: Walk, o: ops.Cat, *values: Value) -> Value:
    first = next((value for value in values if value.extent), None) if o.axis == 1 else None
    if first is None:
        values = tuple(Value(a.plain(value)) if value.extent else value for value in values)
    elif not all(v.extent == first.extent and _sides(v) == _sides(first) for v in values):
        return _into_bucket(a, values, first)
    is_blocked = o.axis == 1 and all(value.lanes for value in values)
    parts = [value.split if is_blocked else a.whole(value) for value in values]
    form, start, extent = result_of("cat", o, *parts), 0, first and first.extent
    whole = a.temporary(form, BLOCKED if is_blocked else form.order)
    for part in parts:
        a.copy(part, whole.narrow(o.axis, start, part.shape[o.axis]))
        start += part.shape[o.axis]
    if not is_blocked:
        return Value(whole, 0, extent)
    count, blocks, lanes, *area = whole.shape
    return Value(whole.like((count, blocks * lanes, *area)), lanes, extent)


def _sides(value: Value) -> Dims:
    return value.tensor.shape[2:]


def _into_bucket(a: Walk, values: Sequence[Value], first: Value) -> Value:
    """Join the channels of maps that are not all in the bucket of `first`."""
    shape = result_of("cat", (1,), *(value.tensor.like(value.shape) for value in values)).shape
    whole = a.temporary(first.tensor.like(shape[:2] + _sides(first)), channels_last(len(shape)))
    start = 0
    for value in values:
        a.put(value, Value(whole.narrow(1, start, value.shape[1]), 0, first.extent))
        start += value.shape[1]
    return Value(whole, 0, first.extent)


@plans("pad")
def _pad(a: Walk, o: ops.Pad, value: Value) -> Value:
    src, widths = a.plain(value), list(zip(o.widths[::2], o.widths[1::2], strict=True))
    if o.mode not in _MODES or len(widths) > src.ndim:
        raise InputError(f"no {src.ndim} axes can be padded by {o.widths}, in the mode {o.mode}")
    shape, edges = list(src.shape), []
    for axis, (before, after) in zip(reversed(range(src.ndim)), widths, strict=False):
        most = {"reflect": shape[axis] - 1, "circular": shape[axis]}.get(o.mode)
        if any(n < 0 or (most is not None and n > most) for n in (before, after)):
            raise InputError("a padding is negative, or wider than its input")
        edges.append((axis, before, shape[axis]))
        shape[axis] += before + after
    inside = dst = a.temporary(src.like(tuple(shape)), src.order)
    for axis, before, size in edges:
        inside = inside.narrow(axis, before, size)
    a.copy(src, inside)
    a.act(_fill_edges, tuple(edges), o.mode, float(o.value), on=[dst])
    return Value(dst)


def _fill_edges(
    edges: Sequence[Dims], mode: str, value: float, dst: Tensor, addresses: Sequence[int], _: Any
) -> None:
    whole = array_at(addresses, dst)
    for axis, start, size in edges:
        array = whole.swapaxes(0, axis)
        before, inside, after = array[:start], array[start : start + size], array[start + size :]
        if mode == "constant":
            before[...] = after[...] = value
        elif mode == "replicate":
            before[...], after[...] = inside[0], inside[-1]
        elif mode == "circular":
            before[...], after[...] = inside[size - start :], inside[: len(after)]
        else:
            before[...], after[...] = inside[start:0:-1], inside[-2::-1][: len(after)]


@plans("embedding")
def _embedding(a: Walk, o: ops.Nothing, *values: Value) -> Value:
    table, indices = map(a.plain, values)
    if table.ndim != 2:
        raise InputError("an embedding's table is no matrix")
    dst = a.temporary(table.like((*indices.shape, table.shape[1])))
    a.act(_look_up, on=[a.dense(table), indices, dst])
    return Value(dst)


def _look_up(table: Tensor, indices: Tensor, dst: Tensor, addresses: Sequence[int], _: Any) -> None:
    rows = array_at(addresses, indices)
    # As an unsigned number, a negative one is out of range too.
    if np.maximum.reduce(rows.view(f"u{rows.itemsize}"), None) >= table.shape[0]:
        raise RefusalError("an index is out of range")
    array_at(addresses, table).take(rows, 0, array_at(addresses, dst), "clip")


@plans("update")
def _update(a: Walk, o: ops.Update, target: Value, source: Value) -> Value:
    """Write to a part of an input, as to a cache of keys, and give the whole."""
    src, whole = a.plain(source), target.tensor
    axis = range(whole.ndim)[o.axis]
    dst = whole.narrow(axis, o.start, src.shape[axis])
    is_inside = o.start >= 0 and o.start + src.shape[axis] <= whole.shape[axis]
    if not (is_inside and whole.is_regular and (src.shape, src.dtype) == (dst.shape, dst.dtype)):
        raise InputError(f"{src.shape} does not fit into {whole.shape} at {o.start}")
    a.move(src, dst)
    return target
