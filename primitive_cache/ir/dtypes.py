"""The one table of dtypes. Each backend says which of these it computes in."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

import numpy as np


class DType(NamedTuple):
    itemsize: int
    #: Its name in oneDNN's C API and logs.
    short_name: str
    #: The module that gives NumPy this type.
    module: str = "numpy"
    is_float: bool = True


DTYPES = {
    "float32": DType(4, "f32"),
    "bfloat16": DType(2, "bf16", "ml_dtypes"),
    "float16": DType(2, "f16"),
    "int32": DType(4, "s32", is_float=False),  # For tables of indices. No operator takes it.
    "int64": DType(8, "s64", is_float=False),  # For the indices of a graph's embeddings.
    "bool": DType(1, "u8", is_float=False),  # For masks.
    "int8": DType(1, "s8", is_float=False),  # For weights within a plan.
    "uint8": DType(1, "u8", is_float=False),  # For the rows that those multiply.
}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module(DTYPES[name].module), name))
    return dtype


@functools.lru_cache(32)
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works this out anew each time.
