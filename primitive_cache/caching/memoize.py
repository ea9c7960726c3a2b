"""The `@cached` decorator."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from cachetools.keys import typedkey

from primitive_cache.caching import context
from primitive_cache.caching.cache import PrimitiveCache, store_of
from primitive_cache.caching.store import byte_count

P = ParamSpec("P")
T = TypeVar("T")

_MISSING = object()


def _stated_bytes(value: Any) -> int:
    try:
        return max(operator.index(value.nbytes), 0)
    except Exception:  # It has none, or one that is no count, as sparse and lazy arrays may.
        return 0


def cached(
    cache: PrimitiveCache | None = None, *, nbytes: int | Callable[[Any], int] | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Keep a function's results in `cache`, or else in the cache in use at each call.

    Keys include the function and the types of the arguments, so `f(1)` and `f(1.0)` differ.
    `nbytes` is a result's size, or a function of the result that gives it. By default that is
    the result's own `nbytes` attribute, or else 0.
    """
    if cache is not None and not isinstance(cache, PrimitiveCache):
        raise TypeError(f"write @cached(cache) or @cached(); {cache!r} is not a PrimitiveCache")
    given = None if cache is None else store_of(cache)
    size = _stated_bytes if nbytes is None else nbytes if callable(nbytes) else byte_count(nbytes)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        import inspect

        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(is_kind(function) for is_kind in kinds):
            raise TypeError(f"{function!r} returns an object that can be consumed only once")

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> T:
            key = function, typedkey(*args, **kwargs)
            store = given or context.current()
            value: T = store.find(key, _MISSING)
            if value is _MISSING:
                value = store.create(key, lambda: function(*args, **kwargs), size)
            return value

        return wrapper

    return decorate
