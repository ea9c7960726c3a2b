"""Keep the OpenMP runtime under oneDNN sound, under thread limits and across `fork()`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from primitive_cache import forking

_SOFT_PAUSE = 1
_START = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


class OpenMp:
    """The runtime that oneDNN calls, which need not be the one that it was linked with.

    The loader binds oneDNN's calls to a runtime that was already loaded globally, such as Intel's
    in `LD_PRELOAD` or a wheel's renamed libgomp, and only else to its own. This looks the same way.
    If oneDNN `was_loaded` by other code, it may have come before the global one or after it. Then
    both are kept alike.
    """

    def __init__(self, libdnnl: ctypes.PyDLL, was_loaded: bool) -> None:
        loaded = ctypes.PyDLL(None)
        dll = loaded if hasattr(loaded, "omp_get_max_threads") else libdnnl
        dll.omp_set_num_threads.restype = None
        self.set_threads: Callable[[int], object] = dll.omp_set_num_threads
        #: Calls a C function with a number on each thread of a team of some size. Then comes 0.
        self.run: Callable[..., None] | None = None
        if hasattr(dll, "GOMP_parallel"):
            self.run = _START(("GOMP_parallel", dll))
        self.team_size = _team_size_reader(dll, self.run)
        #: Whether `set_threads` is free, and reaches oneDNN. LLVM's lets its workers go.
        self.may_toggle = not _is_llvm(dll)
        _guard_forks(dll, self.set_threads)
        # Of two runtimes that are LLVM's or Intel's, the second to start aborts the process.
        can_mix = not (_is_llvm(dll) and _is_llvm(libdnnl))
        if was_loaded and can_mix and _address(libdnnl) not in (None, _address(dll)):
            self.team_size, self.may_toggle = _mirrored(self.team_size, libdnnl), False
            _guard_forks(libdnnl, self.set_threads)


def _is_llvm(dll: ctypes.PyDLL) -> bool:
    return hasattr(dll, "kmp_get_library")


def _address(dll: ctypes.PyDLL) -> int | None:
    return ctypes.cast(getattr(dll, "omp_get_max_threads", None) or 0, ctypes.c_void_p).value


def _guard_forks(dll: ctypes.PyDLL, set_threads: Callable[[int], object]) -> None:
    """A child would wait forever for the forking thread's pool of workers, which it lacks."""
    if hasattr(dll, "omp_pause_resource_all"):
        pause = dll.omp_pause_resource_all
        forking.call_before(lambda: pause(_SOFT_PAUSE))
    else:  # Before OpenMP 5 the pool cannot be released, so the child must do without one.
        forking.call_in_child(lambda: set_threads(1))


def _mirrored(read: Callable[[], int], other: ctypes.PyDLL) -> Callable[[], int]:
    def team_size() -> int:
        other.omp_set_num_threads(threads := read())
        other.omp_set_dynamic(0)
        return threads

    return team_size


def _count_team(run: Callable[..., None], threads: int) -> int:
    """Start a team, and return how many threads came."""
    came: list[object] = []
    run(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(came.append), None, threads, 0)
    return len(came)


def _team_size_reader(dll: ctypes.PyDLL, run: Callable[..., None] | None) -> Callable[[], int]:
    """Return a function that gives the number of threads a kernel will get on this thread.

    oneDNN divides its work by `omp_get_max_threads()`. If the team then turns out smaller, part
    of the output stays unwritten or a barrier hangs. So the function also lowers that number to
    what OpenMP will grant, and turns dynamic teams off. Both settings are per thread.
    """
    wanted, dynamic = dll.omp_get_max_threads, dll.omp_get_dynamic
    limit: int = dll.omp_get_thread_limit() if dll.omp_get_max_active_levels() else 1

    def team_size() -> int:
        threads: int = wanted()
        if threads > limit or dynamic():
            threads = min(threads, limit)
            dll.omp_set_num_threads(threads)
            dll.omp_set_dynamic(0)
        return threads

    # LLVM's and Intel's runtimes have limits of their own, which no function tells. All callers
    # share them, so a team of one is then the only one that is certain.
    if _is_llvm(dll) and run:
        asked = team_size()
        if _count_team(run, asked) < asked:
            limit = 1
    return team_size
