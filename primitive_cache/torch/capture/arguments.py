"""Give a call's arguments one form, so that keywords and positions share a graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

CONSTANTS = type(None), bool, int, float, str
# Their decorators treat a tensor alike in either form. Another might not.
_PLAIN_DECORATORS = "torch.", "transformers."


@functools.lru_cache(256)
def _names(code: CodeType) -> tuple[str, ...]:
    """Return the parameters after `self` that may come in either way."""
    is_plain = code.co_posonlyargcount <= 1 and not code.co_flags & inspect.CO_VARARGS
    return code.co_varnames[1 : code.co_argcount] if is_plain else ()


def by_keyword(forward: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return the named ones as keywords, in the order of their parameters."""
    inner: Any = forward
    while type(inner) is FunctionType and hasattr(inner, "__wrapped__"):
        is_known = inner.__globals__.get("__name__", "").startswith(_PLAIN_DECORATORS)
        if not is_known or not all(x is None or type(x) is Tensor for x in args):
            return args, kwargs
        inner = inner.__wrapped__
    names = _names(inner.__code__) if type(inner) is FunctionType else ()
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or not given.keys().isdisjoint(kwargs):
        return args, kwargs
    if kwargs:
        given |= {name: kwargs[name] for name in names if name in kwargs} | kwargs
    return (), given


def kind_of(args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Return what tells kinds of call apart at a glance: names, types, ranks and flags."""
    return tuple(
        (key, type(x), x.ndim if type(x) is Tensor else x is True)
        for key, x in (*enumerate(args), *kwargs.items())
    )
