"""A creation in progress, which other threads wait for unless that would be a deadlock."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

from primitive_cache.policies import Entry

_CHECK_SECONDS = 0.05

# The flight that each blocked thread waits for, over all caches.
_waiting: dict[int, Flight] = {}


class Flight:
    """Ends with a value, with an error, or with neither if its owner was interrupted.

    The owner ends it by setting `owner` to None. Releasing `running` then only wakes the waiters
    sooner, so nothing hangs if an interrupt prevents that.
    """

    __slots__ = ("_process", "error", "owner", "result", "running")

    def __init__(self) -> None:
        self.owner: int | None = threading.get_ident()
        self.result: tuple[Any, Entry] | None = None
        self.error: Exception | None = None
        self.running = threading.Lock()
        self.running.acquire()
        self._process = os.getpid()

    @property
    def is_under_way(self) -> bool:
        """False too in a forked child, which lacks the owner."""
        return self.owner is not None and self._process == os.getpid()

    def wait(self, key: Hashable) -> None:
        me = threading.get_ident()
        try:
            _waiting[me] = self
            # The chain of waits is read without a lock, so a cycle must be seen twice in a row.
            sightings = 2 if self.owner == me else 0
            while sightings < 2:
                if self.running.acquire(timeout=_CHECK_SECONDS):
                    self.running.release()
                if not self.is_under_way:
                    return
                sightings = sightings + 1 if _is_in_cycle(me) else 0
        finally:
            _waiting.pop(me, None)
        raise RuntimeError(f"deadlock: the factory for {key!r} needs that same key")


def _is_in_cycle(me: int) -> bool:
    stacks = sys._current_frames()
    seen: set[int | None] = set()
    thread = _awaited_by(me, stacks)
    while thread is not None and thread != me and thread not in seen:
        seen.add(thread)
        thread = _awaited_by(thread, stacks)
    return thread == me


def _awaited_by(thread: int, stacks: dict[int, FrameType]) -> int | None:
    """Return the thread that `thread` waits for, in a flight, `Thread.join` or `Future.result`."""
    if (flight := _waiting.get(thread)) is not None and flight.is_under_way:
        return flight.owner
    for joined in _receivers(stacks.get(thread), "Thread.join"):
        return joined.ident if isinstance(joined, threading.Thread) else None
    for future in _receivers(stacks.get(thread), "Future.result"):
        for worker, stack in stacks.items():
            items = _receivers(stack, "_WorkItem.run")
            if any(getattr(item, "future", None) is future for item in items):
                return worker
    return None


def _receivers(frame: FrameType | None, method: str) -> Iterator[Any]:
    """Yield the objects whose `method` is running. One with a timeout will end by itself."""
    while frame is not None:
        if frame.f_code.co_qualname == method and frame.f_locals.get("timeout") is None:
            yield frame.f_locals.get("self")
        frame = frame.f_back
