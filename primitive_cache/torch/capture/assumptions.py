"""What a graph assumes, though Dynamo has no guard for it."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import itertools
import math
import os
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from types import CodeType, ModuleType
from typing import Any

from torch import Tensor, nn

from primitive_cache.torch.capture.guards import GIVEN
from primitive_cache.torch.stand_in import StandIn

_ENVIRONMENT = {"environ", "environb", "getenv", "getenvb"}
_READ_VARIABLE = type(os.environ).__getitem__.__code__
_MODULES_OWN = tuple(vars(nn.Module()))  # Dynamo guards what it looks up in those dicts.
_SHORTEST_PART = 3  # Of a key that the code may have put together.


class StaleError(Exception):
    """A graph's assumptions no longer hold. The message says which."""


@functools.lru_cache(4096)
def handlers(code: CodeType) -> set[str]:
    """Return whether a function has an `except` that is "bare", or "named" as `suppress` is."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    kinds = {"bare"} if ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names) else set()
    is_named = "suppress" in code.co_names or any(name.startswith("CHECK_E") for name in names)
    return kinds | {"named"} if is_named else kinds


def _may_have_caught(error: type, entries: Sequence[Any], code: Sequence[CodeType]) -> bool:
    """Dynamo guards a class that an `except` names once an exception has come there."""
    values = [v for e in entries for v in (e.value if type(e.value) is tuple else (e.value,))]
    is_named = any(isinstance(value, type) and value in error.__mro__ for value in values)
    return is_named or any("bare" in handlers(each) for each in code)


def _form(value: Any) -> Any:
    """Return the sign of a zero, a tuple's text, a mapping's keys, or an object's attributes."""
    if isinstance(value, float):
        return math.copysign(1, value)
    if isinstance(value, tuple):
        return repr(value)
    return list(value if isinstance(value, dict) else vars(value))


def _unguarded_forms(entries: Sequence[Any], code: Sequence[CodeType]) -> Iterable[str]:
    """Yield the values whose changes Dynamo may miss.

    It forgets a key or attribute that it did not find, `move_to_end`, a list in a tuple, and -0.0.
    """
    misses_key, misses_attribute = (
        _may_have_caught(e, entries, code) for e in (KeyError, AttributeError)
    )
    for entry in entries:
        value, name = entry.value, entry.orig_guard.name
        is_given = name.startswith(GIVEN)
        if isinstance(value, float):
            is_unguarded = value == 0 and not name.endswith((".p", "dropout"))
        elif isinstance(value, tuple):
            is_constant = entry.guard_type in ("CONSTANT_MATCH", "EQUALS_MATCH")
            is_unguarded = is_constant and any(mark in repr(value) for mark in "[{")
        elif isinstance(value, dict) and not any(value is v for v in vars(os.environ).values()):
            is_ordered = isinstance(value, OrderedDict) and entry.guard_type == "DICT_KEYS_MATCH"
            is_modules = name.endswith((*_MODULES_OWN, "__dict__"))
            is_read = misses_key and entry.guard_type == "TYPE_MATCH"
            is_unguarded = (is_ordered or is_read) and not is_modules
        else:
            is_object = type(value).__dictoffset__ != 0 and not isinstance(value, Tensor | type)
            is_unguarded = misses_attribute and is_given and is_object
        if is_unguarded:
            yield name


def _renamed(kind: type, code: Sequence[CodeType]) -> set[str]:
    """Return the traced methods that were assigned to a class, as a lambda may be."""
    members = (item for base in kind.__mro__ for item in vars(base).items())
    renamed = ((k, f) for k, f in members if inspect.isfunction(f) and f.__code__.co_name != k)
    return {name for name, function in renamed if function.__code__ in code}


