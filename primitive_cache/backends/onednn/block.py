"""A thread's memory for the intermediate results of graphs, and arrays over raw addresses."""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache import accounting, limits
from primitive_cache.backends.onednn import pages
from primitive_cache.ir.dtypes import numpy_dtype
from primitive_cache.ir.tensors import Tensor

_ALWAYS_KEPT = 32 << 20
_REQUESTS_REMEMBERED = 32
_LEAST_SHARE = 1 / 8  # Of a mapping that is kept, since untouched pages count towards some limits.

# One buffer over all addresses makes an array five times as fast as one made for each.
_FIRST = mmap.PAGESIZE
_EVERYTHING = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(_FIRST))


def array_at(addresses: Sequence[int], tensor: Tensor) -> NDArray[Any]:
    """Return a view of memory that the caller keeps alive."""
    dtype = numpy_dtype(tensor.dtype)
    size = dtype.itemsize
    start = addresses[tensor.slot] + tensor.offset * size - _FIRST
    return np.ndarray(tensor.shape, dtype, _EVERYTHING, start, [s * size for s in tensor.strides])


def bytes_at(addresses: NDArray[np.int64]) -> bytes:
    """Return the byte at each address."""
    return np.frombuffer(_EVERYTHING, np.uint8).take(addresses - _FIRST).tobytes()


class Block(threading.local):
    """Mapped from the system, so that no part of the heap is pinned, and dropping it frees it."""

    def __init__(self) -> None:
        self.is_in_use = False
        self._needs: deque[int] = deque([0, 0], _REQUESTS_REMEMBERED)
        self._need = 0
        self._drop()

    def _drop(self) -> None:
        self._used = self._address = 0
        self._memory: mmap.mmap | None = None
        self._charge: accounting.Charge | None = None

    def reserve(self, nbytes: int) -> int:
        """Return the address of `nbytes`. The contents are what the last plan left there."""
        if nbytes > self._need:
            self._need = nbytes
        if nbytes > self._used:
            limits.require(nbytes - self._used, "a plan's intermediate results")
            if self._memory is None or nbytes + pages.HUGE_PAGE > len(self._memory):
                self._drop()
                self._memory, self._address = pages.mapped(2 * nbytes)
            self._count(nbytes)
        return self._address

    def _count(self, nbytes: int) -> None:
        self._charge = None
        self._charge = accounting.Charge(accounting.SCRATCH, nbytes)
        self._used = nbytes

    def end_request(self) -> None:
        """Of a large block, keep only what two recent requests needed."""
        self._needs.append(self._need)
        self._need = 0
        if self._used > _ALWAYS_KEPT and not self.is_in_use:
            try:
                self.is_in_use = True  # A signal handler may run a model meanwhile.
                self._shrink(sorted(self._needs)[-2])
            finally:
                self.is_in_use = False

    def _shrink(self, nbytes: int) -> None:
        if self._memory is None or nbytes < len(self._memory) * _LEAST_SHARE:
            self._drop()
        elif nbytes < self._used:
            self._count(nbytes)
            pages.release_from(self._memory, self._address + nbytes)


_shared: weakref.WeakValueDictionary[None, Block] = weakref.WeakValueDictionary()


def shared_block() -> Block:
    """Each schedule holds this. So all threads' memory goes with the last one."""
    return _shared.get(None) or _shared.setdefault(None, Block())


def end_request() -> None:
    if block := _shared.get(None):
        block.end_request()
