"""The `@cached` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from cachetools.keys import typedkey

from primitive_cache import context
from primitive_cache.cache import PrimitiveCache

P = ParamSpec("P")
T = TypeVar("T")


def cached(
    cache: PrimitiveCache | None = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Keep a function's results in `cache`, or else in the cache in use at each call.

    Keys include the function and the types of the arguments, so `f(1)` and `f(1.0)` differ.
    """
    if cache is not None and not isinstance(cache, PrimitiveCache):
        raise TypeError(f"write @cached(cache) or @cached(); {cache!r} is not a PrimitiveCache")

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        import inspect

        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(is_kind(function) for is_kind in kinds):
            raise TypeError(f"{function!r} returns an object that can be consumed only once")

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> T:
            key = function, typedkey(*args, **kwargs)
            target = context.current() if cache is None else cache
            return target.get_or_create(key, lambda: function(*args, **kwargs))

        return wrapper

    return decorate
