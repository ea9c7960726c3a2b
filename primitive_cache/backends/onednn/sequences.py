"""Attention for sequences that follow each other without padding, one sequence at a time.

A sequence runs on the kernels for its length rounded up, with the keys past its end hidden. So a
few kernels serve all batches, and a sequence's result is the same in each, to the last bit.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from primitive_cache import forking
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.primitive_desc import PostOp, PrimitiveDesc
from primitive_cache.backends.onednn.plan import OneDnnPlan, address
from primitive_cache.backends.onednn.program import Program
from primitive_cache.backends.protocol import Supply
from primitive_cache.ir.tensors import OUTPUT, Tensor, dense_strides
from primitive_cache.ir.tiles import round_up

_STEP, _MOST_ROWS, _LONG = 16, 128, 1024
#: The axes of (1, heads, rows, depth), from outermost to innermost.
ORDER = 0, 2, 1, 3


class Heads(NamedTuple):
    number: int
    key_depth: int
    value_depth: int
    scale: float


def spare_rows(longest: int) -> int:
    """Return how far the kernels may read or write past the last sequence."""
    return _MOST_ROWS + longest // 2


@functools.lru_cache(1024)
def _width(keys: int) -> int:
    return round_up(keys + -keys % _STEP, 3)


@functools.lru_cache(64)
def _rows(width: int) -> int:
    """Return the queries in a block, whose scores should stay in the CPU's caches."""
    return width if width <= _MOST_ROWS else _MOST_ROWS // (2 if width <= _LONG else 4)


@functools.lru_cache(32)
def _mask(width: int) -> Any:
    """A window of this hides all but the first few keys."""
    return np.repeat(np.array([0, -math.inf], np.float32), width)


def _compiled(heads: Heads, width: int) -> OneDnnPlan:
    """Return the plan from a block of queries, their keys and values, and a row of the mask."""

    def tensor(rows: int, depth: int, slot: int) -> Tensor:
        shape = 1, heads.number, rows, depth
        return Tensor(shape, dense_strides(shape, ORDER), "float32", slot)

    def multiply(left: Tensor, right: Tensor, bias: Any, dst: Tensor, *after: PostOp) -> None:
        desc = PrimitiveDesc(
            p.lib, "matmul", *map(p.layout, (left, right, bias, dst)), post_ops=after
        )
        p.add(desc, {Arg.SRC: left, Arg.WEIGHTS: right, Arg.BIAS: bias}, {Arg.DST: dst})

    p, rows = Program(library.load()), _rows(width)
    query, key = tensor(rows, heads.key_depth, 0), tensor(width, heads.key_depth, 1)
    value, dst = tensor(width, heads.value_depth, 2), tensor(rows, heads.value_depth, OUTPUT)
    scores = p.temporary(query.like((1, heads.number, rows, width)))
    flat, mask = scores.like((heads.number * rows, width)), key._replace(slot=3)
    with forking.native_code():
        scaling = Alg.eltwise_linear, heads.scale, 0.0
        multiply(query, key.swap(2, 3), mask.like((1, 1, 1, width)), scores, scaling)
        args = Prop.forward_inference, Alg.softmax_accurate, p.layout(flat), p.layout(flat), 1
        p.add(PrimitiveDesc(p.lib, "softmax_forward", *args), {Arg.SRC: flat}, {Arg.DST: flat})
        multiply(scores, value, None, dst)
        return p.finish(dst)


class SequenceAttention:
    """It takes float32 in `ORDER` without gaps, with room for `spare_rows`, and a scale above 0."""

    def __init__(self, heads: Heads, shortest: int, longest: int, supply: Supply) -> None:
        self._pitches = [4 * heads.number * n for n in (heads.key_depth, heads.value_depth)]
        self._plans, width = dict[int, OneDnnPlan](), shortest - 1
        while width < longest:
            width = _width(width + 1)
            create = functools.partial(_compiled, heads, width)
            self._plans[width] = supply.part((heads, width), create)
        self._mask = _mask(width)
        self._hidden, self._overhang = address(self._mask) + 4 * width, max(_STEP, width // 4)

    def run(self, counts: Iterable[Sequence[int]], total: int, addresses: Sequence[int]) -> None:
        """Each sequence has a count of rows, of which a second count are keys. Those come first.

        The `addresses` are the query's, key's, value's and result's. Of their `total` rows, those
        that no sequence has get zeros.
        """
        (query, key, value, dst), (narrow, wide) = addresses, self._pitches
        for first, pitch in (key, narrow), (value, wide):  # Hidden keys must still be finite.
            ctypes.memset(first + total * pitch, 0, self._overhang * pitch)
        runs, start, last = list[tuple[int, list[Any]]](), 0, 0
        for queries, keys in counts:
            if queries:
                if (width := _width(keys)) != last:
                    runs.append((last := width, []))
                others = key + start * narrow, value + start * wide, self._hidden - 4 * keys
                for row in range(start, start + queries, _rows(width)):
                    runs[-1][1].append((query + row * narrow, *others, dst + row * wide))
                start += queries
        for width, (
            (*inputs, output),
            *again,
        ) in runs:  # Each overwrites what the last has spilled.
            self._plans[width].run(inputs, output, again=again)
        if start < total:
            ctypes.memset(dst + start * wide, 0, (total - start) * wide)
