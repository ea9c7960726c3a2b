"""Keep OpenMP and oneDNN sound under thread limits and across `fork()`."""

from __future__ import annotations

import ctypes
import os
import threading
from collections import Counter
from collections.abc import Callable


def team_size_reader(dll: ctypes.PyDLL) -> Callable[[], int]:
    """Return a function that gives the number of threads a kernel will get on this thread.

    oneDNN divides its work by `omp_get_max_threads()`. If the team then turns out smaller, part
    of the output stays unwritten or a barrier hangs. So the function also lowers that number to
    what OpenMP will grant, and turns dynamic teams off. Both settings are per thread.
    """
    if not hasattr(dll, "omp_get_max_threads"):
        return lambda: 1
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


class ForkGate:
    """Holds `fork()` back while another thread is in native code that takes locks.

    That is creation, and a primitive's first run, which may initialize oneDNN's statics. A child
    would inherit those locks closed, with nobody left to open them.
    """

    def __init__(self, dll: ctypes.CDLL) -> None:
        self._pause = getattr(dll, "omp_pause_resource_all", None)
        self._reset()
        os.register_at_fork(
            before=self._close, after_in_parent=self._open, after_in_child=self._reset
        )

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._changed:
            while self._forks and me not in self._inside:
                self._changed.wait()
            self._inside[me] += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._changed:
            self._inside -= Counter([threading.get_ident()])
            self._changed.notify_all()

    def _close(self) -> None:
        me = threading.get_ident()
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self._inside.keys() <= {me})
        if self._pause is not None:
            # The child would wait forever for this thread's pool of workers, which it lacks.
            self._pause(1)

    def _open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: Counter[int] = Counter()
        self._forks = 0
