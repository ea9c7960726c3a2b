"""Stacks of LSTM and GRU layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.backend import compile_exact
from primitive_cache.backends.onednn.recurrence import ChainedRecurrence
from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.errors import InputError
from primitive_cache.graph import ops
from primitive_cache.graph.planner import binder
from primitive_cache.graph.planner.binder import Binder
from primitive_cache.graph.planner.layouts import Value
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir.tensors import Tensor
from primitive_cache.ops.recurrence import KINDS


@plans("recurrence")
def _recurrence(a: Walk, o: ops.Recurrence, x: Value, *values: Any) -> list[Value]:
    src, firsts, weights = a.plain(x), [a.plain(v) for v in values[:2] if v], values[2:]
    fits = len(firsts) == KINDS[o.kind][1] and o.directions in (1, 2) and src.ndim == 3
    shape = len(weights), *src.shape[1:2], firsts[0].shape[-1]
    if not fits or len(weights) % o.directions or any(t.shape != shape for t in firsts):
        raise InputError(f"the states of a {o.kind} do not fit its input and its weights")
    states, hidden = a.temporary(src.like((len(firsts), *shape))), shape[-1]
    lasts = [states.narrow(0, at, 1).permute((1, 2, 3)) for at in range(len(firsts))]
    for first, last in zip(firsts, lasts, strict=True):
        a.move(first, last)
    order, dst = (1, 0, 2) if src.order == (1, 0, 2) else None, src
    for at, weight in enumerate(weights):
        if not (side := at % o.directions):
            src, dst = dst, a.temporary(src.like((*src.shape[:2], o.directions * hidden)), order)
        own, part = states.narrow(1, at, 1).permute((0, 2, 3)), dst.narrow(2, side * hidden, hidden)
        a.add(
            _chaining, ("recurrence", o.kind, bool(side)), on=[src, weight.tensor, None, own, part]
        )
    return list(map(Value, (dst, *lasts)))


def _chaining(b: Binder, options: Any, *tensors: Any) -> list[Piece]:
    src, weight, _, states, dst = tensors
    given = binder.bare(tensors)
    d: Any = binder.by_rule(options, *given)
    plan = ChainedRecurrence(d, given[0], compile_exact, b)
    b.held_bytes += plan.nbytes
    b.spend(costs.of_products(weight.size * src.size // src.shape[2]))
    places = {packing.name: b.packed(weight, packing) for packing in plan.packing.each}
    return [partial(_run, plan, places, (src, states, dst))]


def _run(
    plan: ChainedRecurrence,
    places: dict[str, int],
    tensors: Sequence[Tensor],
    addresses: Sequence[int],
    call: Any,
) -> None:
    src, states, dst = (array_at(addresses, tensor) for tensor in tensors)
    plan.chain(src, {name: addresses[at] for name, at in places.items()}, states, dst)
