"""From a key to its plan. Calls, warm starts and replays all come this way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from primitive_cache.backends.lookup import backend_for
from primitive_cache.backends.protocol import Backend, Plan, Supply
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.rules import OPERATORS, Operator, Output
from primitive_cache.errors import InputError, UnsupportedError
from primitive_cache.ir import dtypes
from primitive_cache.ir.descriptors import Descriptor, Fill
from primitive_cache.ir.key import Key, Operand
from primitive_cache.ir.tensors import OUTPUT, Tensor
from primitive_cache.policies.helpers import fingerprints

#: What a key that no call made, such as one from a file, can raise on its way to a plan.
REFUSALS = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    MemoryError,
    ImportError,
    RuntimeError,
)

fingerprints.BY_VALUE.add(Key)  # Searching one would take longer than the rest of an eviction.


class Described(NamedTuple):
    descriptor: Descriptor
    result: Tensor
    #: The operands as the descriptor has them.
    tensors: list[Tensor]
    #: The slots whose strides no kernel takes. The descriptor is for row-major copies of those.
    copied: list[int]


def check_dtype(name: str, dtype: np.dtype[Any], backend: Backend) -> str:
    """Return the name of a dtype that the backend computes in."""
    text, allowed = dtypes.name_of(dtype), backend.dtypes()
    if text not in allowed:
        raise TypeError(
            f"{name} has dtype {text}, but the operators take {' or '.join(allowed)} on "
            f"{backend.label}. Nothing is cast silently: convert it with .astype('float32')"
        )
    return text


def _tensor(operator: Operator, operand: Operand, slot: int, backend: Backend) -> Tensor:
    is_mask = slot == operator.mask and operand.dtype == bool
    if slot == operator.mask and operand.dtype.kind in "iu":
        raise TypeError(
            f"{operator.name_of(slot)} has dtype {operand.dtype}. "
            "If it holds 1 where a key counts, convert it with .astype(bool)"
        )
    dtype = "bool" if is_mask else check_dtype(operator.name_of(slot), operand.dtype, backend)
    strides = tuple(stride // operand.dtype.itemsize for stride in operand.strides)
    return Tensor(operand.shape, strides, dtype, slot)


def describe(key: Key) -> Described:
    """Validate a call, and say what it computes."""
    operator, backend = OPERATORS[key.operator], backend_for(key.device)
    tensors: dict[int, Tensor] = {}
    for slot, operand in (*enumerate(key.operands), (OUTPUT, key.out)):
        if operand is not None:
            tensors[slot] = _tensor(operator, operand, slot, backend)
        elif slot != OUTPUT and not operator.is_optional(slot):
            raise TypeError(f"{operator.name_of(slot)} must be an array, not None")
    dtype, copied = tensors[0].dtype, []
    for slot, tensor in tensors.items():
        if tensor.dtype not in (dtype, "bool"):
            raise TypeError(
                f"{operator.name_of(slot)} has dtype {tensor.dtype}, "
                f"but {operator.name_of(0)} has {dtype}"
            )
        stored = tensor.unbroadcast() if 0 in tensor.strides else tensor
        if slot == OUTPUT and stored.size < tensor.size:
            raise InputError("out is a broadcast view, in which elements share their memory")
        read = stored if operator.broadcasts else tensor
        is_taken = read.is_regular and (operator.takes is None or operator.takes(tensor))
        if not is_taken or read.span * read.itemsize > backend.max_bytes:
            copied.append(slot)
            tensors[slot] = tensor.like(tensor.shape)
    output = Output(dtype, tensors.get(OUTPUT), backend.max_bytes)
    for slot, tensor in tensors.items():
        is_lazy = slot == operator.mask and slot not in copied
        output.limit(operator.name_of(slot), 0 if is_lazy else tensor.size)
    descriptor = operator.rule(output, *map(tensors.get, range(len(key.operands))), *key.options)
    if not output.tensor.size:
        descriptor = Fill(output.tensor, 0.0)
    return Described(descriptor, output.tensor, list(tensors.values()), copied)


def create(key: Key, described: Described, supply: Supply) -> Plan:
    """Compile a described call, for operands that are as the descriptor has them.

    The key's device must be the current one.
    """
    try:
        return backend_for(key.device).create(described.descriptor, described.result, supply)
    except UnsupportedError as error:
        shapes = ", ".join(str(operand.shape) for operand in key.operands[:4] if operand)
        raise UnsupportedError(f"{key.operator} on {shapes}: {error}") from None


def build(key: Key, described: Described, supply: Supply) -> Plan:
    """Return the value of a cache entry, which takes the operands as the key has them."""
    plan = create(key, described, supply)
    return _Copying(plan, described.copied, backend_for(key.device)) if described.copied else plan


def nbytes(plan: Plan) -> int:
    return plan.nbytes


class _Copying:
    """A plan for reversed, broadcast or overlapping views: it runs another on dense copies."""

    def __init__(self, plan: Plan, slots: list[int], backend: Backend) -> None:
        self.nbytes, self.packing = plan.nbytes, plan.packing
        self.implementation = plan.implementation
        self._plan = plan
        self._inputs = [slot for slot in slots if slot != OUTPUT]
        self._copies_out = OUTPUT in slots
        self._backend = backend

    def __call__(self, arrays: Sequence[Array], out: Array = None) -> Array:
        inputs = list(arrays)
        for slot in self._inputs:
            inputs[slot] = self._backend.dense_copy(inputs[slot])
        if not self._copies_out:
            return self._plan(inputs, out)
        self._backend.xp.copyto(out, self._plan(inputs))
        return out
