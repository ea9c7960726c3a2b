"""`record`, `profile` and `warm`. Their code loads on use."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from primitive_cache.caching import context


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write every lookup in this process to `path`, for `warm`, `advise` and `bench`."""
    from primitive_cache.observe.recorder import Recorder

    context.current()  # The environment's warm start may read this very file.
    recorder = Recorder(path)
    try:
        recorder.start()
        yield
        recorder.replaces_anyway = True
    finally:
        recorder.stop()


@contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a Chrome trace of the block to `path`, for Perfetto."""
    from primitive_cache.observe.profiler import Profiler

    context.current()  # As above.
    profiler = Profiler(path)
    try:
        profiler.start()
        yield
        profiler.replaces_anyway = True
    finally:
        profiler.stop()


def warm(path: str | os.PathLike[str]) -> int:
    """Build a recording's most valuable entries in the cache in use, and return how many.

    Nothing is evicted to make room. `{pid}` in the path matches every process's recording.
    """
    from primitive_cache.recordings import warmup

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
