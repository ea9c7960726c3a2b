"""Accept arrays as users have them."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from primitive_cache.backends import lookup
from primitive_cache.backends.protocol import Backend

#: A NumPy or CuPy array, or anything with DLPack.
Array: TypeAlias = Any


def adopt(name: str, value: Any) -> Array:
    """Return `value` as a backend's own kind of array, on the same memory."""
    if type(value) is np.ndarray or lookup.device_of(value):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if hasattr(value, "mask"):
            raise TypeError(f"{name} is a masked array, and its mask would be ignored")
        return np.asarray(value)
    if not hasattr(value, "__dlpack_device__"):
        kind = type(value).__name__
        raise TypeError(f"{name} must be a NumPy or CuPy array or support DLPack, not {kind}")
    try:
        device_type = value.__dlpack_device__()[0]
        for backend in lookup.BACKENDS.values():
            if device_type in backend.dlpack_types:
                return backend.xp.from_dlpack(value)
        raise ValueError(f"no backend has its kind of device ({device_type!r})")
    except (BufferError, RuntimeError, TypeError, ValueError, ImportError) as error:
        raise TypeError(f"{name} cannot be shared through DLPack: {error}") from error


def device_of(array: Array) -> str:
    """This and the functions below take what `adopt` returns."""
    device = lookup.device_of(array)
    assert device is not None
    return device


def backend_of(array: Array) -> Backend:
    return lookup.backend_for(device_of(array))


def dense_copy(array: Array) -> Array:
    return backend_of(array).dense_copy(array)


def scalar(value: float, like: Array) -> Array:
    """Return `value` as an array without axes, of the dtype and on the device of `like`."""
    if type(like) is np.ndarray:
        return np.array(value, like.dtype)
    backend = backend_of(like)
    with backend.using(device_of(like)):
        return backend.xp.full((), value, like.dtype)
