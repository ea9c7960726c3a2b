"""From a key to a descriptor: the table of operators, and the checks that all of them share.

A key is `(operator, options, place, *operands, out)`. `place` is the thread count on the CPU and
"cuda:N" on a GPU. An operand is `(shape, strides in bytes, dtype)` or None. Recordings store
keys, so an operator's name and the order of its options and operands must not change.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from primitive_cache.backends import Plan
from primitive_cache.descriptors import Descriptor, Fill, UnsupportedError
from primitive_cache.tensors import ITEMSIZES, OUTPUT, Dims, Tensor, dense_strides

Key = tuple[Any, ...]
Rule = TypeVar("Rule", bound=Callable[..., Descriptor])


class Operator(NamedTuple):
    rule: Callable[..., Descriptor]
    #: A name that ends in "?" may be None. One that ends in "[]" stands for any number of arrays.
    operands: tuple[str, ...]

    def name_of(self, slot: int) -> str:
        first = self.operands[0]
        return f"{first[:-1]}{slot}]" if first.endswith("[]") else self.operands[slot].rstrip("?")

    def is_optional(self, slot: int) -> bool:
        return slot < len(self.operands) and self.operands[slot].endswith("?")


OPERATORS: dict[str, Operator] = {}


def rule(name: str, *operands: str) -> Callable[[Rule], Rule]:
    """Register `function(output, *tensors, *options)`, which validates a call and describes it."""

    def register(function: Rule) -> Rule:
        OPERATORS[name] = Operator(function, operands)
        return function

    return register


class Output:
    """A rule calls this once, with the result's shape and its preferred order of axes."""

    def __init__(self, dtype: str, given: Tensor | None, max_bytes: int) -> None:
        self._dtype = dtype
        self._given = given
        self._max_bytes = max_bytes

    def __call__(self, shape: Dims, order: Iterable[int] | None = None) -> Tensor:
        if self._given is not None and self._given.shape != shape:
            raise ValueError(f"out must have shape {shape}, not {self._given.shape}")
        fresh = Tensor(shape, dense_strides(shape, order), self._dtype, OUTPUT)
        self.limit("the result", fresh.size)
        self.tensor = self._given or fresh
        return self.tensor

    def limit(self, what: str, elements: int) -> None:
        if (nbytes := elements * ITEMSIZES[self._dtype]) > self._max_bytes:
            raise ValueError(
                f"{what} takes {nbytes:,} bytes, above the limit of {self._max_bytes:,} per array: "
                "split the work into parts"
            )


@functools.lru_cache(32)
def _name_of(dtype: Any) -> str:
    return str(dtype.name)  # NumPy works this out anew each time.


@functools.lru_cache(32)
def backend_for(place: int | str) -> ModuleType:
    if isinstance(place, str):
        from primitive_cache.backends.cuda import builder as cuda

        return cuda
    from primitive_cache.backends.onednn import builder as onednn

    return onednn


def check_dtype(name: str, dtype: Any, place: int | str) -> str:
    """Return the name of a dtype that the device computes in."""
    text = _name_of(dtype)
    allowed = backend_for(place).dtypes()
    if text not in allowed:
        device = "CUDA" if isinstance(place, str) else "this CPU"
        raise TypeError(
            f"{name} has dtype {text}, but the operators take {' or '.join(allowed)} on {device}. "
            "Nothing is cast silently: convert it with .astype('float32')"
        )
    return text


def tensor_of(name: str, operand: Any, slot: int, place: int | str) -> Tensor:
    shape, strides, dtype = operand
    text = check_dtype(name, dtype, place)
    size = dtype.itemsize
    return Tensor(tuple(shape), tuple(stride // size for stride in strides), text, slot)


class Described(NamedTuple):
    descriptor: Descriptor
    result: Tensor
    #: The slots whose strides no kernel takes. The call must be repeated on copies of those.
    irregular: list[int]


def describe(key: Key) -> Described:
    name, options, place, *operands, out = key
    operator = OPERATORS[name]
    max_bytes = backend_for(place).MAX_BYTES
    tensors: list[Tensor | None] = []
    named: dict[str, Tensor] = {}
    for slot, operand in (*enumerate(operands), (OUTPUT, out)):
        label = "out" if slot == OUTPUT else operator.name_of(slot)
        if operand is None and slot != OUTPUT and not operator.is_optional(slot):
            raise TypeError(f"{label} must be an array, not None")
        tensors.append(operand and named.setdefault(label, tensor_of(label, operand, slot, place)))
    first_label, first = next(iter(named.items()))
    output = Output(first.dtype, tensors.pop(), max_bytes)
    irregular = []
    for label, tensor in named.items():
        if tensor.dtype != first.dtype:
            raise TypeError(
                f"{label} has dtype {tensor.dtype}, but {first_label} has {first.dtype}"
            )
        output.limit(label, tensor.size)
        if not tensor.is_regular or tensor.span * tensor.itemsize > max_bytes:
            irregular.append(tensor.slot)
    descriptor = operator.rule(output, *tensors, *options)
    if not output.tensor.size:
        descriptor = Fill(output.tensor, 0.0)
    return Described(descriptor, output.tensor, irregular)


def create(key: Key, described: Described) -> Plan:
    """Compile a key's plan. On a GPU, its device must be the current one."""
    try:
        plan: Plan = backend_for(key[2]).create(described.descriptor, described.result)
    except UnsupportedError as error:
        shapes = ", ".join(str(operand[0]) for operand in key[3:7] if operand)
        raise UnsupportedError(f"{key[0]} on {shapes}: {error}") from None
    return plan
