"""What a node of a traced graph does, as far as fusion and layouts go."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from primitive_cache.torch import guards, standins

_ADDITIONS = operator.add, operator.iadd, torch.add, "add", "add_"
_IN_PLACE_ADDITIONS = operator.iadd, "add_"

# oneDNN's relu turns NaN into 0, which would hide it. An ELU with alpha 0 is a relu that keeps it.
_RELU = "elu", 0.0
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}

# Each takes the arguments after the input, and gives our activation.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(
        (functional.relu, torch.relu, torch.relu_, "relu", "relu_"), lambda inplace=False: _RELU
    ),
    functional.gelu: lambda approximate="none": _GELUS[approximate],
    functional.silu: lambda inplace=False: "silu",
    functional.hardswish: lambda inplace=False: "hardswish",
    functional.leaky_relu: lambda negative_slope=0.01, inplace=False: (
        ("leaky_relu", negative_slope) if negative_slope else _RELU
    ),
}
_MODULES: dict[type, Callable[[Any], Any]] = {
    nn.ReLU: lambda m: _RELU,
    nn.GELU: lambda m: _GELUS[m.approximate],
    nn.SiLU: lambda m: "silu",
    nn.Hardswish: lambda m: "hardswish",
    nn.LeakyReLU: lambda m: _FUNCTIONS[functional.leaky_relu](m.negative_slope),
}
_IDLE = nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d

# These give the same values in any layout, and pass their input's layout on.
_PASSING = {
    *_FUNCTIONS,
    *_MODULES,
    *_ADDITIONS,
    *_IDLE,
    *(
        operator.mul,
        operator.imul,
        torch.mul,
        torch.cat,
        torch.sigmoid,
        torch.tanh,
        "sigmoid",
        "tanh",
    ),
    *(
        functional.max_pool2d,
        functional.avg_pool2d,
        functional.adaptive_avg_pool2d,
        functional.relu6,
    ),
    *(
        nn.MaxPool2d,
        nn.AvgPool2d,
        nn.AdaptiveAvgPool2d,
        nn.BatchNorm2d,
        nn.Upsample,
        functional.interpolate,
    ),
    *(nn.ReLU6, nn.Sigmoid, nn.Hardsigmoid, nn.Tanh, nn.ELU),
}


class Reader:
    """Looks a graph's nodes up in the module that it was traced from."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def module(self, node: fx.Node) -> Any:
        if node.op != "call_module":
            return None
        return self._model.get_submodule(str(node.target).partition(".")[2])

    def kind(self, node: fx.Node) -> Any:
        """Return a node's function, method name or exact module class. None if it is customized."""
        if (module := self.module(node)) is not None:
            return None if guards.has_hooks(module) or "forward" in vars(module) else type(module)
        return node.target if node.op in ("call_function", "call_method") else None

    def is_idle(self, node: fx.Node) -> bool:
        return self.kind(node) in _IDLE

    def norm(self, node: fx.Node, spatial: int) -> nn.Module | None:
        module: nn.modules.batchnorm._BatchNorm = self.module(node)
        fits = self.kind(node) is (nn.BatchNorm1d if spatial == 1 else nn.BatchNorm2d)
        return module if fits and module.running_mean is not None else None

    def activation(self, node: fx.Node) -> Any:
        kind = self.kind(node)
        if len(node.all_input_nodes) != 1 or not node.args:
            return None
        try:
            if kind in _MODULES:
                return _MODULES[kind](self.module(node))
            return _FUNCTIONS[kind](*node.args[1:], **node.kwargs)
        except (KeyError, TypeError):
            return None

    def standin(self, node: fx.Node) -> tuple[Any, ...] | None:
        """Return our function for a node without weights, and its arguments after the input."""
        activation, m = self.activation(node), self.module(node)
        for approximate, name in _GELUS.items():
            if activation == name:
                return standins.gelu, approximate
        if self.kind(node) is nn.MaxPool2d and node.args and not m.return_indices:
            return standins.max_pool2d, m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode
        return None

    def addend(self, node: fx.Node, value: fx.Node) -> fx.Node | None:
        """Return what `node` adds to `value`."""
        if (
            self.kind(node) not in _ADDITIONS
            or node.kwargs
            or not len(node.args) == len(node.all_input_nodes) == 2
        ):
            return None
        return next(other for other in node.all_input_nodes if other is not value)

    def overwrites(self, node: fx.Node) -> bool:
        return self.kind(node) in _IN_PLACE_ADDITIONS

    def passes_layout(self, node: fx.Node) -> bool:
        return self.kind(node) in _PASSING and "out" not in node.kwargs

    def hides_layout(self, node: fx.Node) -> bool:
        """Whether nothing of the input's layout shows in the result."""
        kind, rest = self.kind(node), (*node.args[1:], *node.kwargs.values())
        if kind is nn.AdaptiveAvgPool2d:
            return self.module(node).output_size in (1, (1, 1), [1, 1])
        if kind is functional.adaptive_avg_pool2d:
            return rest[0] in (1, (1, 1), [1, 1])
        if kind in ("mean", torch.mean):
            return bool(rest) and rest[0] in ((2, 3), [2, 3], (-2, -1), [-2, -1])
        return kind in ("size", "dim") or (
            kind is getattr and rest[0] in ("shape", "ndim", "dtype", "device")
        )
