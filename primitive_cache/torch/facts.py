"""Flat lists of facts about a model's objects, which imply most of a graph's guards."""

from __future__ import annotations

import gc
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.guards import DictGuardManager, TensorGuards

from primitive_cache.torch.fields import Calls

_BY_IDENTITY = "ID_MATCH", "NONE_MATCH", "TRUE_MATCH", "FALSE_MATCH", "NOT_NONE"
_ATTRIBUTES = {
    "GetGenericDict": "__dict__",
    "Code": "__code__",
    "Closure": "__closure__",
    "FuncDefaults": "__defaults__",
    "FuncKwDefaults": "__kwdefaults__",
    "TypeMRO": "__mro__",
}
_ACCESSOR = re.compile(r"(\w+)GuardAccessor(?:\(('?)([\w.]+)\2\))?")
#: The guards on whether a name is there: how to read the name, and what tests for it.
_PRESENCE: dict[str, tuple[re.Pattern[str], Callable[..., bool]]] = {
    "DICT_CONTAINS": (re.compile(r"(?:not )?___dict_contains\('(\w+)', "), dict.__contains__),
    "NO_HASATTR": (re.compile(r"not hasattr\([^#]*, '(\w+)'\) *(?:#|$)"), hasattr),
}
_HEAP_TYPE = 1 << 9  # Only an instance of such a class can change its class.


class Facts:
    """Calls that must go on returning the same objects, and tensors that must keep their form."""

    def __init__(self) -> None:
        self._calls, self._noted = Calls(), set[Any]()
        self._tensors: dict[int, torch.Tensor] = {}
        #: The sources of the managers that these facts stand in for, and of the others.
        self.sources: dict[bool, set[str]] = {True: set(), False: set()}

    def cover(self, manager: Any, value: Any) -> bool:
        """Note what implies the guards on `value` and on all in it. Return whether that is all."""
        covered = [self._cover_guard(guard, value) for guard in manager.get_leaf_guards()]
        covered.append(not isinstance(manager, DictGuardManager))
        for child, call in _children(manager, value):
            found = self._note(*call) if call else ()
            covered.append(bool(found) and self.cover(child, *found))
            if not found:
                self.sources[False].add(child.get_source())
        self.sources[all(covered)].add(manager.get_source())
        return all(covered)

    def _note(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
        """Return the result in a tuple, or nothing if each call makes a new one."""
        if (result := function(*arguments)) is not function(*arguments):
            return ()
        if (key := (function, *map(id, arguments))) not in self._noted:
            self._noted.add(key)
            self._calls.add(function, result, *arguments)
        return (result,)

    def _cover_guard(self, guard: Any, value: Any) -> bool:
        kind = type(guard).__name__
        if kind == "TENSOR_MATCH":
            self._tensors[id(value)] = value
            return True
        if kind == "TYPE_MATCH":
            return not type(value).__flags__ & _HEAP_TYPE or bool(self._note(type, value))
        if kind in ("DICT_LENGTH", "LENGTH_CHECK"):
            return bool(self._note(len, value))
        if kind in _PRESENCE:
            pattern, test = _PRESENCE[kind]
            found = pattern.match(guard.verbose_code_parts()[0])
            return bool(found and self._note(test, value, sys.intern(found[1])))
        return kind in _BY_IDENTITY or (kind == "EQUALS_MATCH" and _is_immutable(value))

    def checks(self) -> tuple[Callable[[], bool], Callable[[], bool]]:
        """Return one for the calls, and one for the tensors, whose form depends on the mode too."""
        tensors = tuple(self._tensors.values())
        forms: Any = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return self._calls.are_same, partial(forms.check, *tensors)


def _children(manager: Any, value: Any) -> Iterator[tuple[Any, tuple[Any, ...] | None]]:
    """Yield each manager below, with the call that reads its value if we know that."""
    if isinstance(manager, DictGuardManager):
        keys = list(dict.keys(value))
        for index, (of_key, of_value) in manager.get_key_value_managers().items():
            if of_key and of_value and of_key.get_leaf_guards():  # That stays, and holds the order.
                yield of_value, (dict.__getitem__, value, keys[index])
        return
    for accessor, child in zip(manager.get_accessors(), manager.get_child_managers(), strict=True):
        found = _ACCESSOR.fullmatch(accessor.repr())
        kind, quote, name = found.groups() if found else ("", "", "")
        if kind == "DictGetItem" and quote:
            yield child, (dict.__getitem__, value, sys.intern(name))
        elif kind == "GetAttr" and type(value) is types.ModuleType and name in vars(value):
            yield child, (dict.__getitem__, vars(value), sys.intern(name))
        elif kind == "GetAttr" or kind in _ATTRIBUTES:
            yield child, (getattr, value, sys.intern(_ATTRIBUTES.get(kind, name)))
        elif kind in ("TupleGetItem", "GetItem") and type(value) is tuple and name.isdigit():
            yield child, (operator.getitem, value, int(name))
        elif kind == "TypeDict":  # A class keeps the dict behind its proxy for life.
            yield child, (operator.getitem, gc.get_referents(vars(value)), 0)
        else:
            yield child, (type, value) if kind == "Type" else None


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return type(value) in (bool, int, float, str, torch.dtype)
