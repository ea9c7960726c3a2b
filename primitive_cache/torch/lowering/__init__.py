"""Turn a graph from Dynamo into a function that runs plans wherever they pay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from primitive_cache.errors import RefusalError
from primitive_cache.torch import eligibility
from primitive_cache.torch.lowering import effects, nodes
from primitive_cache.torch.lowering.padding import mark_padding
from primitive_cache.torch.lowering.partition import Input, Partition
from primitive_cache.torch.lowering.passes import PASSES
from primitive_cache.torch.lowering.passes.caches import append_in_place
from primitive_cache.torch.lowering.passes.rebinding import keep_old_objects
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime.loader import Loader

__all__ = ["Input", "Lowered", "lower", "refused", "require_stock"]


class Lowered(NamedTuple):
    function: Callable[..., Any]
    #: None if no plan runs.
    loader: Loader | None = None


def lower(
    module: fx.GraphModule,
    inputs: Sequence[Input],
    report: Report,
    name: str,
    appends: bool = False,
) -> Lowered:
    """`name` is that of the captured module within its model.

    If it `appends` to caches in place, the caller must run `caches.settle` after each call.
    """
    try:
        _require_plain(module.graph)
    except RefusalError as refusal:
        return refused(module, report, str(refusal), "PyTorch runs it as it is")
    keep_old_objects(module)
    for rewrite in PASSES:
        rewrite(module.graph)
    padded = mark_padding(module.graph, report, name)
    if appends:
        append_in_place(module.graph)
    partition = Partition(module.graph, inputs, report, padded)
    graph = partition.lowered()
    partition.coverage.tell(report, name)
    if graph is None:
        return Lowered(_function(module, module.graph))
    return Lowered(_function(module, graph), partition.loader)


def _function(module: fx.GraphModule, graph: fx.Graph) -> Callable[..., Any]:
    """Dynamo's own module would print a traceback for each error of its first call."""
    return fx.GraphModule(module, graph).forward


def refused(module: fx.GraphModule, report: Report, reason: str, cure: str) -> Lowered:
    """Leave a whole graph to PyTorch, and count each of its calls."""
    keep_old_objects(module)
    function = _function(module, module.graph)

    def run(*arguments: Any) -> Any:
        report.fell_back(reason, cure)
        return function(*arguments)

    return Lowered(run)


def _require_plain(graph: fx.Graph) -> None:
    if any(nodes.is_transformed(nodes.example(node)) for node in graph.nodes):
        raise RefusalError("it uses vmap or another transform of torch.func")
    given = {id(nodes.example(node)) for node in graph.find_nodes(op="placeholder")}
    if any(_has_history(v) for v in map(nodes.example, graph.nodes) if id(v) not in given):
        raise RefusalError("it computes gradients")
    if any(map(effects.changes_shapes, graph.nodes)):
        raise RefusalError("it changes a tensor's shape or .data in place, or uses out=")
    require_stock(nodes.definitions(graph))


def require_stock(definitions: Sequence[tuple[Any, str]]) -> None:
    for home, name in definitions:
        if not eligibility.is_stock(getattr(home, name)):
            raise RefusalError(f"{home.__name__}.{name} is patched")


def _has_history(value: Any) -> bool:
    """`requires_grad` would not do: a parameter's views have it even while gradients are off."""
    if isinstance(value, tuple | list):
        return any(map(_has_history, value))
    try:
        return isinstance(value, Tensor) and value.grad_fn is not None
    except RuntimeError:  # It is a view from while gradients were off, which was written to.
        return False
