"""How Dynamo is set while it captures for us. No other thread or later compilation sees it."""

from __future__ import annotations

import logging
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

from primitive_cache.torch import probing, reading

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
                suppress_errors=False,
                recompile_limit=most_graphs,
            )
        )
        stack.enter_context(_on_this_thread(torch._C, "_select_conv_backend", _without_guards))
        stack.enter_context(
            _on_this_thread(ShapeEnv, "_produce_dyn_sizes_from_int_tuple", _with_growing_length)
        )
        stack.enter_context(
            _on_this_thread(torch._dynamo.utils, "_get_fake_value_impl", _with_true_strides)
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
        if threading.active_count() > 1:
            # A capture ends by rewinding these, so other threads would draw their numbers twice.
            stack.enter_context(_on_this_thread(torch.random, "set_rng_state", _not_at_all))
            stack.enter_context(_on_this_thread(random, "setstate", _not_at_all))
        yield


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


def _without_guards(select: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch picks a convolution's kernel by size, and each threshold would cost a capture.

    All those on the CPU give the same layout, which is all that Dynamo asks for.
    """
    sizes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
    with sizes.suppress_guards() if sizes and x.device.type == "cpu" else ExitStack():
        return select(x, *args, **kwargs)


def _with_growing_length(
    produce: Callable[..., Any], env: Any, shape: Any, source: Any, context: Any, **options: Any
) -> Any:
    """Dynamo takes each size of 1 for a constant, so a cache of one token would cost a capture.

    A cache is (batch, heads, length, width), and lies within another object. Code that treats a
    length of 1 apart still gets its guard.
    """
    from torch._dynamo.source import TensorProperty, TensorPropertySource
    from torch.utils._sympy.numbers import int_oo

    sizes = produce(env, shape, source, context, **options)
    is_held = hasattr(getattr(source, "base", None), "base")
    if is_held and len(shape) == 4 and sizes[2] == 1 < min(shape[1], shape[3]):
        length = TensorPropertySource(source, TensorProperty.SIZE, 2)
        sizes[2] = env.create_symbol(
            1,
            length,
            context.dynamic_sizes[2],
            do_not_specialize_zero_one=True,
            symbolic_context=context,
        )
        if sizes[2].is_Symbol:
            env.constrain_symbol_range(sizes[2], 1, int_oo)
    return sizes


def _with_true_strides(compute: Callable[..., Any], node: Any, *args: Any) -> Any:
    target = node.target
    if reading.spelling(node) == "max_pool1d":
        node.target = _pooled
    try:
        value = compute(node, *args)
    finally:
        node.target = target
    probing.correct(node, value)
    return value


def _pooled(*args: Any, **kwargs: Any) -> Any:
    """`max_pool1d` would pin its input's sizes, and so cost a capture for each."""
    *given, has_indices = args if len(args) > 6 else (*args, kwargs.pop("return_indices", False))
    both = torch.nn.functional.max_pool1d_with_indices(*given, **kwargs)
    return both if has_indices else both[0]


def _not_at_all(*args: Any, **kwargs: Any) -> None:
    """Do nothing."""