def _methods(entries: Sequence[Any], code: Sequence[CodeType]) -> list[tuple[Any, str]]:
    """Dynamo takes an object's class for proof of its methods, but programs patch those."""
    traced, places = {each.co_name for each in code} | {"forward"}, list[tuple[Any, str]]()
    values = (e.value for e in entries if not isinstance(e.value, Tensor | ModuleType | StandIn))
    for kind in dict.fromkeys(map(type, values)):
        for name in sorted(traced | _renamed(kind, code)):
            method = inspect.getattr_static(kind, name, None)
            if inspect.isfunction(method) and method is not getattr(nn.Module, name, None):
                if issubclass(kind, nn.Module):
                    places += (kind, name), (method, "__code__")
                elif method.__code__ in code:
                    places.append((kind, name))
        if issubclass(kind, nn.Module):
            places.append((kind, "__call__"))
    return list(dict.fromkeys(places))


class Assumptions:
    def __init__(
        self,
        entries: Sequence[Any],
        code: Sequence[CodeType],
        functions: list[tuple[Any, str]],
        scope: dict[str, Any],
    ) -> None:
        """`entries` are the guards, `code` is what was traced, and `functions` are PyTorch's.

        `scope` has the locals and globals that guards call "L" and "G".
        """
        places = [*functions, *_methods(entries, code)]
        self._owners, self._names = [o for o, _ in places], [n for _, n in places]
        self._values = list(map(getattr, self._owners, self._names))
        texts = [*(c for each in code for c in each.co_consts), *(e.value for e in entries)]
        texts += [item for text in texts if type(text) is tuple for item in text]
        self._texts = {text.lower() for text in texts if type(text) is str}
        self._environment: tuple[Any, dict[str, str]] | None = None
        if any(_ENVIRONMENT & {*c.co_names} or c == _READ_VARIABLE for c in code):
            self._environment = _environment()
        self._forms: dict[str, tuple[CodeType, Any]] = {}
        for name in _unguarded_forms(entries, code):
            try:  # A guard's name is the expression for its value. A few need Dynamo's helpers.
                reader = compile(name, "<guard>", "eval")
                self._forms[name] = reader, _form(eval(reader, dict(scope)))
            except (NameError, SyntaxError, KeyError):
                continue

    def _may_read(self, keys: Iterable[Any]) -> bool:
        """Whether the traced code can have spelled any of these keys.

        Libraries add to the environment and to their registries all the time.
        """
        parts = tuple(text for text in self._texts if len(text) >= _SHORTEST_PART)
        return any(
            not isinstance(key, str)
            or (text := key.lower()) in self._texts
            or text.startswith(parts)
            or text.endswith(parts)
            for key in keys
        )

    def described(self) -> list[Any]:
        """Return what another process must find too, if it is to use the graph."""
        variables = self._environment[1].items() if self._environment else ()
        forms = [
            (name, [k for k in form if self._may_read([k])] if _is_registry(name, form) else form)
            for name, (_, form) in self._forms.items()
        ]
        read = sorted(item for item in variables if self._may_read(item[:1]))
        return [self._names, self._values, forms, read]

    def verify(self, scope: dict[str, Any]) -> None:
        """Call this once Dynamo's guards have passed."""
        values = list(map(getattr, self._owners, self._names, itertools.repeat(None)))
        if values != self._values:
            at = next(at for at, value in enumerate(values) if value != self._values[at])
            raise StaleError(f"{self._owners[at].__name__}.{self._names[at]} was replaced")
        if self._environment and self._environment[0] != vars(os.environ):
            now = _environment()
            if self._may_read(key for key, _ in now[1].items() ^ self._environment[1].items()):
                raise StaleError("os.environ has changed")
            self._environment = now
        for name, (reader, form) in self._forms.items():
            if (found := _form(eval(reader, scope))) != form:
                changed = set(found) ^ set(form) if _is_registry(name, form) else None
                if not changed or self._may_read(changed):
                    raise StaleError(f"{name} has changed")
                self._forms[name] = reader, found


def _is_registry(name: str, form: Any) -> bool:
    return "G['" in name and isinstance(form, list)


def _environment() -> tuple[Any, dict[str, str]]:
    """Return the state of `os.environ`, which compares fifty times as fast, and its variables."""
    state = {name: copy.copy(value) for name, value in vars(os.environ).items()}
    return state, os.environ.copy()
