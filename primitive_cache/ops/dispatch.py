"""One call: key, cache lookup, run. Everything but a hit on plain arrays is a slow path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np
from numpy import ndarray

from primitive_cache.backends import Plan
from primitive_cache.context import current
from primitive_cache.events import listeners
from primitive_cache.ops import arrays, rules
from primitive_cache.ops.arrays import Array
from primitive_cache.ops.rules import Key
from primitive_cache.tensors import OUTPUT

#: Turns a call's arrays into the ones that its plan runs on. Layers swap in packed weights.
Supply = Callable[[Plan, list[Array]], None]

# These read each element only to write the same one, so `out` may be an operand.
_IN_PLACE = ("unary", "binary")
_NBYTES = attrgetter("nbytes")

on_library_loaded: list[Callable[[], None]] = []


def team_size() -> int:
    """Return the thread count. The first call loads oneDNN, and puts its reader in this place."""
    from primitive_cache.backends.onednn import library

    reader = globals()["team_size"] = library.load().team_size
    for hook in on_library_loaded:
        hook()
    return reader()


def run(name: str, options: tuple[Any, ...], operands: Sequence[Array], out: Array = None) -> Array:
    """Run an operator of `rules.OPERATORS`."""
    if out is None and not listeners and type(operands[0]) is ndarray:
        key = [name, options, team_size()]
        for array in operands:
            if type(array) is ndarray and array.flags.aligned:
                key.append((array.shape, array.strides, array.dtype))
            elif array is None:
                key.append(None)
            else:
                break
        else:
            key.append(None)
            try:
                plan = current()._find(tuple(key))
            except TypeError:  # A list among the options cannot be hashed.
                plan = None
            if plan is not None:
                return plan(operands)
    return run_carefully(name, options, operands, out)


def run_carefully(
    name: str,
    options: tuple[Any, ...],
    operands: Sequence[Array],
    out: Array = None,
    supply: Supply | None = None,
) -> Array:
    """Run a call of any kind: a miss, on a GPU, with `out`, on odd arrays, or while observed."""
    operator = rules.OPERATORS[name]
    inputs = list(operands)
    device = first = None
    for slot, array in enumerate(inputs):
        if array is None:
            continue
        is_packed = slot == 1 and supply is not None  # Then no kernel reads it as it lies.
        if type(array) is not ndarray:
            inputs[slot] = array = arrays.adopt(operator.name_of(slot), array)
        if type(array) is ndarray and not (
            is_packed or (array.flags.aligned and array.dtype.isnative)
        ):
            inputs[slot] = array = arrays.dense_copy(array)
        if device is None:
            device, first = arrays.device_of(array), slot
        elif arrays.device_of(array) != device:
            raise _mixed(operator.name_of(slot), array, operator.name_of(first or 0), device)
    if device is None or first is None:
        raise TypeError(f"{operator.name_of(0)} must be an array, not None")
    target = out if out is None else _writable(out, operator.name_of(first), device)
    with nullcontext() if device == "cpu" else inputs[first].device:
        place = team_size() if device == "cpu" else device
        result = _run_on(name, plain(options), place, inputs, target, supply)
        if out is not None and result is not target:
            arrays.namespace(target).copyto(target, result)
    return result if out is None else out


def _run_on(
    name: str,
    options: tuple[Any, ...],
    place: int | str,
    inputs: list[Array],
    out: Array,
    supply: Supply | None,
) -> Array:
    """Return `out` if the plan could write to it directly, or else a new array."""
    key = (name, options, place, *[signature(array) for array in inputs], signature(out))
    if out is not None and not _is_safe_target(out, inputs, name in _IN_PLACE):
        rules.describe(key)  # Its shape and dtype must still be right.
        return _run_on(name, options, place, inputs, None, supply)
    cache = current()
    try:
        plan = cache._find(key)
    except TypeError:
        rules.describe(key)  # This names the option that is of the wrong type.
        raise
    if plan is None:
        described = rules.describe(key)
        if irregular := described.irregular:
            inputs = [arrays.dense_copy(a) if i in irregular else a for i, a in enumerate(inputs)]
            out = None if OUTPUT in irregular else out
            return _run_on(name, options, place, inputs, out, supply)
        plan = cache.get_or_create(key, lambda: rules.create(key, described), nbytes=_NBYTES)
    if supply is not None:
        supply(plan, inputs)
    return _observed(key, plan, inputs, out) if listeners else plan(inputs, out)


def signature(array: Array) -> tuple[Any, ...] | None:
    return None if array is None else (array.shape, array.strides, array.dtype)


def plain(option: Any) -> Any:
    """Return an option with lists as tuples, and NumPy's numbers as Python's."""
    if isinstance(option, tuple | list):
        return tuple([o if type(o) is int or o is None else plain(o) for o in option])
    return plain(option.tolist()) if isinstance(option, ndarray | np.generic) else option


def _observed(key: Key, plan: Plan, inputs: list[Array], out: Array) -> Array:
    start = perf_counter()
    result = plan(inputs, out)
    end = perf_counter()
    for listener in tuple(listeners):
        listener.executed(key, start, end)
    return result


def _mixed(name: str, array: Array, other: str, device: str) -> ValueError:
    return ValueError(
        f"{name} is on {arrays.device_of(array)}, but {other} is on {device}: "
        "move them to one device"
    )


def _writable(out: object, other: str, device: str) -> Array:
    target = None if isinstance(out, np.generic) else arrays.adopt("out", out)
    if target is None or (type(target) is ndarray and not target.flags.writeable):
        raise ValueError("out is read-only")
    if arrays.device_of(target) != device:
        raise _mixed("out", target, other, device)
    if 0 in target.strides and target.size:
        pairs = zip(target.shape, target.strides, strict=True)
        if any(n > 1 and not stride for n, stride in pairs):
            raise ValueError("out is a broadcast view, in which elements share their memory")
    return target


def _is_safe_target(out: Array, inputs: list[Array], in_place: bool) -> bool:
    if type(out) is ndarray and not (out.flags.aligned and out.dtype.isnative):
        return False
    overlaps = np.may_share_memory if type(out) is ndarray else _overlap_on_gpu
    for array in inputs:
        if array is not None and not (in_place and array is out) and overlaps(array, out):
            return False
    return True


def _overlap_on_gpu(first: Array, second: Array) -> bool:
    def bounds(array: Array) -> tuple[int, int]:
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        low = array.data.ptr + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + array.itemsize

    (low, high), (other_low, other_high) = bounds(first), bounds(second)
    return low < other_high and other_low < high
