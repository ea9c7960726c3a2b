"""How Dynamo is set while it captures for us. No other thread or later compilation sees that."""

from __future__ import annotations

import gc
import logging
import random
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from primitive_cache.torch.capture import corrections
from primitive_cache.torch.capture.private_api import Dynamo, Patch

# These log a traceback for a failure that we answer by running the original.
_LOUD = "torch._subclasses.fake_tensor", "torch._dynamo.convert_frame", "torch._guards"
# Dynamo warns that it skips a function's cache. `corrections` refuses where that could matter.
_CACHE_WARNING = "ignore", re.compile("Dynamo detected a call to a `functools"), Warning, None, 0


@contextmanager
def for_capture(
    dynamo: Dynamo, *callbacks: tuple[Patch | None, Callable[..., Any]]
) -> Iterator[None]:
    """`callbacks` are the patches that belong to one capture."""
    with ExitStack() as stack:
        stack.enter_context(configured(dynamo))
        for place, instead in (*callbacks, *_patches(dynamo)):
            if place:  # Otherwise this version of PyTorch does not need it.
                stack.enter_context(_on_this_thread(place[0], place[1], instead))
        stack.enter_context(without_collections())
        yield


@contextmanager
def configured(dynamo: Dynamo) -> Iterator[None]:
    with ExitStack() as stack:
        for config, values in dynamo.settings:
            stack.enter_context(config.patch(**values))
        stack.enter_context(_quietly())
        yield


@contextmanager
def without_collections() -> Iterator[None]:
    """They would take a twelfth of a capture's time."""
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def _patches(dynamo: Dynamo) -> Iterator[tuple[Any, Any]]:
    """Yield each function's place, and what is called instead, with the function as an argument."""
    yield dynamo.select_convolution, corrections.without_guards
    yield dynamo.mark_compiling, nullcontext  # Traced code sees `is_compiling()` true anyway.
    if threading.active_count() > 1:
        # A capture ends by rewinding these, so other threads would draw their numbers twice.
        yield (torch.random, "set_rng_state"), _not_at_all
        yield (random, "setstate"), _not_at_all


def without_warnings() -> AbstractContextManager[None]:
    """Unlike `catch_warnings`, this leaves other threads alone."""
    return _on_this_thread(warnings, "showwarning", _not_at_all)


@contextmanager
def _quietly() -> Iterator[None]:
    owner = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != owner or record.levelno < logging.WARNING

    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOUD):
            logger.addFilter(is_shown)
            stack.callback(logger.removeFilter, is_shown)
        # `catch_warnings` would undo the filters that other threads add meanwhile.
        filters: Any = warnings.filters
        filters.insert(0, _CACHE_WARNING)
        stack.callback(_discard, filters, _CACHE_WARNING)
        yield


def _discard(filters: list[Any], entry: Any) -> None:
    with suppress(ValueError):  # `resetwarnings` may have come between.
        filters.remove(entry)


@contextmanager
def _on_this_thread(home: Any, name: str, instead: Callable[..., Any]) -> Iterator[None]:
    original, owners = getattr(home, name), [threading.get_ident()]

    def chosen(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in owners:
            return instead(original, *args, **kwargs)
        return original(*args, **kwargs)

    try:
        setattr(home, name, chosen)
        yield
    finally:
        owners.clear()  # A module that was imported meanwhile may have kept `chosen`.
        setattr(home, name, original)


def _not_at_all(*args: Any, **kwargs: Any) -> None:
    """Do nothing."""
