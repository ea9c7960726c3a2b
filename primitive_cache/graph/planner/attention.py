"""Choose how attention runs: in blocks, on kernels for one short shape, or by the host."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.attention import BlockedAttention, clear_blind_rows
from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.dispatch.rules import OPERATORS
from primitive_cache.errors import UnsupportedError
from primitive_cache.graph import ops
from primitive_cache.graph.analysis import nan_checks
from primitive_cache.graph.ir import Graph, analysis
from primitive_cache.graph.planner import binder, ragged
from primitive_cache.graph.planner.binder import Binder
from primitive_cache.graph.planner.layouts import Value, result_of
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir.tensors import Tensor
from primitive_cache.ir.tiles import OWN_TILE

_MOST_DIRECT_SCORES = 1 << 18
_LONGEST_SEQUENCE = 512  # Longer ones always run in blocks.
_FAR_FROM_OVERFLOW = 1e16  # For the product of a query and a key.
_BLOCKED_LOSS = 60  # The microseconds that a call in blocks loses, on short inputs.


@analysis
def _has_int8(graph: Graph) -> bool:
    return any(node.options.precision == "int8" for node in graph.with_op("linear"))


@plans("attention")
def _attention(a: Walk, o: ops.Attention, *values: Value | None) -> Value:
    # Rounding to int8 magnifies the last bits, so those must not depend on the batch or the cache.
    if _has_int8(a.graph) and values[3] is None and not o.is_causal:
        heads = [a.plain(value) for value in values if value]
        if ragged.suits(heads, o.scale) and (length := heads[0].shape[2]) <= _LONGEST_SEQUENCE:
            return ragged.attend(a, heads, o.scale, None, length)
    rule, inputs = OPERATORS["attention"], []
    takes: Any = rule.takes
    for at, value in enumerate(values):
        tensor = a.regular(value, broadcasts=True)
        if tensor is not None and at != rule.mask and not takes(tensor._replace(slot=at)):
            tensor = a.dense(tensor)
        inputs.append(tensor)
    form = result_of("attention", o, *inputs)
    # The heads of a position lie side by side, as the next linear layer wants them.
    dst = a.temporary(form, (0, 2, 1, 3) if form.ndim == 4 else None)
    a.add(_attending, ("attention", *o), on=[*inputs, dst])
    return Value(dst)


def _attending(b: Binder, options: Any, *tensors: Any) -> list[Piece]:
    _, key, _, mask, dst = tensors
    keys = key.shape[-2]
    is_short = prod(dst.shape[:-1]) * keys <= _MOST_DIRECT_SCORES and dst.dtype == "float32"
    # These are the few shapes whose linear layers have tiles of their own too.
    is_tiny = dst.shape[-2] == keys and dst.shape[0] * keys <= OWN_TILE
    if is_short and (b.is_exact or is_tiny):
        with suppress(UnsupportedError):
            direct = b.exact(binder.by_rule, options, tensors)
            return [direct, partial(_clear, tensors)] if mask else [direct]
    work = costs.of_products(2 * dst.size * keys)
    b.spend(work)
    if is_short and not b.is_exact and work * b.uses < costs.CREATION:
        b.lose(work)
        return b.by_host(options[0], options[1:], tensors)
    given = binder.bare(tensors)
    d: Any = binder.by_rule(options, *given)
    plan = BlockedAttention(d, given[0], b)
    b.held_bytes += plan.nbytes
    b.lose(_BLOCKED_LOSS * is_short)
    offsets = [t.offset * t.itemsize if t else 0 for t in tensors]
    return [partial(_attend, plan, offsets, tensors)]


def _attend(
    plan: BlockedAttention, offsets: list[int], tensors: Any, addresses: Sequence[int], call: Any
) -> None:
    *given, output = map(operator.add, addresses, offsets)
    if plan.run(given, output):
        _require_finite(tensors[:3], addresses)


def _clear(tensors: Any, addresses: Sequence[int], call: Any) -> None:
    if clear_blind_rows(array_at(addresses, tensors[-1]), array_at(addresses, tensors[3])):
        _require_finite(tensors[:3], addresses)


def _require_finite(tensors: list[Tensor], addresses: Sequence[int]) -> None:
    """A query that sees no key has got zeros, where PyTorch would pass a NaN on to it."""
    for tensor in tensors:
        nan_checks.enforce(nan_checks.Check(_FAR_FROM_OVERFLOW), array_at(addresses, tensor))
