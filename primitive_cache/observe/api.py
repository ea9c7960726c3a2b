"""`record`, `profile` and `warm`, and the variables that call them. Their code loads on use."""

from __future__ import annotations

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from primitive_cache import context
from primitive_cache.cache import PrimitiveCache
from primitive_cache.ops import dispatch

if TYPE_CHECKING:
    from primitive_cache.envconfig.settings import CacheSettings, ObserverSettings


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write every lookup in this process to `path`, for `warm`, `advise` and `bench`."""
    from primitive_cache.observe.recorder import Recorder

    context.current()  # The environment's warm start may read this very file.
    with Recorder(path):
        yield


@contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a Chrome trace of the block to `path`, for Perfetto."""
    from primitive_cache.observe.profiler import Profiler

    with Profiler(path):
        yield


def warm(path: str | os.PathLike[str]) -> int:
    """Build a recording's most valuable entries in the cache in use, and return how many.

    Nothing is evicted to make room. `{pid}` in the path matches every process's recording.
    """
    from primitive_cache.observe import warmup

    paths = warmup.matching(path)
    if not paths or not paths[0].exists():
        raise FileNotFoundError(f"there is no recording at {path}")
    problems: list[str] = []

    def refuse(message: str) -> None:
        raise ValueError(message) from None

    count = warmup.warm(context.current(), paths, problems.append, refuse)
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return count


# A file that cannot be used must not stop a service from starting, so these only log.
_log = logging.getLogger("primitive_cache")
_started = threading.Lock()  # Never released: the variables are acted on once.


def _start(cache: PrimitiveCache, settings: CacheSettings) -> None:
    """Warm the default cache, and only then record: both may name one file."""
    is_first = _started.acquire(blocking=False)
    if settings.warm:
        from primitive_cache.observe import warmup

        def complain(message: str) -> None:
            _log.warning("PRIMITIVE_CACHE_WARM: %s", message)

        warmup.warm(cache, warmup.matching(settings.warm), complain, complain)
    if is_first:
        _observe(settings)


def _start_without_default() -> None:
    """Observe a program that runs its operators on caches of its own."""
    from primitive_cache.envconfig import observer_settings

    context.current()
    if _started.acquire(blocking=False):
        _observe(observer_settings())


def _observe(settings: ObserverSettings) -> None:
    if settings.record or settings.profile:
        from primitive_cache.observe import profiler, recorder

        for name, kind in (("record", recorder.Recorder), ("profile", profiler.Profiler)):
            try:
                if path := getattr(settings, name):
                    kind(path).__enter__()
            except OSError as error:
                _log.warning("PRIMITIVE_CACHE_%s: %s", name.upper(), error)


context.on_configured.append(_start)
dispatch.on_library_loaded.append(_start_without_default)
