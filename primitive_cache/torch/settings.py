"""How Dynamo is set while it captures for us. No other thread or later compilation sees that."""

from __future__ import annotations

import gc
import logging
import random
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

from primitive_cache.torch import corrections

_LOUD = "torch._subclasses.fake_tensor", "torch._dynamo.convert_frame", "torch._guards"


@contextmanager
def for_capture(most_graphs: int) -> Iterator[None]:
    import torch._dynamo
    import torch.fx.experimental._config as shapes
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with ExitStack() as stack:
        # Sizes that happen to be equal, as in a square image, need not stay so.
        stack.enter_context(shapes.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        stack.enter_context(
            torch._dynamo.config.patch(
                skip_nnmodule_hook_guards=False,
                skip_tensor_guards_with_matching_dict_tags=False,
                invalidate_compile_context_weakrefs=True,
                record_runtime_overhead=False,
                specialize_float=True,
                use_numpy_random_stream=True,
                suppress_errors=False,
                recompile_limit=most_graphs,
            )
        )
        stack.enter_context(
            _on_this_thread(torch._C, "_select_conv_backend", corrections.without_guards)
        )
        stack.enter_context(
            _on_this_thread(
                ShapeEnv, "_produce_dyn_sizes_from_int_tuple", corrections.with_growing_length
            )
        )
        stack.enter_context(
            _on_this_thread(
                torch._dynamo.utils, "_get_fake_value_impl", corrections.corrected_example
            )
        )
        # This would make `is_compiling()` true in every thread. Traced code sees it true anyway.
        stack.enter_context(
            _on_this_thread(torch.compiler, "_compile_session_context", nullcontext)
        )
        # Each call would ask each weight whether the user has marked one of its sizes as dynamic.
        manager = torch._C._dynamo.guards.GuardManager
        stack.enter_context(_on_this_thread(manager, "add_dimension_marking_guard", _not_at_all))
        stack.enter_context(_quietly())
        stack.enter_context(_on_this_thread(torch._dynamo.utils, "warn_once", _not_at_all))
        if gc.isenabled():  # In all threads. Collections would take a twelfth of the time.
            stack.callback(gc.enable)
            gc.disable()
        if threading.active_count() > 1:
            # A capture ends by rewinding these, so other threads would draw their numbers twice.
            stack.enter_context(_on_this_thread(torch.random, "set_rng_state", _not_at_all))
            stack.enter_context(_on_this_thread(random, "setstate", _not_at_all))
        yield


def without_warnings() -> AbstractContextManager[Any]:
    """Unlike `catch_warnings`, this leaves other threads alone."""
    return _on_this_thread(warnings, "_showwarnmsg", _not_at_all)


@contextmanager
def _quietly() -> Iterator[None]:
    """These log a traceback for a failure that we answer by running the original."""
    loggers, owner = list(map(logging.getLogger, _LOUD)), threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != owner or record.levelno < logging.WARNING

    with ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(is_shown)
            stack.callback(logger.removeFilter, is_shown)
        yield


def _on_this_thread(
    home: Any, name: str, instead: Callable[..., Any]
) -> AbstractContextManager[Any]:
    original, owner = getattr(home, name), threading.get_ident()

    def chosen(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == owner and torch._guards.CompileContext.try_get():
            return instead(original, *args, **kwargs)
        return original(*args, **kwargs)

    return mock.patch.object(home, name, chosen)


def _not_at_all(*args: Any, **kwargs: Any) -> None:
    """Do nothing."""
