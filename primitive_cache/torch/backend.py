"""Our backend for Dynamo, which `torch.compile` finds as "primitive_cache"."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from primitive_cache.backends.onednn import block
from primitive_cache.errors import RefusalError
from primitive_cache.torch import probing, reading
from primitive_cache.torch.partition import Partition
from primitive_cache.torch.replacement import follow_thread_count
from primitive_cache.torch.report import Report


def compile_graph(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    report = Report()
    _keep_names(module)
    if any(any(probing.misjudged(node, reading.example(node))) for node in module.graph.nodes):
        reason, cure = "Dynamo misjudges a result's strides", "use optimize, which corrects them"
        return _refused(module, report, reason, cure)
    function = lowered(module, examples, report)
    report.captured(0.0)
    return function


def _keep_names(module: fx.GraphModule) -> None:
    """A graph's code spells `a @= b` as such, so later uses of the old `a` would get the new."""
    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        if nodes := list(filter(reading.only_rebinds, part.graph.nodes)):
            for node in nodes:
                node.target = getattr(operator, f"__{reading.spelling(node)[1:]}__")
            part.recompile()


def _as_it_is(module: fx.GraphModule) -> Callable[..., Any]:
    module.recompile()
    return module.forward


def _refused(module: fx.GraphModule, report: Report, reason: str, cure: str) -> Callable[..., Any]:
    function = _as_it_is(module)

    def run(*arguments: Any) -> Any:
        report.fell_back(reason, cure)
        return function(*arguments)

    return run


def _computes_gradients(graph: fx.Graph) -> bool:
    """A parameter and its views ask for them even while gradients are off."""
    given = set(map(reading.storage, graph.find_nodes(op="placeholder"))) - {None}
    are_on = torch.is_grad_enabled()
    for node in (node for node in graph.nodes if node.op.startswith("call")):
        name, value = reading.called(node), reading.example(node)
        if name == "_set_grad_enabled":
            are_on = bool(node.args[0])
        elif name == "_enter_inference_mode":
            are_on |= not node.args[0]
        is_asking = isinstance(value, Tensor) and value.requires_grad
        if is_asking and (are_on or reading.storage(value) not in given):
            return True
    return False


def lowered(module: fx.GraphModule, examples: list[Any], report: Report) -> Callable[..., Any]:
    """Return a function that computes the graph, with plans wherever they pay."""
    _keep_names(module)
    try:
        if any(reading.is_transformed(reading.example(node)) for node in module.graph.nodes):
            raise RefusalError("it uses vmap or another transform of torch.func")
        if _computes_gradients(module.graph):
            raise RefusalError("it computes gradients")
        function = Partition(module, examples, report).rewritten()
    except RefusalError as refusal:
        return _refused(module, report, str(refusal), "PyTorch runs it as it is")
    if function is None:
        return _as_it_is(module)

    def run(*arguments: Any) -> Any:
        follow_thread_count()
        try:
            return function(*arguments)
        finally:
            block.end_request()

    return run
