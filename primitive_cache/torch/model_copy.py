"""A deep copy of a model that does not reach back into the original."""

from __future__ import annotations

import copy
import dis
import functools
import gc
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from primitive_cache.torch.stand_in import StandIn

M = TypeVar("M", bound=nn.Module)
_MOST_SEARCHED = 200_000  # Objects. Through a logger or a server, a hook reaches the whole program.


def clone(model: M) -> M:
    memo: dict[int, Any] = {}
    for module in model.modules():  # `deepcopy` refuses what the older weight_norm leaves behind.
        for value in vars(module).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    with torch.inference_mode(False):
        result = copy.deepcopy(model, memo)
    _Rebinding(model, memo).run()
    if function := _function_that_reaches(model, result):
        warnings.warn(
            f"{function} still refers to the original model, and not to the copy that optimize "
            "returns: pass inplace=True, or let it use the module that it is given",
            RuntimeWarning,
            stacklevel=3,
        )
    return result


def _function_that_reaches(original: nn.Module, copied: nn.Module) -> str | None:
    """Name a function in the copy that can find the original, as through a global variable."""
    modules, seen = set(map(id, original.modules())), set[int]()
    waiting: list[tuple[Any, str | None]] = [(copied, None)]
    for value, function in waiting:
        if type(value) in weakref.ProxyTypes:
            with suppress(ReferenceError, AttributeError):
                value = value.modules.__self__
        if id(value) in modules and function:
            return function
        if id(value) in seen or isinstance(value, type | ModuleType | torch.Tensor):
            continue
        seen.add(id(value))
        held = _parts(value) or gc.get_referents(value)
        if type(value) is FunctionType:
            function, names = function or value.__qualname__, value.__globals__
            held = [*_parts(value), *(names[n] for n in _globals_read(value) if n in names)]
        if len(waiting) < _MOST_SEARCHED:
            waiting += [(item, function) for item in held if gc.is_tracked(item)]
    return None


def _globals_read(function: FunctionType) -> set[str]:
    return {i.argval for i in dis.get_instructions(function) if i.opname == "LOAD_GLOBAL"}


class _Rebinding:
    """Point the copy's functions at the copy.

    `deepcopy` shares them, so a hook's `self.seen.append(y)` would go on writing to the original.
    Only functions and the wrappers in `_parts` are made anew. Any other object is the caller's.
    """

    def __init__(self, model: nn.Module, memo: dict[int, Any]) -> None:
        self._memo = memo
        #: By the id of each original: the copies of the model's parts, and then what is made anew.
        self._copies: dict[int, Any] = {}
        self._kept: list[Any] = []  # So that no other object takes one of those ids.
        self._claim(model)

    def _claim(self, value: Any, is_searched: bool = True) -> None:
        """Note the copies of the model's parts. An object that only a hook holds is no part."""
        if type(value) is tuple:
            for held in value:
                self._claim(held)
        elif id(value) in self._memo and id(value) not in self._copies and not _parts(value):
            self._copies[id(value)] = self._memo[id(value)]
            for key, held in _items(_holder(value)) if is_searched else ():
                self._claim(held, not (isinstance(key, str) and key.endswith("_hooks")))

    def run(self) -> None:
        # The memo's own entry only keeps the originals alive, and an object may be its own copy.
        made = [new for old, new in self._memo.items() if old not in (id(self._memo), id(new))]
        for holder in map(_holder, made):
            kind: Any = dict if isinstance(holder, dict) else list  # A subclass may be read-only.
            for key, held in _items(holder):
                if _parts(held) and (new := self._rebound(held)) is not held:
                    kind.__setitem__(holder, key, new)

    def _reaches(self, value: Any, seen: dict[int, Any]) -> bool:
        """Whether this has a copy, or wraps something that has."""
        if id(value) in self._copies:
            return True
        is_new = id(value) not in seen
        seen[id(value)] = value
        return is_new and any(self._reaches(part, seen) for part in _parts(value))

    def _rebound(self, value: Any) -> Any:
        if id(value) not in self._copies and self._reaches(value, {}):
            self._kept.append(value)
            self._copies[id(value)] = self._remade(value)
        return self._copies.get(id(value), value)

    def _remade(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, RemovableHandle):
            return copy.deepcopy(value, self._memo)
        parts = list(map(self._rebound, _parts(value)))
        if isinstance(value, StandIn):
            return MethodType(type(parts[0]).forward, parts[0])
        if isinstance(value, BuiltinMethodType):
            return getattr(parts[0], value.__name__)
        if isinstance(value, functools.partial):
            function, args, keywords = parts
            new = functools.partial(function, *args, **dict(keywords))
            vars(new).update(self._each(vars(value)))
            return new
        return tuple(parts) if isinstance(value, tuple) else type(value)(*parts)

    def _each(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._rebound(value) for name, value in values.items()}

    def _function(self, old: FunctionType) -> FunctionType:
        copies = self._copies
        moved = {
            cell: held
            for cell, held in _contents(old).items()
            if cell not in copies and self._reaches(held, {})
        }
        copies.update({cell: CellType() for cell in moved})
        cells = tuple(copies.get(id(cell), cell) for cell in old.__closure__ or ())
        new = copies[id(old)] = FunctionType(old.__code__, old.__globals__, closure=cells)
        for cell, held in moved.items():  # Only now, since it may hold itself.
            copies[cell].cell_contents = self._rebound(held)
        new.__defaults__ = self._rebound(old.__defaults__)
        new.__kwdefaults__ = self._each(old.__kwdefaults__ or {})
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(new, name, getattr(old, name))
        vars(new).update(self._each(vars(old)))
        return new


def _parts(value: Any) -> Sequence[Any]:
    """Return what a function or another wrapper holds, and nothing for any other object."""
    kind = type(value)
    if kind is FunctionType:
        keywords = value.__kwdefaults__ or {}
        return value.__defaults__, *keywords.values(), *_contents(value).values()
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is BuiltinMethodType:
        return (value.__self__,)
    if kind is functools.partial:
        return value.func, value.args, tuple(value.keywords.items())
    if kind is weakref.ref:
        return (value(),)
    if issubclass(kind, StandIn):
        return (value.module,)
    if kind is RemovableHandle:
        return (value.hooks_dict_ref,)
    return value if kind is tuple else ()


def _holder(value: Any) -> Any:
    has_attributes = type(value).__dictoffset__ and not isinstance(value, dict | list)
    return vars(value) if has_attributes else value


def _items(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, dict):
        return list(holder.items())
    return list(enumerate(holder)) if isinstance(holder, list) else []


def _contents(function: FunctionType) -> dict[int, Any]:
    """Return what its closure holds, by the id of each cell that is not empty."""
    contents = {}
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            contents[id(cell)] = cell.cell_contents
    return contents
