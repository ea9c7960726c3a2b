"""Keep the OpenMP runtime under oneDNN sound, under thread limits and across `fork()`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from primitive_cache import forking

_SOFT_PAUSE = 1


class OpenMp:
    """The runtime that oneDNN calls, which need not be the one that it was linked with.

    The loader binds oneDNN's calls to a runtime that was already loaded globally, such as Intel's
    in `LD_PRELOAD` or a wheel's renamed libgomp, and only else to its own. This looks the same way.
    """

    def __init__(self, libdnnl: ctypes.PyDLL) -> None:
        loaded = ctypes.PyDLL(None)
        dll = loaded if hasattr(loaded, "omp_get_max_threads") else libdnnl
        self.set_threads: Callable[[int], object] = dll.omp_set_num_threads
        self.team_size = _team_size_reader(dll)
        # A child would wait forever for the forking thread's pool of workers, which it lacks.
        if hasattr(dll, "omp_pause_resource_all"):
            pause = dll.omp_pause_resource_all
            forking.call_before(lambda: pause(_SOFT_PAUSE))
        else:  # Before OpenMP 5 the pool cannot be released, so the child must do without one.
            forking.call_in_child(lambda: self.set_threads(1))


def _team_size_reader(dll: ctypes.PyDLL) -> Callable[[], int]:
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

    return team_size
