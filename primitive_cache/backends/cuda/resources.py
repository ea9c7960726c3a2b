"""Compiled modules and device memory. Plans that need the same one share it, and own it together.

CuPy's `RawKernel` and memory pool would keep both for good, so that eviction freed nothing.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from primitive_cache import accounting

_PER_THREAD_STREAM = 2  # This one handle stands for a different stream on every thread.
_MOST_COMPILED = 64  # Each takes up to 60 KiB, with its source.
_SMALLEST_WORKSPACE = 64 << 10
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def cupy() -> Any:
    """Return CuPy, which whoever made the arrays has imported."""
    return sys.modules["cupy"]


@functools.lru_cache(_MOST_COMPILED)
def compiled(source: str, device: int) -> bytes:
    """Recent code stays on the host, so that an evicted kernel is loaded and not compiled again."""
    compiler = cupy().cuda.compiler
    code: bytes = compiler.compile_using_nvrtc(source, ("--std=c++17",), cache_in_memory=True)[0]
    return code


class _Kernel:
    """Nothing may refer to this weakly: another thread could get it that way while it unloads."""

    def __init__(self, code: bytes) -> None:
        cuda = cupy().cuda
        self._device, module = cuda.Device(), cuda.Module()
        module.load(code)
        self.function = module.get_function("run")  # It holds the only reference to the module.

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "function") and not _exiting():
            with self._device:
                del self.function


class Module:
    """One specialization of a kernel, loaded on the current device."""

    def __init__(self, source: str) -> None:
        self.kernel = _Kernel(code := compiled(source, cupy().cuda.Device().id))
        self.charge = accounting.Charge(accounting.DEVICE, len(code))


def _allocate(nbytes: int) -> Any:
    """Return device memory, from the allocator if the user has chosen or limited one.

    Otherwise CuPy's pool is the last resort: it would keep the memory after an eviction, and
    could not release a large block while a workspace held a piece of it.
    """
    cuda, pool = cupy().cuda, cupy().get_default_memory_pool()
    if cuda.get_allocator() == pool.malloc and not pool.get_limit():
        if (memory := _from_driver(nbytes)) is None:
            pool.free_all_blocks()
            memory = _from_driver(nbytes)
        if memory is not None:
            return memory
    return cuda.alloc(nbytes)


def _from_driver(nbytes: int) -> Any:
    """Return None if the device has no room."""
    cuda = cupy().cuda
    try:
        return cuda.Memory(nbytes)
    except cuda.runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        return None


class Workspace:
    """Scratch memory for one stream. The lock keeps one call's launches together."""

    def __init__(self, nbytes: int) -> None:
        self.memory = _allocate(nbytes)
        self.lock = threading.RLock()
        self._charge = accounting.Charge(accounting.DEVICE, nbytes)


_modules: weakref.WeakValueDictionary[tuple[int, str], Module] = weakref.WeakValueDictionary()
_workspaces: weakref.WeakValueDictionary[object, Workspace] = weakref.WeakValueDictionary()


def module(source: str) -> Module:
    key = cupy().cuda.Device().id, source
    return _modules.get(key) or _modules.setdefault(key, Module(source))


def stream_key(stream: Any) -> tuple[int, int]:
    return stream.ptr, threading.get_ident() if stream.ptr == _PER_THREAD_STREAM else 0


def workspace_size(needed: int) -> int:
    """Sizes round up to a power of two, so all of a stream's are under twice its largest."""
    return needed and max(1 << (needed - 1).bit_length(), _SMALLEST_WORKSPACE)


def workspace(stream: Any, nbytes: int) -> Workspace:
    key = cupy().cuda.Device().id, stream_key(stream), nbytes
    return _workspaces.get(key) or _workspaces.setdefault(key, Workspace(nbytes))
