"""Trace a module with torch.fx, and refuse wherever the graph might not be the whole truth."""

from __future__ import annotations

import copy
import dis
import functools
import gc
import inspect
import itertools
import operator
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import fx, nn

from primitive_cache.errors import UntraceableError
from primitive_cache.torch import guards, replacement

_CONTAINERS = list, dict, set
_ASKS_FOR_TYPE = "it branches on a value's type"
_WATCHED = "_modules", "_forward_hooks", "_forward_pre_hooks"


class Snapshot:
    """A module's plain attributes, children and hooks, on which a graph depends."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        state = {**vars(module), "training": False}
        internal = vars(nn.Module()).keys() - {"training", *_WATCHED}
        names = [
            n for n, v in state.items() if n not in internal and not isinstance(v, torch.Tensor)
        ]
        self._read = operator.itemgetter(*names)
        self._values = tuple(
            copy.copy(v) if isinstance(v, _CONTAINERS) else v for v in self._read(state)
        )

    def holds(self) -> bool:
        try:
            return bool(self._read(vars(self.module)) == self._values)
        except (KeyError, ValueError, RuntimeError):  # An attribute is gone, or is now an array.
            return False


def _is_foreign(frame: Any) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(("torch.", "primitive_cache.torch"))


@functools.lru_cache(256)
def _globals_of(code: CodeType) -> set[tuple[str, Any]]:
    """Return each global that the code reads, with what it loads next: a first argument."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return {(i.argval, after.argval) for i, after in pairs if i.opname == "LOAD_GLOBAL"}


def _doubt(frame: Any) -> str:
    """Find in a running function of the model what a proxy cannot notice."""
    for name, argument in _globals_of(frame.f_code) if _is_foreign(frame) else ():
        if name == "print":
            return "it prints"
        if name == "type" and type(frame.f_locals.get(argument)) is _Proxy:
            return _ASKS_FOR_TYPE
    return ""


class _Proxy(fx.Proxy):
    """Unlike fx's own, it keeps `x += y` in place, and notices when the model asks for its type."""

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            frame: Any = sys._getframe(1)
            while frame.f_globals.get("__name__") == "abc":
                frame = frame.f_back
            # PyTorch's C functions ask too, with the model's frame on top.
            asks = _is_foreign(frame) and "isinstance" in dict(_globals_of(frame.f_code))
            if asks or (frame.f_code is torch.is_tensor.__code__ and _is_foreign(frame.f_back)):
                object.__getattribute__(self, "tracer").doubt = _ASKS_FOR_TYPE
        return object.__getattribute__(self, name)


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", function, (self, other), {}
    )


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(_Proxy, f"__i{_name}__", _in_place(getattr(operator, f"i{_name}")))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self.doubt = ""
        self.proxies: list[weakref.ref[fx.Proxy]] = []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            self.doubt = "it turns on gradients or autocast"
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code is not trace.__code__:
            self.doubt = self.doubt or _doubt(frame)
            frame = frame.f_back
        proxy = _Proxy(node, self)
        self.proxies.append(weakref.ref(proxy))
        return proxy

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, dict | list | tuple) and type(a) not in (dict, list, tuple):
            self.doubt = f"it passes on a {type(a).__name__}"
        return super().create_arg(a)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        special = replacement.base_class(m) or guards.has_hooks(m) or "forward" in vars(m)
        return bool(special) or super().is_leaf_module(m, module_qualified_name)


class _Root(nn.Module):
    """Calls a module with its required arguments only, so that the others keep their defaults."""

    def __init__(self, model: nn.Module, arity: int) -> None:
        super().__init__()
        self.model = model
        self.arity = arity

    def forward(self, inputs: Any) -> Any:
        return type(self.model).forward(self.model, *(inputs[i] for i in range(self.arity)))


def clone(model: nn.Module, share_weights: bool = False) -> nn.Module:
    shared = (*model.parameters(), *model.buffers()) if share_weights else ()
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for module in model.modules():  # `deepcopy` refuses what the older weight_norm leaves behind.
        for value in vars(module).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    with torch.inference_mode(False):
        return copy.deepcopy(model, memo)


def trace(module: nn.Module) -> tuple[fx.Graph, int]:
    """Return the graph in evaluation mode, and its number of inputs. Targets start with "model"."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    arity = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    if not arity:
        raise UntraceableError("its forward has no required argument")
    graphs = []
    try:
        # Tracing runs the model's code, which must not leave its marks on the real one.
        root = _Root(clone(module, share_weights=True), arity).eval()
        states = [(m, Snapshot(m), len(vars(m)), _versions(m)) for m in root.modules()]
        for _ in range(2):
            tracer = _Tracer()
            with torch.no_grad():
                graphs.append(tracer.trace(root))
            if tracer.doubt:
                break
    except Exception as error:
        reason = str(error).partition("\n")[0][:100]
        raise UntraceableError(f"torch.fx cannot trace it ({reason})") from None
    if tracer.doubt:
        raise UntraceableError(tracer.doubt)
    if any(not s.holds() or len(vars(m)) != n or _versions(m) != v for m, s, n, v in states):
        raise UntraceableError("its forward changes its attributes, or makes tensors of its own")
    if str(graphs[0]) != str(graphs[1]):
        raise UntraceableError("its forward differs from call to call")
    proxies = tracer.proxies
    del tracer
    for generation in (1, 2):
        if any(proxy() is not None for proxy in proxies):
            gc.collect(generation)
    if any(proxy() is not None for proxy in proxies):
        raise UntraceableError("its forward stores values outside the model")
    return graphs[0], arity


def _versions(module: nn.Module) -> list[tuple[int, int]]:
    values = (*vars(module).values(), *module._buffers.values())
    tensors = [value for value in values if isinstance(value, torch.Tensor | fx.Proxy)]
    return [
        (id(t), t._version if isinstance(t, torch.Tensor) and not t.is_inference() else 0)
        for t in tensors
    ]
