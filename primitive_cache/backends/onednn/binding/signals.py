"""Keep signal handlers off the stack of a thread that runs oneDNN's GEMM.

Before 3.12, that kernel points the stack at the start of a block of the heap. A handler's frame, as
for Ctrl-C, then overwrites what lies before the block. So a calling thread gets a second stack,
which Python's handlers use if there is one, and OpenMP's workers leave signals to other threads.
"""

from __future__ import annotations

import ctypes
import signal
import sys
import threading
from collections.abc import Callable

from primitive_cache import forking
from primitive_cache.backends.onednn.binding.openmp import OpenMp

_MENDED_IN = 3, 12
_STACK_BYTES, _DISABLED, _SET_BYTES = 256 << 10, 2, 128
_FAULTS = "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS", "SIGABRT"


class _Stack(ctypes.Structure):
    _fields_ = ("start", ctypes.c_void_p), ("flags", ctypes.c_int), ("nbytes", ctypes.c_size_t)


class _SecondStack:
    """That of the thread that makes this object, unless it has one."""

    _start = None

    def __init__(self, libc: ctypes.PyDLL) -> None:
        self._libc = libc
        if self._current().flags == _DISABLED:
            self._start = libc.malloc(ctypes.c_size_t(_STACK_BYTES))
            if not self._start:
                raise MemoryError("there is no room for a thread's signal stack")
            libc.sigaltstack(ctypes.byref(_Stack(self._start, 0, _STACK_BYTES)), None)

    def _current(self) -> _Stack:
        self._libc.sigaltstack(None, ctypes.byref(stack := _Stack()))
        return stack

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """After a fork or at exit, another thread runs this, and must leave the memory alone."""
        if self._start and not _exiting() and self._current().start == self._start:
            self._libc.sigaltstack(ctypes.byref(_Stack(None, _DISABLED, 0)), None)
            self._libc.free(ctypes.c_void_p(self._start))


class _Thread(threading.local):
    stack: _SecondStack | None = None
    #: The size of its team, when that was last prepared.
    team = 0


def _deafen_workers(libc: ctypes.PyDLL, run: Callable[..., None], threads: int) -> None:
    """`sigblock` fits as a task, since it takes one number. This thread runs it too."""
    faults = {getattr(signal, name) for name in _FAULTS}
    mask = sum(1 << (number - 1) for number in range(1, 32) if number not in faults)
    own = ctypes.create_string_buffer(_SET_BYTES)
    libc.pthread_sigmask(signal.SIG_BLOCK, None, own)
    restoring = int(signal.SIG_SETMASK), own, None
    try:
        run(libc.sigblock, mask, threads, 0)
    finally:  # `signal`'s own function is Python, in which Ctrl-C could come first.
        libc.pthread_sigmask(*restoring)


def guarded(
    team_size: Callable[[], int], openmp: OpenMp | None, version: tuple[int, ...]
) -> Callable[[], int]:
    """Return a `team_size` that also prepares its thread. Each call of an operator asks for it."""
    if version >= _MENDED_IN or sys.platform != "linux":
        return team_size
    libc, thread = ctypes.PyDLL(None), _Thread()
    libc.malloc.restype = ctypes.c_void_p
    forking.call_before(lambda: setattr(thread, "team", 0))  # A fork ends the workers.

    def prepared() -> int:
        if (threads := team_size()) != thread.team:
            thread.stack = thread.stack or _SecondStack(libc)
            if openmp and openmp.run and threads > 1:
                _deafen_workers(libc, openmp.run, threads)
            thread.team = threads
        return threads

    return prepared
