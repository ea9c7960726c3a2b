"""Serve a new size of a known family without its rule, which takes as long as a small creation.

A call is valid if it differs from a valid one only in its family's free sizes, and those fit
together. This runs with cold CPU caches, so it is written with few calls and steps.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import prod
from time import perf_counter
from typing import Any, NamedTuple, cast

from primitive_cache.backends.lookup import backend_for
from primitive_cache.backends.protocol import Plan, Supply, Tiling
from primitive_cache.caching.store import Store
from primitive_cache.dispatch import plans
from primitive_cache.dispatch.sharing import CacheSupply
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.key import Key, Operand
from primitive_cache.ir.tensors import OUTPUT, Dims, Tensor, dense_strides

_MOST_NOTES, _MOST_PATTERNS = 1024, 12


class _Pattern(NamedTuple):
    """Where a call has its free sizes."""

    order: Dims
    free: int
    #: The slots of the arrays that have them. The first has the input's.
    slots: Dims


class _Known(NamedTuple):
    tiling: Tiling
    #: The validated options.
    options: tuple[Any, ...]
    #: How many of the pattern's slots have the input's sizes. The others have the result's.
    reads: int
    #: The result's other sizes, where each axis is among all its sizes, and its dtype.
    fixed: Dims
    places: Dims
    dtype: str
    #: The most rows that are sure to stay within the limit for an array.
    most: int


def _split(pattern: _Pattern, key: tuple[Any, ...]) -> tuple[Hashable, list[Dims]] | None:
    """Return the key without its free sizes, and those, if its arrays lie as in the pattern."""
    order, free, slots = pattern
    forms, sizes = [*key[3], key[4]], []
    for slot in slots:
        if (form := forms[slot]) is None or len(form[0]) != len(order):
            return None
        shape, strides, dtype = form
        step = dtype.itemsize
        ordered: Dims = ()
        for axis in order[::-1]:
            if strides[axis] != step and shape[axis] != 1:
                return None
            step *= shape[axis]
            ordered = (shape[axis], *ordered)
        if not step:
            return None
        forms[slot] = ordered[free:], dtype
        sizes.append(ordered[:free])
    return (key[:3], pattern, *forms), sizes


def learn(store: Store, key: Key, tiling: Tiling, result: Tensor) -> None:
    family, forms = tiling.family, (*key.operands, key.out)
    order = family.order
    rows = *family.reads, *family.writes
    slots = tuple(row.slot for row in rows if forms[row.slot] is not None)
    pattern = _Pattern(order, family.free, slots)
    # An operand that is broadcast has a size which the descriptor does not show. And with sizes of
    # 1, a result can be dense in an order that it would not have with others.
    if (
        len(order) != result.ndim
        or not slots
        or any(n > 1 and not s for form in forms if form for n, s in zip(*form[:2], strict=True))
        or (key.out is None and result.strides != dense_strides(result.shape, order))
        or not (split := _split(pattern, key))
    ):
        return
    notes = store.parts.notes
    if len(notes) >= _MOST_NOTES:
        notes.clear()
    others = (other for other in notes.get(key[:3], ()) if other != pattern)
    notes[key[:3]] = (pattern, *others)[:_MOST_PATTERNS]
    notes[split[0]] = _Known(
        tiling,
        key.options,
        len(family.reads),
        tuple(result.shape[axis] for axis in order[pattern.free :]),
        tuple(map(order.index, range(result.ndim))),
        result.dtype,
        backend_for(key.device).max_bytes // (4 * max(row.nbytes for row in rows)),
    )


def create(store: Store, key: tuple[Any, ...]) -> Plan | None:
    """Count a miss of `key`, which may be a plain tuple, and return its plan. Or do nothing."""
    start, notes = perf_counter(), store.parts.notes
    if not store.parts.has_room:
        return None
    for pattern in notes.get(key[:3], ()):
        if (split := _split(pattern, key)) and (known := notes.get(split[0])):
            break
    else:
        return None
    tiling, options, reads, fixed, places, dtype, most = cast("_Known", known)
    given = split[1]
    sizes, tiles = tiling.family.cut(given[0])
    if not tiles or given[reads:] != [sizes] * (len(given) - reads):
        return None
    inputs, size = prod(given[0]), prod(sizes)
    if inputs > most or size > most or not store.parts.varies(tiling.family.name, inputs):
        return None
    shape = tuple([(sizes + fixed)[place] for place in places])
    result = Tensor(shape, dense_strides(shape, pattern.order), dtype, OUTPUT)
    forms = tuple([form and Operand(*form) for form in key[3]])
    named = Key(key[0], options, key[2], forms, key[4] and Operand(*key[4]))
    supply = CacheSupply(store, named)

    def bind() -> Plan:
        try:
            return tiling.plan(tiles, size, result, supply)
        except UnsupportedError:
            return plans.build(named, plans.describe(named), Supply())

    return store.create(named, bind, plans.nbytes, None, perf_counter() - start, supply.parts)
