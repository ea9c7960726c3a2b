"""NumPy's views of the memory that kernels are given by its address."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache.ir.dtypes import numpy_dtype
from primitive_cache.ir.tensors import Tensor

# One buffer over all addresses makes an array five times as fast as one made for each.
_FIRST = mmap.PAGESIZE
_EVERYTHING = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(_FIRST))


def array_at(addresses: Sequence[int], tensor: Tensor) -> NDArray[Any]:
    """Return a view of memory that the caller keeps alive."""
    dtype = numpy_dtype(tensor.dtype)
    size = dtype.itemsize
    start = addresses[tensor.slot] + tensor.offset * size - _FIRST
    return np.ndarray(tensor.shape, dtype, _EVERYTHING, start, [s * size for s in tensor.strides])
