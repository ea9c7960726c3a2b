"""Choose how a graph's attention runs: in blocks at any size, or on kernels for one short shape."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.attention import BlockedAttention, clear_blind_rows
from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.onednn.schedule import Frame, Place
from primitive_cache.dispatch.rules import OPERATORS, Output
from primitive_cache.errors import UnsupportedError
from primitive_cache.graph import bounds
from primitive_cache.graph.assembly import in_slots
from primitive_cache.graph.layouts import Layouts, Value, Values
from primitive_cache.ir.descriptors import Attention
from primitive_cache.ir.tensors import OUTPUT, Tensor
from primitive_cache.ir.tiles import OWN_TILE

_MOST_DIRECT_SCORES = 1 << 18
_FAR_FROM_OVERFLOW = 1e16  # For the product of a query and a key.
_BLOCKED_LOSS = 60  # The microseconds that a call in blocks loses, on short inputs.


def attention(a: Layouts, values: Values, *options: Any) -> Value:
    operator, inputs = OPERATORS["attention"], []
    takes: Any = operator.takes
    for at, value in enumerate(values):
        tensor = a.regular(value, broadcasts=True)
        if tensor is not None and at != operator.mask and not takes(*in_slots([tensor])):
            tensor = a.dense(tensor)
        inputs.append(tensor)
    forms = in_slots(inputs)
    if (key := ("attention", forms, options)) not in a.known:
        a.known[key] = _planned(a, forms, options)
    d, result, plan = a.known[key]
    dst = a.like(result)
    if isinstance(plan, BlockedAttention):
        places = [(t.slot, t.offset * t.itemsize) if t else (0, 0) for t in (*inputs, dst)]
        a.act(partial(_attend, plan, places, inputs), *inputs, dst)
        a.loss += _BLOCKED_LOSS * _is_short(d)
        return Value(dst)
    a.run(plan, inputs, dst)
    if inputs[3]:
        a.act(partial(_clear, dst, inputs), dst, *inputs)
    return Value(dst)


def _planned(a: Layouts, forms: Any, options: Any) -> tuple[Attention, Tensor, Any]:
    query = forms[0]
    shape = (*query.shape[:-1], forms[2].shape[-1])
    # The heads of a position lie side by side, as the next linear layer wants them.
    result = query.like(shape, (0, 2, 1, 3) if query.ndim == 4 else None)._replace(slot=OUTPUT)
    output = Output(query.dtype, result, OneDnn.max_bytes)
    d: Any = OPERATORS["attention"].rule(output, *forms, *options)
    if (a.is_exact or _is_tiny(d)) and _is_short(d):
        with suppress(UnsupportedError):
            return d, result, a.pieces(d)[0]
    plan = BlockedAttention(d, result, a)
    a.held_bytes += plan.nbytes
    return d, result, plan


def _is_short(d: Attention) -> bool:
    scores = prod(d.dst.shape[:-1]) * d.key.shape[-2]
    return scores <= _MOST_DIRECT_SCORES and d.dst.dtype == "float32"


def _is_tiny(d: Attention) -> bool:
    """Whether it is one of the few shapes whose linear layers have tiles of their own too."""
    batch, queries = d.dst.shape[0], d.dst.shape[-2]
    return queries == d.key.shape[-2] and batch * queries <= OWN_TILE


def _attend(plan: BlockedAttention, places: list[Place], inputs: Values, frame: Frame) -> None:
    if plan.run([frame.addresses[slot] + offset for slot, offset in places]):
        _require_finite(inputs[:3], frame)


def _clear(dst: Tensor, inputs: Values, frame: Frame) -> None:
    if clear_blind_rows(array_at(frame.addresses, dst), array_at(frame.addresses, inputs[3])):
        _require_finite(inputs[:3], frame)


def _require_finite(tensors: list[Tensor], frame: Frame) -> None:
    """A query that sees no key has got zeros, where PyTorch would pass a NaN on to it."""
    for tensor in tensors:
        bounds.enforce(bounds.Check(_FAR_FROM_OVERFLOW), array_at(frame.addresses, tensor))
