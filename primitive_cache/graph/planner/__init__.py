"""From a graph to a schedule, in two stages.

`walk.py` plans a graph once, on sizes that are symbols, with a file for each family of operations.
That gives a template: layouts, lifetimes, and steps that name kernels. For a request, `template.py`
computes the numbers, and each kernel finds the primitives for them.
"""

from primitive_cache.graph.planner import (  # noqa: F401  They register themselves.
    attention,
    calls,
    convolution,
    movement,
    normalization,
    pointwise,
    pooling,
    products,
    ragged,
    recurrence,
    views,
)
from primitive_cache.graph.planner.binder import Call
from primitive_cache.graph.planner.template import Plan
from primitive_cache.graph.planner.templates import Request, plan_for

__all__ = ["Call", "Plan", "Request", "plan_for"]
