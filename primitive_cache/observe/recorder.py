"""Write this process's lookups to a recording."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Hashable

import psutil

from primitive_cache.observe import keys
from primitive_cache.observe.recordings import Writer
from primitive_cache.observe.session import Session, log

_FLUSH_SECONDS = 0.25
_BACKLOG = 4096

# The key, whether a kernel ran, the seconds of that or of a miss, and a new entry's size.
_Event = tuple[Hashable, bool, float | None, int | None]


class Recorder(Session):
    """Callers only queue events. A thread writes them, so an idle service's reach the disk too."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._writer: Writer | None = None
        self._forget()

    def hit(self, key: Hashable) -> None:
        self._add((key, False, None, None))

    def created(self, key: Hashable, start: float, end: float, cost: float, nbytes: int) -> None:
        self._add((key, False, cost, nbytes))

    def executed(self, key: Hashable, start: float, end: float) -> None:
        self._add((key, True, end - start, None))

    def _add(self, event: _Event) -> None:
        self._events.append(event)
        if (len(self._events) >= _BACKLOG or not self._opened) and self._lock.acquire(
            blocking=False
        ):
            try:
                self._drain()
            finally:
                self._lock.release()

    def _open(self) -> None:
        self._opened = True
        self._writer = Writer(self.path, keys.encode)
        self._writer.source("primitive-cache")
        threading.Thread(
            target=self._keep_writing, name="primitive-cache recorder", daemon=True
        ).start()

    def _keep_writing(self) -> None:
        while not self._closing.wait(_FLUSH_SECONDS):
            with self._lock:
                if self._events:
                    self._drain()

    def _drain(self) -> None:
        if not self._opened:  # A forked child starts its own file at its first lookup.
            try:
                self._open()
            except OSError as error:
                log.warning("this process is not recorded: %s", error)
        writer = self._writer
        for _ in range(len(self._events)):
            key, is_kernel, seconds, nbytes = self._events.popleft()
            if writer and is_kernel:
                writer.kernel(key, seconds or 0.0)
            elif writer:
                writer.lookup(key, seconds, nbytes)
        if writer:
            writer.flush(psutil.Process().memory_info().rss)

    def _close(self) -> None:
        self._closing.set()
        with self._lock:
            if self._writer:
                self._drain()
                self._writer.close()
                self._writer = None

    def _forget(self) -> None:
        if self._writer:
            self._writer.abandon()
        self._writer = None
        self._opened = False
        self._events: deque[_Event] = deque()
        self._lock = threading.Lock()
        self._closing = threading.Event()
