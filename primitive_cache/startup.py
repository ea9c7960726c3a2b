"""What the environment asks for, done once and in this order: default cache, warm, record, profile.

`context.current` calls this at a program's first use of the cache, one thread at a time. The
command line never does, so the variables cannot touch the files that a command reads.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from primitive_cache.caching import context
from primitive_cache.caching.store import Store

if TYPE_CHECKING:
    from primitive_cache.envconfig import FileSettings

# A file that cannot be used must not stop a service from starting, so such problems are logged.
_log = logging.getLogger("primitive_cache")
_is_under_way = False


def start(needs_default: bool) -> None:
    """A program that brings its own cache does not need the default, nor valid settings for it."""
    from primitive_cache import envconfig

    global _is_under_way
    if needs_default:
        _default()
    if context.is_started or _is_under_way:  # The latter, in a signal handler or finalizer.
        return
    try:
        _is_under_way = True
        envconfig.warn_of_unknown_variables()
        files = envconfig.file_settings()
        if files.warm:
            _warm(_default(), files.warm)
        try:
            _observe(files)  # Only now: the recording may be the file that was just read.
        finally:
            context.is_started = True
    finally:
        _is_under_way = False


def _default() -> Store:
    from primitive_cache import envconfig

    if context.default is None:
        store = Store(**envconfig.cache_settings().arguments)
        context.default = context.default or store  # `set_default` may have come between.
    return context.default


def _warm(store: Store, path: str) -> None:
    from primitive_cache.recordings import warmup

    def complain(message: str) -> None:
        _log.warning("PRIMITIVE_CACHE_WARM: %s", message)

    warmup.warm(store, warmup.matching(path), complain, complain)


def _observe(files: FileSettings) -> None:
    if not (files.record or files.profile):
        return
    from primitive_cache.observe.profiler import Profiler
    from primitive_cache.observe.recorder import Recorder
    from primitive_cache.recordings import warmup

    if files.profile and files.warm:
        target = Profiler(files.profile).path.resolve()
        if any(path.resolve() == target for path in warmup.matching(files.warm)):
            _log.warning("PRIMITIVE_CACHE_PROFILE: it would replace the recording %s", target)
            files.profile = None

    for name, kind, path in (
        ("RECORD", Recorder, files.record),
        ("PROFILE", Profiler, files.profile),
    ):
        try:
            if path:
                kind(path).start()
        except OSError as error:
            _log.warning("PRIMITIVE_CACHE_%s: %s", name, error)
