"""A deep copy of a model that does not reach back into the original."""

from __future__ import annotations

import copy
import functools
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


def clone(model: M) -> M:
    memo: dict[int, Any] = {}
    for module in model.modules():  # `deepcopy` refuses what the older weight_norm leaves behind.
        for value in vars(module).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    with torch.inference_mode(False):
        result = copy.deepcopy(model, memo)
    _Rebinding(memo).run()
    return result


class _Rebinding:
    """Point the copy's functions at the copy.

    `deepcopy` shares them, so a hook's `self.seen.append(y)` would go on writing to the original.
    """

    def __init__(self, memo: dict[int, Any]) -> None:
        #: By the id of each original. The entry for the memo itself only keeps those alive.
        self._copies = {key: value for key, value in memo.items() if key != id(memo)}

    def run(self) -> None:
        for value in list(self._copies.values()):
            holder: Any = vars(value) if isinstance(value, nn.Module) else value
            for key, held in _items(holder):
                if type(held) is FunctionType and self._reaches(held, set()):
                    holder[key] = self._rebound(held)

    def _reaches(self, value: Any, seen: set[int]) -> bool:
        """Whether this has a copy, or is a function that holds something that has."""
        if type(value) is not FunctionType or id(value) in seen:
            return id(value) in self._copies
        seen.add(id(value))
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return any(self._reaches(held, seen) for held in (*defaults, *_contents(value).values()))

    def _rebound(self, value: Any) -> Any:
        copies = self._copies
        if id(value) in copies or not self._reaches(value, set()):
            return copies.get(id(value), value)
        moved = {
            cell: held
            for cell, held in _contents(value).items()
            if cell not in copies and self._reaches(held, set())
        }
        copies.update({cell: CellType() for cell in moved})
        cells = tuple(copies.get(id(cell), cell) for cell in value.__closure__ or ())
        new = copies[id(value)] = FunctionType(value.__code__, value.__globals__, closure=cells)
        for cell, held in moved.items():  # Only now, since it may hold itself.
            copies[cell].cell_contents = self._rebound(held)
        new.__defaults__ = tuple(map(self._rebound, value.__defaults__ or ()))
        new.__kwdefaults__ = {k: self._rebound(v) for k, v in (value.__kwdefaults__ or {}).items()}
        for name in functools.WRAPPER_ASSIGNMENTS:
            setattr(new, name, getattr(value, name))
        vars(new).update(vars(value))
        return new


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
