"""Our backend for Dynamo, which `torch.compile` finds as "primitive_cache"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from primitive_cache.backends.onednn import block
from primitive_cache.errors import RefusalError
from primitive_cache.torch import probing, reading
from primitive_cache.torch.partition import Partition
from primitive_cache.torch.replacement import follow_thread_count
from primitive_cache.torch.report import Report


def compile_graph(module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    report = Report()
    if any(any(probing.misjudged(node, reading.example(node))) for node in module.graph.nodes):
        report.fell_back("Dynamo misjudges a result's strides", "use optimize, which corrects them")
        function = _as_it_is(module)
    else:
        function = lowered(module, examples, report)
    report.captured(0.0)
    return function


def _as_it_is(module: fx.GraphModule) -> Callable[..., Any]:
    module.recompile()
    return module.forward


def lowered(module: fx.GraphModule, examples: list[Any], report: Report) -> Callable[..., Any]:
    """Return a function that computes the graph, with plans wherever they pay."""
    values = [reading.example(node) for node in module.graph.nodes if node.op.startswith("call")]
    try:
        if any(isinstance(v, Tensor) and v.requires_grad and not v._is_view() for v in values):
            raise RefusalError("it computes gradients")
        if any(map(reading.is_transformed, values)):
            raise RefusalError("it uses vmap or another transform of torch.func")
        function = Partition(module, examples, report).rewritten()
    except RefusalError as refusal:
        report.fell_back(str(refusal), "PyTorch runs it as it is")
        function = None
    if function is None:
        return _as_it_is(module)

    def run(*arguments: Any) -> Any:
        follow_thread_count()
        try:
            return function(*arguments)
        finally:
            block.end_request()

    return run
