"""The precisions in which a float32 layer may multiply, and which layers gain from them."""

from __future__ import annotations

from math import prod
from typing import Any

from primitive_cache.errors import InputError
from primitive_cache.ir.tensors import Dims

PRECISIONS = "float32", "bfloat16", "int8"
#: About how many times as fast as float32 each multiplies.
SPEEDS = {None: 1, "bfloat16": 2, "int8": 3}
# Rounding a row takes as long as its products for about so many outputs save.
_FEWEST_OUTPUTS = {"bfloat16": 32, "int8": 128}
_FEWEST_INPUTS = 64
_MOST_INPUTS = 1 << 16  # More products of bytes could overflow their sum.
_FEWEST_CHANNELS = 16


def read_precision(given: Any) -> str | None:
    """Return None for float32, as keys and descriptors have it."""
    if given is not None and not (isinstance(given, str) and given in PRECISIONS):
        raise InputError(f"precision must be 'float32', 'bfloat16' or 'int8', not {given!r}")
    return None if given in (None, "float32") else str(given)


def for_linear(precision: str | None, weight: Dims) -> str | None:
    """Return None if a layer would gain nothing.

    Its rows have no say in that, since a row's answer must not depend on the others.
    """
    outputs, inputs = weight
    if precision is None or outputs < _FEWEST_OUTPUTS[precision]:
        return None
    return precision if _FEWEST_INPUTS <= inputs <= _MOST_INPUTS else None


def for_filter(precision: str | None, weight: Dims, groups: int) -> str | None:
    """The same for a convolution, plain or transposed. None runs in int8."""
    is_wide = min(weight[0] // groups, weight[1]) >= _FEWEST_CHANNELS
    is_deep = prod(weight[1:]) >= _FEWEST_INPUTS
    return precision if precision == "bfloat16" and is_wide and is_deep else None
