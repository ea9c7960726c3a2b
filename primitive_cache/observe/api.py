"""`record`, `profile` and `warm`, and the variables that call them. Their code loads on use."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from primitive_cache import context
from primitive_cache.cache import PrimitiveCache

if TYPE_CHECKING:
    from primitive_cache.envconfig.settings import CacheSettings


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


def _start(cache: PrimitiveCache, settings: CacheSettings) -> None:
    """Act on the variables. A file that cannot be used must not stop a service from starting."""
    if not (settings.warm or settings.record or settings.profile):
        return
    from primitive_cache.observe import profiler, recorder, warmup
    from primitive_cache.observe.session import log

    def complain(message: str) -> None:
        log.warning("PRIMITIVE_CACHE_WARM: %s", message)

    if settings.warm:
        warmup.warm(cache, warmup.matching(settings.warm), complain, complain)
    for name, kind in (("record", recorder.Recorder), ("profile", profiler.Profiler)):
        try:
            if getattr(settings, name):
                kind(getattr(settings, name)).__enter__()
        except OSError as error:
            log.warning("PRIMITIVE_CACHE_%s: %s", name.upper(), error)


context.on_configured.append(_start)
