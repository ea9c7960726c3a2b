"""A capture as bytes. Classes, functions and modules go by their names, and no tensor goes."""

from __future__ import annotations

import builtins
import importlib
import io
import marshal
import operator
import pickle
import sys
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from primitive_cache.torch.capture.arguments import CONSTANTS
from primitive_cache.torch.lowering import emitter
from primitive_cache.torch.report import Report

_OPERATORS = type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)


@dataclass(frozen=True)
class _Earlier:
    position: int


def _rows(graph: fx.Graph) -> list[Any]:
    numbers, rows = {node: _Earlier(at) for at, node in enumerate(graph.nodes)}, []
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            raise pickle.PicklingError("its graph holds a tensor or another graph")
        given = fx.map_arg((node.args, node.kwargs), numbers.__getitem__)  # type: ignore[arg-type]
        rows.append((node.op, node.target, given, node.name))
    return rows


def _graph(rows: list[Any]) -> fx.Graph:
    graph, made = fx.Graph(), list[fx.Node]()

    def resolved(value: Any) -> Any:
        return made[value.position] if type(value) is _Earlier else value

    for op, target, given, name in rows:
        args, kwargs = fx.node.map_aggregate(given, resolved)
        made.append(graph.create_node(op, target, args, kwargs, name))
    return graph


def _forward(graph: fx.Graph) -> Any:
    return fx.GraphModule(nn.Module(), graph).forward


def _code(data: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(data).replace(co_consts=constants)


def _is_named(value: Any) -> bool:
    home = sys.modules.get(getattr(value, "__module__", ""))
    return callable(value) and getattr(home, getattr(value, "__name__", ""), None) is value


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        if type(value) is dict and type(name := value.get("__name__")) is str:
            return name if value is getattr(sys.modules.get(name), "__dict__", None) else None
        return "" if type(value) is Report else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is MethodType and isinstance(value.__self__, fx.GraphModule):
            return _forward, (value.__self__.graph,)
        if isinstance(value, Tensor | nn.Module | np.ndarray):
            raise pickle.PicklingError(f"it holds a {type(value).__name__}")
        if isinstance(value, fx.Graph):
            return _graph, (_rows(value),)
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, _OPERATORS):
            return _operator, (str(value),)
        if type(value) is FunctionType and "formula" in vars(value):
            return emitter.size_function, (vars(value)["formula"],)
        if type(value) is FunctionType and "<locals>" in value.__qualname__ and _is_named(value):
            return getattr, (sys.modules[value.__module__], value.__name__)  # As `max_pool2d` is.
        if type(value) is CodeType:  # Dynamo's has constants that `marshal` refuses.
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        return NotImplemented


def require_named(names: dict[str, Any]) -> None:
    """A copy cannot stand in for a global of Dynamo's code."""
    for name, value in names.items():
        home = sys.modules.get(value.get("__name__", "")) if type(value) is dict else None
        is_named = isinstance(value, type | ModuleType | FunctionType | type(len))
        if not (is_named or isinstance(value, CONSTANTS)) and value is not vars(home or builtins):
            raise pickle.PicklingError(f"it refers to {name}, which has no name in a module")


def dumps(value: Any) -> bytes:
    _Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


class _Unpickler(pickle.Unpickler):
    report: Report

    def persistent_load(self, name: str) -> Any:
        return vars(importlib.import_module(name)) if name else self.report


def loads(data: bytes, report: Report) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.report = report
    return unpickler.load()
