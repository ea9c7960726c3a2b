"""Cache keys as text, and the operators' keys back again."""

from __future__ import annotations

import json
from collections.abc import Hashable
from typing import Any

from primitive_cache.ops.rules import OPERATORS, Key
from primitive_cache.tensors import ITEMSIZES, numpy_dtype


def operator_of(key: Hashable) -> str | None:
    if type(key) is tuple and len(key) > 4 and type(key[0]) is str and key[0] in OPERATORS:
        return key[0]
    return None


def encode(key: Any) -> str:
    """Return an operator's key as a JSON array, and any other as its `repr`."""
    try:
        if operator_of(key):
            operands = [part and (*part[:2], part[2].name) for part in key[3:]]
            return json.dumps((*key[:3], *operands), separators=(",", ":"))
    except (TypeError, AttributeError, IndexError, ValueError):
        pass  # It only resembles ours.
    try:
        return repr(key)
    except Exception:
        return object.__repr__(key)


def decode(text: str) -> Key | None:
    """Return the operator's key that `text` stands for, if it does. Its rule validates the rest."""
    try:
        name, options, place, *operands = _tuples(json.loads(text))
        if (
            name in OPERATORS
            and type(options) is tuple
            and type(place) in (int, str)
            and len(operands) > 1
        ):
            key = (
                name,
                options,
                place,
                *(None if part is None else _operand(*part) for part in operands),
            )
            hash(key)
            return key
    except (TypeError, ValueError, ImportError, RecursionError):
        pass
    return None


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _operand(shape: Any, strides: Any, dtype: Any) -> tuple[Any, ...]:
    numbers = all(type(n) is int and abs(n) < 2**53 for n in (*shape, *strides))
    if (
        not numbers
        or len(shape) != len(strides)
        or min(shape, default=0) < 0
        or dtype not in ITEMSIZES
    ):
        raise ValueError("not an operand")
    return tuple(shape), tuple(strides), numpy_dtype(dtype)
