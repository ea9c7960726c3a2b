"""Steps whose rows are independent. They run on tiles, which serve every number of rows."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from functools import partial
from math import prod
from operator import mul
from typing import Any, NamedTuple

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.graph.planner import binder
from primitive_cache.graph.planner.assembly import Assembly
from primitive_cache.graph.planner.binder import Binder, Describe, Kernel
from primitive_cache.graph.planner.sizes import varies
from primitive_cache.ir import tiles
from primitive_cache.ir.tensors import Dims, Tensor, coalesce


class Rows(NamedTuple):
    """All of such a step but its sizes."""

    #: Equal for steps that can share tiles. A text keeps its hash.
    name: str
    describe: Describe
    options: Any
    #: The axis that tiles cut. A step loops over those before it.
    axis: int
    #: The positions of the operands that have the rows, and the bytes between their rows.
    moving: Dims
    pitches: Dims
    #: A row's microseconds, and the rows that take as long as one more tile.
    cost: float
    slack: int
    #: Those in one tile.
    primitives: int
    has_weights: bool
    may_overlap: bool
    may_overrun: bool
    #: The name and options of the host's kernel, for where tiles would not do.
    hosted: tuple[str, Any] | None

    def tile(self, tensors: Sequence[Any], length: int) -> list[Any]:
        """Return the operands of a tile."""
        tile = list(tensors)
        for at in self.moving:
            shape, strides = (numbers[self.axis :] for numbers in tensors[at][:2])
            tile[at] = tensors[at].view((length, *shape[1:]), strides)
        return tile


def tiled(b: Binder, r: Rows, *tensors: Any) -> list[Piece]:
    *loops, rows = tensors[-1].shape[: r.axis + 1]
    count = prod(loops)
    b.spend(r.has_weights * r.cost * count * rows)
    if count > 1 and r.hosted and not b.is_exact:
        return b.by_host(*r.hosted, tensors)
    if count > 1 and (b.is_exact or costs.STEP * count * b.uses > costs.CREATION):
        return [b.exact(r.describe, r.options, tensors)]
    spans = [(0, rows)]
    if not b.is_exact and not (r.has_weights and rows <= tiles.OWN_TILE):
        bits = b.fineness(r.name, r.cost * count * rows / r.primitives) - (not r.has_weights)
        spans = tiles.spans(rows, bits, r.slack, r.may_overlap, r.may_overrun)
    spare = sum([length for _, length in spans]) - rows + (len(spans) - 1) * r.slack
    b.lose(r.cost * spare * count + costs.STEP * (count - 1))
    pieces = list[Piece]()
    for start, length in spans:
        plan = b.part((r.name, length), partial(_compiled, b, r, tensors, length))
        for index in itertools.product(*map(range, loops)):
            shifts = [0] * len(tensors)
            for at, pitch in zip(r.moving, r.pitches, strict=True):
                shifts[at] = start * pitch
                if index:
                    shifts[at] += sum(map(mul, index, tensors[at].strides)) * tensors[at].itemsize
            pieces.append(b.piece(plan, tensors, shifts))
    return pieces


def _compiled(b: Binder, r: Rows, tensors: Sequence[Any], length: int) -> Any:
    return binder.compiled(r.describe, r.options, r.tile(tensors, length), b.supply)


def _fixed(b: Binder, r: Rows, *tensors: Any) -> list[Piece]:
    """The kernel for rows whose number is the same in every call."""
    b.spend(r.has_weights * r.cost * (rows := tensors[-1].shape[0]))
    return [b.piece(b.part((r.name, rows), partial(_compiled, b, r, tensors, rows)), tensors)]


def _untiled(b: Binder, r: Rows, *tensors: Any) -> list[Piece]:
    if r.hosted and not b.is_exact:
        return b.by_host(*r.hosted, tensors)
    return [b.exact(r.describe, r.options, tensors)]


def prepared(
    a: Assembly,
    describe: Describe,
    options: Any,
    operands: Sequence[Tensor | None],
    moving: Sequence[int] = (0,),
    core: int = 0,
    products: int = 0,
    primitives: int = 1,
    is_checked: bool = False,
    hosted: tuple[str, Any] | None = None,
) -> tuple[Kernel, Rows, list[Any]]:
    """Return a step's kernel, its first argument, and the tensors for it.

    The result is the last operand. It and the `moving` ones have one shape, but for their last
    `core` axes, which make a row. A row takes so many `products` with weights. If the primitive
    `is_checked`, it must not see what lies past the last row.
    """
    tensors: list[Any] = list(operands)
    moving, lead = (len(tensors) - 1, *moving), tensors[-1].ndim - core
    heads = coalesce(*(tensors[at].view(*(n[:lead] for n in tensors[at][:2])) for at in moving))
    for at, head in zip(moving, heads, strict=True):
        shape, strides = tensors[at].shape[lead:], tensors[at].strides[lead:]
        outer = (prod(shape),) if head.shape == (1,) else head.strides
        tensors[at] = head.view(head.shape + shape, outer + strides)
    dst = tensors[-1]
    axis = max((at for at, size in enumerate(heads[0].shape) if varies(size)), default=0)
    pitches = tuple(tensors[at].strides[axis] * tensors[at].itemsize for at in moving)
    given = describe, options, axis, moving, pitches
    r = Rows("", *given, 0.0, 0, primitives, bool(products), False, False, hosted)
    forms = tuple(t and t[:3] for t in r.tile(tensors, 1))
    if varies(forms):
        return _untiled, r, tensors
    rows = [Tensor(*forms[at]) for at, pitch in zip(moving, pitches, strict=True) if pitch]
    cost = costs.of_products(products * prod(heads[0].shape[axis + 1 :]))
    cost += costs.of_bytes(sum(row.nbytes for row in rows))
    r = r._replace(
        name=sys.intern(repr((describe.__module__, describe.__name__, options, forms))),
        cost=cost,
        slack=int(primitives * costs.STEP / cost) + costs.ROWS_PER_PASS * bool(products),
        may_overlap=all(t is None or t.slot != dst.slot for t in tensors[:-1]),
    )
    if not varies(dst.shape):
        return _fixed, r, tensors
    spilled = [tensors[at] for at, pitch in zip(moving, pitches, strict=True) if pitch]
    is_free = not (is_checked or axis) and (a.is_own(dst) or not r.may_overlap)
    if is_free and all(map(a.has_room, spilled)):
        r = r._replace(may_overrun=True)
        for tensor in spilled:
            a.make_room(tensor.narrow(0, 0, tiles.covered(tensor.shape[0], r.slack)))
    return tiled, r, tensors


def add(a: Assembly, *arguments: Any, **options: Any) -> None:
    kernel, r, tensors = prepared(a, *arguments, **options)
    a.add(kernel, r, on=tensors)
