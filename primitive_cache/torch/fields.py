"""Calls on a model's objects that must go on returning the same objects.

Most read one field of their object. All those fields are read at once, straight from memory, which
takes a fifth of the time that the calls would.
"""

from __future__ import annotations

import operator
import sys
import types
from array import array
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import nn

from primitive_cache.backends.onednn.block import word_reader

_WORD, _HEADER = 8, object.__basicsize__
_MANAGED_DICT = 1 << 4  # An instance of such a class points to its dict from in front of itself.
_NAMES: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__closure__", "__defaults__", "__kwdefaults__", "__name__"),
    types.CellType: ("cell_contents",),
}
# Each change to a dict renews the version that follows its length. Later Pythons have watchers.
_HAS_VERSIONS = sys.version_info < (3, 12)


class _Columns(dict[Callable[..., Any], tuple[list[Any], ...]]):
    """For each function, a list of its results, and one for each of its arguments."""

    def add(self, function: Callable[..., Any], *row: Any) -> None:
        for column, value in zip(
            self.setdefault(function, tuple([] for _ in row)), row, strict=True
        ):
            column.append(value)

    def are_same(self) -> bool:
        try:
            for function, (results, *arguments) in self.items():
                if not all(map(operator.is_, map(function, *arguments), results)):
                    return False
        except Exception:  # As for Dynamo, whatever cannot be read has changed.
            return False
        return True


class Calls:
    """Add all of them before the first check."""

    def __init__(self) -> None:
        self._by_versions, self._others = _Columns(), _Columns()
        #: By address, what each of these words must hold.
        self._words: dict[int, int] = {}
        self._versions: set[int] = set()
        self._held: list[Any] = []  # So those words stay readable, and no address is reused.
        self._seen: bytes | None = None

    def add(self, function: Callable[..., Any], result: Any, *arguments: Any) -> None:
        if function in (dict.__getitem__, dict.__contains__) and _HAS_VERSIONS:
            self._versions.add(id(arguments[0]) + _HEADER + _WORD)
            self._by_versions.add(function, result, *arguments)
        elif (words := _fields(function, result, *arguments)) is not None:
            self._words |= words
            self._held += result, *arguments
        else:
            self._others.add(function, result, *arguments)

    @cached_property
    def _read(self) -> Callable[[], bytes]:
        return word_reader([*sorted(self._words), *sorted(self._versions)])

    @cached_property
    def _expected(self) -> bytes:
        return array("Q", [word for _, word in sorted(self._words.items())]).tobytes()

    def are_same(self) -> bool:
        if (seen := self._read()) != self._seen:
            if not (seen.startswith(self._expected) and self._by_versions.are_same()):
                return False
            self._seen = seen  # A version never comes back, whatever another thread did meanwhile.
        return self._others.are_same()


def _fields(
    function: Callable[..., Any], result: Any, owner: Any, name: Any = None
) -> dict[int, int] | None:
    """Return words, by address, that imply a call's result, or None."""
    kind, body = type(owner), id(owner) + _HEADER
    if kind is tuple and function in (len, operator.getitem):
        return {}
    if function is len and kind in (dict, OrderedDict, list):
        return {body: result}
    if function is type:
        return _pointers(result, id(owner), body)
    if function is getattr and name in _NAMES.get(kind, ()) and result is not None:  # Not NULL.
        return _pointers(result, body, id(owner) + kind.__basicsize__)
    is_plain_module = (
        issubclass(kind, nn.Module) and kind.__getattribute__ is object.__getattribute__
    )
    if function is getattr and name == "__dict__" and is_plain_module:
        start = id(owner) - 3 * _WORD * bool(kind.__flags__ & _MANAGED_DICT)
        return _pointers(result, start, id(owner) + kind.__basicsize__)
    return None


def _pointers(target: Any, start: int, end: int) -> dict[int, int] | None:
    """Return where a stretch of memory points to `target`, or None if it never does."""
    addresses = range(start, end, _WORD)
    words = memoryview(word_reader(addresses)()).cast("Q")
    found = zip(addresses, words, strict=True)
    return {at: word for at, word in found if word == id(target)} or None
