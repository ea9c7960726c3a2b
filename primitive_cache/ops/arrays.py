"""Accept arrays as users have them."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import numpy as np

#: A NumPy or CuPy array, or anything with DLPack.
Array: TypeAlias = Any

_DLPACK_CPU = (1, 3)  # Ordinary and page-locked host memory.


def is_cupy(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def namespace(array: Array) -> Any:
    return sys.modules["cupy"] if is_cupy(array) else np


def device_of(array: Array) -> str:
    return f"cuda:{array.device.id}" if is_cupy(array) else "cpu"


def adopt(name: str, value: object) -> Array:
    """Return `value` as a plain NumPy or CuPy array on the same memory."""
    if type(value) is np.ndarray or is_cupy(value):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask"):
            raise TypeError(f"{name} is a masked array, and its mask would be ignored")
        return np.asarray(value)
    if not hasattr(value, "__dlpack_device__"):
        kind = type(value).__name__
        raise TypeError(f"{name} must be a NumPy or CuPy array or support DLPack, not {kind}")
    try:
        if value.__dlpack_device__()[0] in _DLPACK_CPU:
            return np.from_dlpack(value)  # type: ignore[arg-type]
        import cupy

        return cupy.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError, ImportError) as error:
        raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error


def dense_copy(array: Array) -> Array:
    """Return a row-major, aligned copy in the machine's byte order."""
    if is_cupy(array):
        with array.device:
            return array.copy(order="C")
    return np.array(array, array.dtype.newbyteorder("="), order="C")
