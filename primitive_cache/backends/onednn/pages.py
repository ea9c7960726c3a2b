"""Memory that is mapped from the system, in huge pages where it gives them."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
_CHUNK = 64 << 20


def mapped(nbytes: int) -> tuple[mmap.mmap, int]:
    """Return a mapping, and the address of `nbytes` in it. Untouched pages cost nothing."""
    try:
        memory = mmap.mmap(-1, nbytes + HUGE_PAGE, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot map {nbytes:,} bytes: {error}") from None
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = _start_of(memory)
    return memory, start + -start % HUGE_PAGE


def trim_heap() -> None:
    """Give the heap's free pages back. glibc keeps those that lie below anything in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _start_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def release_from(memory: mmap.mmap, address: int) -> None:
    """Give back the huge pages that begin at `address` or later. They stay mapped."""
    if (start := address + -address % HUGE_PAGE - _start_of(memory)) < len(memory):
        _release(memory, start, len(memory) - start)


def _release(memory: mmap.mmap, start: int, nbytes: int) -> None:
    with suppress(OSError):  # After `mlockall`, pages stay until the whole mapping goes.
        memory.madvise(mmap.MADV_DONTNEED, start, nbytes)


# The chunk that is being filled, and its first free byte. A thread takes it out meanwhile.
_open: deque[tuple[weakref.ref[mmap.mmap], int]] = deque(maxlen=1)


def side_by_side(nbytes: int) -> NDArray[np.uint8]:
    """Return bytes that share huge pages with earlier ones, and go back to the system when dropped.

    A product with few rows only streams its weights, and is up to a sixth faster for this.
    """
    size, memory, start = nbytes + -nbytes % mmap.PAGESIZE, None, 0
    with suppress(IndexError):
        reference, start = _open.pop()
        memory = reference()
    if memory is None or start + size > len(memory):
        memory, first = mapped(max(size, _CHUNK))
        start = first - _start_of(memory)
    _open.append((weakref.ref(memory), start + size))
    array = np.frombuffer(memory, np.uint8, nbytes, start)
    weakref.finalize(array, _release, memory, start, size).atexit = False
    return array
