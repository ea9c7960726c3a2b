"""Cache keys as text, and the operators' keys back again."""

from __future__ import annotations

import json
from typing import Any

from primitive_cache.dispatch.rules import OPERATORS
from primitive_cache.ir.dtypes import DTYPES, name_of, numpy_dtype
from primitive_cache.ir.key import Key, Operand


def encode(key: Any) -> str:
    """Return an operator's key as a JSON array, and any other as its `repr`."""
    try:
        if isinstance(key, Key):
            arrays = (
                a and (a.shape, a.strides, name_of(a.dtype)) for a in (*key.operands, key.out)
            )
            parts = key.operator, key.options, key.place, *arrays
            return json.dumps(parts, separators=(",", ":"), default=float)
        return repr(key)
    except Exception:
        return object.__repr__(key)


def decode(text: str) -> Key | None:
    """Return the operator's key that `text` stands for, if it does. Its rule validates the rest."""
    try:
        name, options, place, *arrays = _tuples(json.loads(text))
        *operands, out = (None if array is None else _operand(*array) for array in arrays)
        if name in OPERATORS and type(options) is tuple and type(place) in (int, str) and operands:
            key = Key(name, OPERATORS[name].options(options), place, tuple(operands), out)
            hash(key)
            return key
    except (TypeError, ValueError, ImportError, RecursionError):
        pass
    return None


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _operand(shape: Any, strides: Any, dtype: Any) -> Operand:
    numbers = all(type(n) is int and abs(n) < 2**53 for n in (*shape, *strides))
    if (
        not numbers
        or len(shape) != len(strides)
        or min(shape, default=0) < 0
        or dtype not in DTYPES
    ):
        raise ValueError("not an operand")
    return Operand(tuple(shape), tuple(strides), numpy_dtype(dtype))
