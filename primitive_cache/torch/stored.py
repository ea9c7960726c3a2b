"""The one name of the adapter that pickles refer to. Neither it nor a form's name may change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Restorer = TypeVar("Restorer", bound=Callable[..., Any])
_RESTORERS: dict[str, Callable[..., Any]] = {}


def restore(form: str, *arguments: Any) -> Any:
    if form not in _RESTORERS:
        raise ValueError(f"this file holds a {form!r}, which needs a newer primitive-cache")
    return _RESTORERS[form](*arguments)


def restores(form: str) -> Callable[[Restorer], Restorer]:
    """Register the function that `restore` calls for a form."""

    def register(function: Restorer) -> Restorer:
        _RESTORERS[form] = function
        return function

    return register
