"""Activations, arithmetic and casts."""

from __future__ import annotations

from collections.abc import Sequence

from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.errors import InputError
from primitive_cache.graph import ops
from primitive_cache.graph.planner import rows
from primitive_cache.graph.planner.binder import Binder
from primitive_cache.graph.planner.layouts import Value, result_of
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.activations import Activation
from primitive_cache.ir.tensors import Dims, Tensor, coalesce

_LARGE = 64 << 10  # From so many bytes on, a further pass costs more than a call of the host.


def activation_of(function: Activation) -> Activation:
    return Activation(function.name, float(function.alpha), float(function.beta))


def _described_unary(function: Activation, dst: Tensor, src: Tensor) -> ds.Descriptor:
    return ds.Unary(dst, src, function)


def _described_binary(name: str, dst: Tensor, left: Tensor, right: Tensor) -> ds.Descriptor:
    return ds.Binary(dst, name, left.unbroadcast(), right.unbroadcast())


@plans("unary")
def _unary(a: Walk, function: Activation, value: Value) -> Value:
    src = value.tensor if value.lanes else a.dense(value.tensor, value.tensor.order)
    dst = src if a.may_overwrite(src) else a.like(src)
    if a.node.traits.is_hosted:
        a.by_host(function.name, function[1:], *(t.like((t.size,)) for t in (src, dst)))
    else:
        rows.add(a, _described_unary, activation_of(function), [src, dst])
    return value._replace(tensor=dst)


def _in_one_bucket(a: Walk, left: Value, right: Value) -> tuple[Value, Value, Dims | None]:
    """Return the operands such that their whole tensors combine, and the result's extent."""
    maps, other = (left, right) if left.extent else (right, left)
    if maps.extent and len(other.shape) <= len(maps.shape):
        sides = other.shape[-len(maps.extent) :]
        if not other.extent and all(size == 1 for size in sides):
            return left, right, maps.extent
        if len(other.shape) == len(maps.shape) and sides == maps.extent:
            other = a.enlarged(other, maps.tensor.shape[2:])
            return (maps, other, maps.extent) if maps is left else (other, maps, maps.extent)
    left, right = (Value(a.plain(value)) if value.extent else value for value in (left, right))
    return left, right, None


@plans("binary")
def _binary(a: Walk, o: ops.Binary, *values: Value) -> Value:
    left, right, extent = _in_one_bucket(a, *values)
    lanes = left.lanes or right.lanes
    if left.lanes == right.lanes > 0 and left.tensor.shape == right.tensor.shape:
        return Value(_combined(a, o.name, left.tensor, right.tensor), lanes, extent)
    if lanes and (split := _by_channel(left, right, lanes)):
        dst = a.temporary(left.tensor if left.lanes else right.tensor)
        _combine(a, o.name, split, Value(dst, lanes).split)
        return Value(dst, lanes, extent)
    operands = (a.regular(Value(a.whole(value)), broadcasts=True) for value in (left, right))
    return Value(_combined(a, o.name, *operands), 0, extent)


def _by_channel(left: Value, right: Value, lanes: int) -> list[Tensor] | None:
    """Split both operands into blocks, if one has only a number for each channel of the other."""
    maps, other = (left, right) if left.lanes else (right, left)
    tensor = other.tensor.insert(0, 4 - other.tensor.ndim)
    count, channels = maps.tensor.shape[:2]
    fits = tensor.shape[1:] == (channels, 1, 1) and tensor.shape[0] in (1, count)
    if other.lanes or not fits or not tensor.is_dense():
        return None
    both = [maps.split, tensor.like(tensor.shape).split(1, channels // lanes)]
    return both if maps is left else both[::-1]


def _combined(a: Walk, name: str, *operands: Tensor) -> Tensor:
    _combine(a, name, operands, dst := a.like(result_of("binary", (name,), *operands)))
    return dst


def _combine(a: Walk, name: str, operands: Sequence[Tensor], dst: Tensor) -> None:
    tensors = [*(t.broadcast(dst.shape) for t in operands), dst]
    if a.node.traits.is_hosted:
        a.by_host(name, (), *tensors)
    else:
        a.add(_combining, name, on=coalesce(*tensors[::-1])[::-1])


def _combining(b: Binder, name: str, *tensors: Tensor) -> list[Piece]:
    """oneDNN first copies an operand that has gaps, or whose broadcasting it has no kernel for."""
    is_plain = all(t.unbroadcast().is_dense() and t.strides[-1] for t in tensors)
    if b.is_exact and (is_plain or tensors[-1].nbytes < _LARGE):
        return [b.exact(_described_binary, name, tensors)]
    return b.by_host(name, (), tensors)


@plans("cast")
def _cast(a: Walk, o: ops.Cast, value: Value) -> Value:
    if o.dtype not in ops.FLOATS:
        raise InputError(f"nothing is cast to {o.dtype}")
    tensor = a.plain(value)
    a.copy(tensor, dst := a.temporary(tensor._replace(dtype=o.dtype), tensor.order))
    return Value(dst)
