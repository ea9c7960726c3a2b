"""Softmax and the normalizations.

A group normalization of channels-last maps runs on primitives that serve every size. Each tile of
positions gives its channels' means and variances. Those few numbers are pooled, and a batch
normalization applies them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.checks import is_sound, most_deviations
from primitive_cache.backends.onednn.schedule import FLAT, Piece
from primitive_cache.errors import RefusalError
from primitive_cache.graph import ops
from primitive_cache.graph.planner import binder, rows
from primitive_cache.graph.planner.binder import WORKSPACE, Binder
from primitive_cache.graph.planner.layouts import Value, result_of
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir import tiles
from primitive_cache.ir.descriptors import BatchNorm, Descriptor, Moments, Softmax
from primitive_cache.ir.tensors import Tensor, channels_last

_SHORTEST_ROW = 16  # oneDNN's softmax takes as long for a shorter one.
_LONGEST_TILE, _MOST_SAMPLES, _FEWEST_CHANNELS = 256, 4, 64
# Equal values drift the most, and their sum by about this many roundings.
_SQUARED_DEVIATIONS = most_deviations(_LONGEST_TILE / 5) ** 2


def _described_softmax(is_log: bool, dst: Tensor, src: Tensor) -> Descriptor:
    return Softmax(dst, src, dst.ndim - 1, is_log)


@plans("softmax")
def _softmax(a: Walk, o: ops.Softmax, value: Value) -> Value:
    form = result_of("softmax", o, src := a.regular(value))
    axis, name = range(src.ndim)[o.axis], "log_softmax" if o.is_log else "softmax"
    if src.order[-1] != axis or src.shape[axis] < _SHORTEST_ROW:
        a.by_host(name, (axis,), a.dense(src), dst := a.temporary(form))
        return Value(dst)
    dst, order = a.like(form), [*range(axis), *range(axis + 1, src.ndim), axis]
    operands = [tensor.permute(order) for tensor in (src, dst)]
    rows.add(
        a, _described_softmax, o.is_log, operands, core=1, is_checked=True, hosted=(name, (-1,))
    )
    return Value(dst)


@plans("layer_norm", "rms_norm")
def _row_norm(a: Walk, o: ops.RowNorm, value: Value, *vectors: Value | None) -> Value:
    inputs = a.dense(a.plain(value)), *map(a.regular, vectors)
    dst = a.temporary(result_of(a.node.op, o, *inputs))
    options, is_checked = (a.node.op, *o), a.node.op == "layer_norm"
    rows.add(a, binder.by_rule, options, [*inputs, dst], core=len(o.shape), is_checked=is_checked)
    return Value(dst)


def _described_batch_norm(eps: float, dst: Tensor, *inputs: Any) -> Descriptor:
    src, mean, variance, weight, bias = inputs
    return BatchNorm(dst, src, mean, variance, weight, bias, eps)


def _as_rows(maps: Tensor) -> Tensor:
    """Return dense channels-last maps as a matrix with a row for each position."""
    return maps.like((maps.size // maps.shape[1], maps.shape[1]))


@plans("batch_norm")
def _batch_norm(a: Walk, o: ops.BatchNorm, value: Value, *values: Value | None) -> Value:
    src, *vectors = map(a.regular, (Value(a.whole(value)), *values))
    dst = a.like(result_of("batch_norm", o, src, *vectors))
    if src.is_dense(order := channels_last(src.ndim)) and dst.is_dense(order):
        rows.add(a, _described_batch_norm, o.eps, [_as_rows(src), *vectors, _as_rows(dst)], core=1)
    else:
        a.apply("batch_norm", o, src, *vectors, dst)
    return Value(dst, 0, value.extent)


@plans("group_norm")
def _group_norm(a: Walk, o: ops.GroupNorm, *values: Value | None) -> Value:
    src, *vectors = map(a.regular, values)
    form, order = result_of("group_norm", o, src, *vectors), channels_last(src.ndim)
    is_last = src.ndim > 2 and src.order == order
    is_wide = is_last and src.shape[1] >= _FEWEST_CHANNELS
    if not is_wide or src.dtype != "float32" or src.shape[0] > _MOST_SAMPLES:
        # On channels-last maps, PyTorch's kernel loses the variance of values far from 0.
        a.by_host("group_norm", o, a.dense(src), *vectors, dst := a.temporary(form))
        return Value(dst)
    src = a.dense(src, order)
    # Tiles spoil the rows behind them, which in a batch are the next sample's.
    dst = src if src.shape[0] == 1 and a.may_overwrite(src, *vectors) else a.like(src)
    pooled = a.temporary(src.like((2, src.shape[1])))
    statistics = [pooled.narrow(0, row, 1).like(src.shape[1:2]) for row in (0, 1)]
    for sample in range(src.shape[0]):
        source, target = (_as_rows(t.narrow(0, sample, 1)) for t in (src, dst))
        a.add(_statistics, o, on=[source, pooled])
        rows.add(a, _described_batch_norm, o.eps, [source, *statistics, *vectors, target], core=1)
    return Value(dst)


def _described_moments(options: None, dst: Tensor, src: Tensor) -> Descriptor:
    return Moments(dst, src)


def _statistics(b: Binder, o: ops.GroupNorm, src: Tensor, pooled: Tensor) -> list[Piece]:
    positions, channels = src.shape
    spans = tiles.spans(positions, 1, most=_LONGEST_TILE)
    found = Tensor((2 * len(spans), channels), (channels, 1), src.dtype, WORKSPACE)
    b.reserve(found.nbytes)
    pieces, firsts = list[Piece](), {}
    for at, (start, length) in enumerate(spans):
        if length not in firsts:
            operands = src.narrow(0, 0, length), found.narrow(0, 0, 2)
            firsts[length] = b.exact(_described_moments, None, operands, is_shared=True).plan
        shifts = 4 * channels * start, 8 * channels * at
        pieces.append(b.piece(firsts[length], (src, found), shifts))
    shares = np.array([length for _, length in spans]) / positions
    return [*pieces, partial(_pool, found, pooled, shares, *o)]


def _pool(
    found: Tensor,
    pooled: Tensor,
    shares: NDArray[np.float64],
    groups: int,
    eps: float,
    addresses: Sequence[int],
    call: Any,
) -> None:
    """A group's variance is the mean of its parts' variances, plus the variance of their means."""
    parts = array_at(addresses, found).reshape(len(shares), 2, groups, -1).astype(np.float64)
    shares = shares[:, None, None] / parts.shape[-1]
    with np.errstate(all="ignore"):
        means = (parts[:, 0] * shares).sum((0, 2))[:, None]
        variances = ((parts[:, 1] + (parts[:, 0] - means) ** 2) * shares).sum((0, 2))[:, None]
        if not is_sound(means, variances, eps, _SQUARED_DEVIATIONS).all():
            raise RefusalError(FLAT)
        array_at(addresses, pooled).reshape(2, groups, -1)[:] = means, variances
