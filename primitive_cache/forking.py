"""The one fork hook, and the locks that it holds across `fork()`.

A child inherits every lock as it is, without the threads that would release it. So whatever a
child may need is guarded by a lock from here, which the forking thread takes first.

These are `RLock`s, to be used in `with` blocks. No signal handler runs between taking such a lock
and entering the block, so Ctrl-C cannot leave one closed. A context manager written in Python has
no such guarantee.
"""

from __future__ import annotations

import _thread

# Hooks run before a fork in the reverse order of their making. That of `logging` must come after
# ours, since a thread may log while it holds one of our locks.
import logging  # noqa: F401
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from enum import Enum, auto


class Rank(Enum):
    """The order in which locks are taken, by a fork and by any thread that needs several."""

    CAPTURE = auto()
    GRAPH = auto()
    STARTUP = auto()
    LIBRARY = auto()
    NATIVE_CODE = auto()
    CACHE = auto()
    WEIGHTS = auto()
    ACCOUNTING = auto()


if sys.version_info[:2] == (3, 14):

    class _Lock(_thread.RLock):  # type: ignore[misc]
        """Python 3.14 does run signal handlers after an `__enter__` that is written in C."""

        def __enter__(self) -> bool:  # type: ignore[override]
            taken: list[bool] = []
            try:
                taken.extend(map(_Lock.acquire, (self,)))  # One call takes it and says so.
            except BaseException:
                if taken:
                    self.release()
                raise
            return True
else:
    _Lock = _thread.RLock

# For each rank, its locks, and one more that keeps new ones out while a fork is under way.
_ranks: dict[Rank, tuple[weakref.WeakSet[threading.RLock], threading.RLock]] = {
    rank: (weakref.WeakSet(), _Lock()) for rank in Rank
}
_before: list[Callable[[], object]] = []
_in_child: list[Callable[[], object]] = []


def new_lock(rank: Rank) -> threading.RLock:
    locks, registering = _ranks[rank]
    lock = _Lock()
    with registering:
        locks.add(lock)
    return lock


def call_before(function: Callable[[], object]) -> None:
    """Call `function` on the forking thread, once that holds every lock. It may run twice."""
    _before.append(function)


def call_in_child(function: Callable[[], object]) -> None:
    """Call `function` in the child, before the locks are released. It may run again."""
    _in_child.append(function)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.native_code = new_lock(Rank.NATIVE_CODE)
        self.held: list[threading.RLock] = []


_mine = _PerThread()


def native_code() -> threading.RLock:
    """Return the lock to hold while in native code that takes locks of its own.

    Each thread has its own, so threads never wait for each other here.
    """
    return _mine.native_code


def _in_order() -> Iterator[threading.RLock]:
    for locks, registering in _ranks.values():
        yield registering
        yield from list(locks)


def _take_all(patience: float) -> bool:
    held = _mine.held
    for lock in _in_order():
        held.append(lock)
        if not lock.acquire(timeout=patience):
            held.pop()
            return False
    return True


def _release_all() -> None:
    held = _mine.held
    while held:
        lock = held[-1]
        del held[-1]  # Unlike `pop`, this is no call, after which Ctrl-C could lose the lock.
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:  # Ctrl-C ended the wait for this one.
            pass


def _prepare() -> None:
    # A finalizer or a signal handler can ask for locks in any order. Letting go of all that are
    # held ends such a deadlock.
    patience = 1.0
    while not _take_all(patience):
        _release_all()
        patience *= 2
    for function in _before:
        function()


def _resume_child() -> None:
    try:
        for function in _in_child:
            function()
    finally:
        _release_all()


# Ctrl-C ends a hook, even before its first line, and the fork goes on. So each runs twice.
for _ in range(2 if hasattr(os, "register_at_fork") else 0):
    os.register_at_fork(before=_prepare, after_in_parent=_release_all, after_in_child=_resume_child)
