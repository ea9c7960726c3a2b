"""A call of any kind: a miss, on odd arrays, or while it is observed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from primitive_cache.backends import lookup
from primitive_cache.backends.protocol import Plan
from primitive_cache.caching.context import current
from primitive_cache.caching.events import listeners
from primitive_cache.dispatch import arrays, plans, resizing
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.checks import plain
from primitive_cache.dispatch.rules import OPERATORS, Operator
from primitive_cache.dispatch.sharing import CacheSupply
from primitive_cache.dispatch.weights import Weights
from primitive_cache.errors import InputError
from primitive_cache.ir.key import Key, Operand
from primitive_cache.ir.tensors import WEIGHT_SLOT


def run(
    name: str,
    options: tuple[Any, ...],
    operands: Sequence[Array],
    out: Array = None,
    weights: Weights | None = None,
) -> Array:
    """With `weights`, the call is a layer's, and its plan runs on their packed copy."""
    operator = OPERATORS[name]
    inputs, device = _adopted(operator, operands)
    backend = lookup.backend_for(device)
    for slot, array in enumerate(inputs):
        is_read = array is not None and not (weights and slot == WEIGHT_SLOT)
        if is_read and not backend.is_addressable(array):
            inputs[slot] = backend.dense_copy(array)
    target = None if out is None else _writable(out, operator.name_of(0), device)
    with backend.using(device):
        forms = tuple(map(Operand.of, inputs))
        key = Key(
            name, operator.options(plain(options)), backend.place(), forms, Operand.of(target)
        )
        direct = target
        if target is not None and not (
            backend.is_addressable(target)
            and operator.may_write(target, inputs, backend.may_overlap)
        ):
            plans.describe(key)  # Its shape and dtype must still be right.
            key, direct = key._replace(out=None), None
        plan = _find_or_create(key)
        if weights and plan.packing is not None:
            inputs[WEIGHT_SLOT] = weights.for_call(plan.packing).array
        result = _observed(key, plan, inputs, direct) if listeners else plan(inputs, direct)
        if direct is not target:
            backend.xp.copyto(target, result)
    return result if out is None else out


def _find_or_create(key: Key) -> Plan:
    store = current()
    try:
        plan: Plan | None = store.find(key)
    except TypeError:
        plans.describe(key)  # This names the option that is of the wrong type.
        raise
    if plan is None and (plan := resizing.create(store, key)) is None:
        start, supply = perf_counter(), CacheSupply(store, key)
        described = plans.describe(key)  # Outside the cache, where a bad call is no miss.
        create = partial(plans.build, key, described, supply)
        plan = store.create(key, create, plans.nbytes, None, perf_counter() - start, supply.parts)
        if supply.tiling and not described.copied:
            resizing.learn(store, key, supply.tiling, described.result)
    return plan


def _observed(key: Key, plan: Plan, inputs: list[Array], out: Array) -> Array:
    start = perf_counter()
    result = plan(inputs, out)
    end = perf_counter()
    for listener in tuple(listeners):
        listener.executed(key, start, end)
    return result


def _adopted(operator: Operator, operands: Sequence[Array]) -> tuple[list[Array], str]:
    """Return the operands as arrays, and the one device that they are on."""
    inputs = list(operands)
    if inputs[0] is None:
        raise TypeError(f"{operator.name_of(0)} must be an array, not None")
    device = ""
    for slot, array in enumerate(inputs):
        if array is not None:
            if (here := lookup.device_of(array)) is None:
                inputs[slot] = arrays.adopt(operator.name_of(slot), array)
                here = arrays.device_of(inputs[slot])
            device = device or here
            if here != device:
                raise _mixed(operator.name_of(slot), here, operator.name_of(0), device)
    return inputs, device


def _mixed(name: str, device: str, other_name: str, other_device: str) -> ValueError:
    return ValueError(
        f"{name} is on {device}, but {other_name} is on {other_device}: move them to one device"
    )


def _writable(out: object, other_name: str, device: str) -> Array:
    target = None if isinstance(out, np.generic) else arrays.adopt("out", out)
    if target is None or (type(target) is np.ndarray and not target.flags.writeable):
        raise InputError("out is read-only")
    if (here := arrays.device_of(target)) != device:
        raise _mixed("out", here, other_name, device)
    return target
