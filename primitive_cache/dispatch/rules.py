"""The table of operators. An operator's rule validates a call, and says what to compute."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from primitive_cache.errors import InputError
from primitive_cache.ir.descriptors import Descriptor
from primitive_cache.ir.dtypes import DTYPES
from primitive_cache.ir.tensors import OUTPUT, Dims, Tensor, dense_strides

Rule = TypeVar("Rule", bound=Callable[..., Descriptor])


class Operator(NamedTuple):
    rule: Callable[..., Descriptor]
    #: A name that ends in "?" may be None. One that ends in "[]" stands for any number of arrays.
    operands: tuple[str, ...]
    #: The named tuple of its options, where code besides the rule reads them.
    options_type: Callable[..., tuple[Any, ...]] | None = None
    #: Whether it reads each element only to write the same one, so that `out` may be an operand.
    in_place: bool = False
    #: Whether its rule takes operands with strides of 0.
    broadcasts: bool = False
    #: The slot of the operand that may be boolean.
    mask: int | None = None
    #: Whether it takes an operand or `out` as it lies. Any other is copied.
    takes: Callable[[Tensor], bool] | None = None

    def name_of(self, slot: int) -> str:
        if slot == OUTPUT:
            return "out"
        first = self.operands[0]
        return f"{first[:-1]}{slot}]" if first.endswith("[]") else self.operands[slot].rstrip("?")

    def is_optional(self, slot: int) -> bool:
        return slot < len(self.operands) and self.operands[slot].endswith("?")

    def may_write(
        self, out: Any, arrays: Iterable[Any], overlap: Callable[[Any, Any], bool]
    ) -> bool:
        """Whether a kernel that reads `arrays` may write straight to `out`."""
        return not any(
            array is not None and not (self.in_place and array is out) and overlap(array, out)
            for array in arrays
        )

    def options(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the options as a key holds them, with any that a recording left out."""
        return given if self.options_type is None else self.options_type(*given)


OPERATORS: dict[str, Operator] = {}


def rule(
    name: str,
    *operands: str,
    options: Callable[..., tuple[Any, ...]] | None = None,
    in_place: bool = False,
    broadcasts: bool = False,
    mask: int | None = None,
    takes: Callable[[Tensor], bool] | None = None,
) -> Callable[[Rule], Rule]:
    """Register `function(output, *tensors, *options)`, which validates a call and describes it."""

    def register(function: Rule) -> Rule:
        OPERATORS[name] = Operator(function, operands, options, in_place, broadcasts, mask, takes)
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
            raise InputError(f"out must have shape {shape}, not {self._given.shape}")
        fresh = Tensor(shape, dense_strides(shape, order), self._dtype, OUTPUT)
        self.limit("the result", fresh.size)
        self.tensor = self._given or fresh
        return self.tensor

    def limit(self, what: str, elements: int) -> None:
        if (nbytes := elements * DTYPES[self._dtype].itemsize) > self._max_bytes:
            raise InputError(
                f"{what} takes {nbytes:,} bytes, above the limit of {self._max_bytes:,} per array: "
                "split the work into parts"
            )
