"""Write this process's lookups to a recording."""

from __future__ import annotations

import _thread
import os
import threading
import time
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from queue import Empty, SimpleQueue

import psutil

from primitive_cache.caching.events import Bounds
from primitive_cache.observe.session import Session, log
from primitive_cache.recordings import keys
from primitive_cache.recordings.jsonl import SOURCE
from primitive_cache.recordings.writer import Writer

_FLUSH_SECONDS = 0.25
_BACKLOG = 4096
_MOST_CACHES = 8

# The key, whether a kernel ran, the seconds of that or of a miss, and a new entry's size.
_Event = tuple[Hashable, bool, float | None, int | None]


class Recorder(Session):
    """Callers only queue events, and a thread of its own writes them.

    So an idle service's events reach the disk too, and Ctrl-C cannot tear a batch.
    """

    _has_thread: bool
    _is_over: bool
    _is_closed: bool

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._writer: Writer | None = None
        self._forget()

    def hit(self, key: Hashable) -> None:
        self._add((key, False, None, None))

    def created(
        self, key: Hashable, start: float, end: float, cost: float, nbytes: int, bounds: Bounds
    ) -> None:
        self._bounds[bounds.setting] = bounds
        self._add((key, False, cost, nbytes))

    def executed(self, key: Hashable, start: float, end: float) -> None:
        self._add((key, True, end - start, None))

    def _add(self, event: _Event) -> None:
        self._events.append(event)
        if not self._has_thread:  # A forked child starts its own file at its first lookup.
            self._start_thread()
        elif len(self._events) >= _BACKLOG:
            self._wake.put(None)
            time.sleep(0.001)  # Let the thread catch up, so that the queue stays short.

    def _open(self) -> None:
        self._writer = Writer(self.path, SOURCE, keys.encode)
        self._start_thread()

    def _start_thread(self) -> None:
        # One call with no Python in it: `Thread.start` could be interrupted half-way.
        with self._starting, suppress(RuntimeError):  # At exit, no thread can be started.
            if not self._has_thread:
                self._has_thread = True
                _thread.start_new_thread(self._keep_writing, ())

    def _keep_writing(self) -> None:
        while not self._is_closed:
            with self._writing:
                self._drain()
            with suppress(Empty):
                self._wake.get(timeout=_FLUSH_SECONDS)

    def _drain(self) -> None:
        if self._events and self._writer is None and not self._is_over:
            try:
                self._writer = Writer(self.path, SOURCE, keys.encode)
            except OSError as error:
                self._fail(error)
        writer = self._writer
        if writer is None or self._is_over:
            self._events.clear()
            self._bounds.clear()
        elif self._events:
            if bounds := [self._bounds.pop(setting) for setting in list(self._bounds)]:
                writer.note(caches=bounds[:_MOST_CACHES])
            for _ in range(len(self._events)):
                key, is_kernel, seconds, nbytes = self._events.popleft()
                if is_kernel:
                    writer.kernel(key, seconds or 0.0)
                else:
                    writer.lookup(key, seconds, nbytes)
            writer.flush(psutil.Process().memory_info().rss)
            self._fail(writer.failure)

    def _fail(self, error: OSError | None) -> None:
        if error and not self._is_over:
            self._is_over = True
            log.warning("recording to %s stopped: %s", self.path, error)

    def _close(self) -> None:
        self._is_closed = True
        self._wake.put(None)
        with self._writing:
            try:
                self._drain()
                if writer := self._writer:
                    if writer.is_untouched and self.replaces_anyway:
                        writer.start_over()
                    writer.close()
                    self._fail(writer.failure)
            finally:
                self._is_over = True  # So that a late event opens no file.
                if self._writer:
                    self._writer.abandon()

    def _forget(self) -> None:
        if self._writer:
            self._writer.abandon()
        self._writer = None
        self._has_thread = self._is_over = self._is_closed = False
        self._events: deque[_Event] = deque()
        self._bounds: dict[Hashable, Bounds] = {}
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._starting: threading.RLock = threading.RLock()
        self._writing: threading.Lock = threading.Lock()
