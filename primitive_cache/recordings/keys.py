"""Cache keys as text, and the operators' keys back again."""

from __future__ import annotations

import base64
import functools
import json
import zlib
from typing import Any

from primitive_cache.dispatch.rules import OPERATORS
from primitive_cache.graph.ir import OPERATOR
from primitive_cache.graph.serialize import as_tuples, graph_of, text_of
from primitive_cache.ir.dtypes import DTYPES, name_of, numpy_dtype
from primitive_cache.ir.key import Key, Operand

_LONGEST_GRAPH = 4 << 20


def encode(key: Any) -> str:
    """Return an operator's key as a JSON array, and any other as its `repr`."""
    try:
        if isinstance(key, Key):
            arrays = (
                a and (a.shape, a.strides, name_of(a.dtype)) for a in (*key.operands, key.out)
            )
            options = key.options
            if key.operator == OPERATOR:
                options = _compressed(options[0]), *options[1:]
            parts = key.operator, options, key.place, *arrays
            return json.dumps(parts, separators=(",", ":"), default=float)
        return repr(key)
    except Exception:
        return object.__repr__(key)


def decode(text: str) -> Key | None:
    """Return the operator's key that `text` stands for, if it does. Its rule validates the rest."""
    try:
        name, options, place, *arrays = as_tuples(json.loads(text))
        *operands, out = (None if array is None else _operand(*array) for array in arrays)
        if name == OPERATOR and type(place) is int:
            return _graph_key(place, *options)
        if name in OPERATORS and type(options) is tuple and type(place) in (int, str) and operands:
            key = Key(name, OPERATORS[name].options(options), place, tuple(operands), out)
            hash(key)
            return key
    except (TypeError, ValueError, ImportError, RecursionError, zlib.error):
        pass
    return None


@functools.lru_cache(256)
def _compressed(graph: str) -> str:
    return base64.b64encode(zlib.compress(graph.encode(), 9)).decode()


@functools.lru_cache(256)
def _expanded(text: str) -> str:
    data = zlib.decompressobj().decompress(base64.b64decode(text), _LONGEST_GRAPH)
    return text_of(graph_of(data.decode()).nodes)  # An older version becomes today's.


def _graph_key(place: int, graph: Any, sizes: Any, *forms: Any) -> Key:
    if type(sizes) is not tuple or not all(type(size) is int for size in sizes):
        raise ValueError("not sizes")
    for form in forms:
        if form is not None:
            _operand(*form)
    key = Key(OPERATOR, (_expanded(graph), sizes, *forms), place, ())
    hash(key)
    return key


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
