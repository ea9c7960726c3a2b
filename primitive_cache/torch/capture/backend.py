"""Our backend for Dynamo, which `torch.compile` finds as "primitive_cache"."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from primitive_cache.torch import eligibility, lowering
from primitive_cache.torch.capture import private_api, self_check, strides
from primitive_cache.torch.lowering import nodes
from primitive_cache.torch.report import Report
from primitive_cache.torch.weights import offload

_ARITHMETIC = "add", "sub", "mul", "div", "full", "full_like", "where", "masked_fill"


def compile_graph(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    report, reason = Report(), self_check.obstacle_to_backend()
    if not reason and self_check.is_tested():
        return _lowered(module, examples, report)
    if not reason:
        try:  # The passes change a graph, so they get a copy.
            return _lowered(fx.GraphModule(module, copy.deepcopy(module.graph)), examples, report)
        except Exception as error:  # Any part of PyTorch may have changed.
            reason = f"lowering it raised {type(error).__name__} on PyTorch {torch.__version__}"
    return lowering.refused(module, report, reason, "PyTorch runs it as it is").function


def _pin_floats(graph: fx.Graph) -> None:
    """With `dynamic=True` each float is an input. Guard those that are options, such as an `eps`.

    One that serves only in arithmetic stays an input, since it may change at each call.
    """
    for node in list(graph.nodes):
        number = nodes.example(node)
        if isinstance(number, torch.SymFloat) and nodes.hint_of(number) is not None:
            is_input = nodes.name_of(node) == "item" and node.all_input_nodes[0].op == "placeholder"
            options = [
                n for n in node.users if nodes.dtype_of(n) and nodes.name_of(n) not in _ARITHMETIC
            ]
            if is_input and options:
                value = float(number)
                for user in list(node.users):
                    given = user.args, user.kwargs
                    user.args, user.kwargs = fx.map_arg(given, partial(_swapped, node, value))
                graph.erase_node(node)


def _swapped(old: fx.Node, new: float, node: fx.Node) -> Any:
    return new if node is old else node


def _lowered(module: fx.GraphModule, examples: list[Any], report: Report) -> Callable[..., Any]:
    probe = strides.Probe()
    if any(probe.misjudged(node, nodes.example(node)) for node in module.graph.nodes):
        reason, cure = "Dynamo misjudges a result's strides", "use optimize, which corrects them"
        return lowering.refused(module, report, reason, cure).function
    _pin_floats(module.graph)
    inputs = [
        lowering.Input(value, None, private_api.is_marked_static(value)) for value in examples
    ]
    offload.leave_checkpoints(
        i.value for i in inputs if i.is_held and eligibility.is_strided(i.value)
    )
    function = lowering.lower(module, inputs, report, "").function
    report.captured(["torch.compile made it"], 0.0)
    return function
