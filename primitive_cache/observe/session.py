"""What the recorder and the profiler share: a file per process, and an end at exit."""

from __future__ import annotations

import atexit
import logging
import os
from abc import ABC, abstractmethod
from multiprocessing import util
from pathlib import Path

from primitive_cache import forking
from primitive_cache.caching import events

log = logging.getLogger("primitive_cache")


class Session(events.Listener, ABC):
    """Listens from `start` to `stop`. A forked child goes on only if the path has `{pid}` in it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._template = os.fspath(path)
        self._folder = Path.cwd()
        #: Whether to replace an earlier file even if there was no event.
        self.replaces_anyway = False

    @property
    def path(self) -> Path:
        return self._folder / Path(self._template.replace("{pid}", str(os.getpid()))).expanduser()

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    @abstractmethod
    def _forget(self) -> None:
        """Drop what a forked child inherited."""

    def start(self) -> None:
        for other in _sessions():
            if type(other) is not type(self) and other.path.resolve() == self.path.resolve():
                raise FileExistsError(f"{self.path} cannot hold both a recording and a profile")
        self._open()
        events.listeners.append(self)
        # multiprocessing's forked workers leave without running `atexit`.
        util.register_after_fork(self, lambda self: util.Finalize(self, self.stop, exitpriority=0))

    def stop(self) -> None:
        if self in events.listeners:
            events.listeners.remove(self)
            self._close()


def _sessions() -> list[Session]:
    return [listener for listener in events.listeners if isinstance(listener, Session)]


@atexit.register
def _stop_all() -> None:
    for session in _sessions():
        session.stop()


def _after_fork() -> None:
    for session in _sessions():
        session._forget()
        if "{pid}" not in session._template:
            events.listeners.remove(session)


forking.call_in_child(_after_fork)
