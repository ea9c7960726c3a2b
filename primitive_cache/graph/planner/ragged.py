"""Take the padding out of a batch, attend within each sequence, and put the padding back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from primitive_cache.backends.onednn import costs, sequences
from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.backends.onednn.sequences import ORDER, Heads, SequenceAttention
from primitive_cache.errors import InputError
from primitive_cache.graph import ops
from primitive_cache.graph.planner import rows
from primitive_cache.graph.planner.binder import Binder
from primitive_cache.graph.planner.layouts import Value, described_copy, result_of
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir.tensors import Dims, Tensor


def _order(axes: ops.Positions) -> list[int]:
    leading = [axis for axis in (axes.batch, axes.token) if axis is not None]
    return leading + [axis for axis in range(axes.rank) if axis not in leading]


def _by_position(tensor: Tensor, axes: ops.Positions) -> Tensor:
    """Return a view that starts with the batch and the tokens."""
    whole = tensor.insert(0, axes.rank - tensor.ndim)
    return whole.permute(_order(axes)).insert(0, axes.batch is None)


def _resized(a: Walk, src: Tensor, axes: ops.Positions, sizes: Dims) -> Tensor:
    shape = list(src.insert(0, axes.rank - src.ndim).shape)
    for axis, size in zip((axes.batch, axes.token), sizes, strict=True):
        if axis is not None:
            shape[axis] = size
    return a.temporary(src.like(tuple(shape)), _order(axes))


@plans("unpad")
def _unpad(a: Walk, o: ops.Positions, *values: Value) -> Value:
    src, kept, places = map(a.plain, values)
    dst, leading = _resized(a, src, o, (1, *kept.shape)), _by_position(src, o)
    a.steady.append(kept.size)
    spread = leading.broadcast(places.shape + leading.shape[2:])
    a.act(_gather, on=[spread, kept, _by_position(dst, o)])
    return Value(dst)


@plans("repad")
def _repad(a: Walk, o: ops.Positions, *values: Value) -> Value:
    src, places = map(a.plain, values)
    dst = _resized(a, src, o, places.shape)
    a.act(_gather, on=[_by_position(src, o), places, _by_position(dst, o)])
    return Value(dst)


def _gather(src: Tensor, index: Tensor, dst: Tensor, addresses: Sequence[int], _: Any) -> None:
    source = array_at(addresses, src).reshape(-1, *src.shape[2:])
    target = array_at(addresses, dst).reshape(index.shape + src.shape[2:])
    source.take(array_at(addresses, index), 0, target, "clip")


@plans("ragged_attention")
def _ragged_attention(a: Walk, o: ops.RaggedAttention, *values: Value) -> Value:
    *tensors, counts = map(a.plain, values)
    return attend(a, tensors, o.scale, counts, o.longest)


def suits(tensors: Sequence[Tensor], scale: float | None) -> bool:
    """Whether `attend` takes this query, key and value."""
    query = tensors[0]
    is_plain = query.ndim == 4 and query.dtype == "float32" and (scale is None or scale > 0)
    return is_plain and all(t.shape[:-1] == query.shape[:-1] for t in tensors)


def attend(
    a: Walk, tensors: Sequence[Tensor], scale: float | None, counts: Tensor | None, longest: int
) -> Value:
    """Without `counts`, each of the batch is one sequence."""
    if not suits(tensors, scale):
        raise InputError("these heads cannot attend by sequences")
    dense = []
    for tensor in tensors:  # oneDNN's fast products take no rows with gaps between them.
        if a.is_own(tensor) and tensor.is_dense(ORDER):
            dense.append(tensor.like(tensor.shape, ORDER))
        else:
            dense.append(a.temporary(tensor, ORDER))
            if tensor.is_regular:
                rows.add(a, described_copy, None, [t.permute(ORDER) for t in (tensor, dense[-1])])
            else:
                a.move(tensor, dense[-1])
    dst = a.temporary(result_of("attention", (False, scale, False), *dense, None), ORDER)
    batch, number, length, depth = dense[0].shape
    for tensor in (*dense, dst):
        room = batch * length + sequences.spare_rows(length), number * tensor.shape[3]
        a.make_room(tensor.like(room))
    factor = depth**-0.5 if scale is None else float(scale)
    heads = Heads(int(number), int(depth), int(dst.shape[-1]), factor)
    a.add(_attending, heads, longest, on=[*dense, dst, counts])
    return Value(dst)


def _attending(b: Binder, heads: Heads, longest: int, *tensors: Any) -> list[Piece]:
    *_, dst, counts = tensors
    batch, _, length, _ = dst.shape
    plan = SequenceAttention(heads, 1 if counts else length, min(longest, length), b)
    b.spend(costs.of_products(2 * dst.size * longest))
    return [partial(_attend, plan, counts, batch, length)]


def _attend(
    plan: SequenceAttention,
    counts: Tensor | None,
    batch: int,
    length: int,
    addresses: Sequence[int],
    _: Any,
) -> None:
    each = array_at(addresses, counts).tolist() if counts else [(length, length)] * batch
    plan.run(each, batch * length, addresses[:4])
