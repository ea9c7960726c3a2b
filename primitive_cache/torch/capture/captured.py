"""One captured graph: when it fits a call, and running it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from primitive_cache.ir.tensors import Dims
from primitive_cache.torch.capture.assumptions import Assumptions
from primitive_cache.torch.capture.guards import Guards
from primitive_cache.torch.capture.other_strides import OtherStrides
from primitive_cache.torch.capture.private_api import Dynamo
from primitive_cache.torch.capture.recovery import Recovery
from primitive_cache.torch.capture.shape_guards import ShapeGuards
from primitive_cache.torch.lowering import Lowered
from primitive_cache.torch.runtime import caches

#: Dynamo's code calls the graph by a global whose name begins so.
GRAPH_NAME = "__compiled_fn"


class Capture(NamedTuple):
    """What a capture has found. It holds no tensor or module, and is what a folder keeps."""

    #: Dynamo's code in place of `forward`, which calls the graph and then has all other effects.
    code: CodeType
    names: dict[str, Any]
    lowered: Lowered
    recovery: Recovery
    #: The text of `shape_guards.program`.
    sizes: str
    #: The code that was traced, and the places of PyTorch's functions that the graph calls.
    traced: Sequence[CodeType]
    functions: list[tuple[Any, str]]
    #: Those of the arguments, if other ones may be copied to them.
    orders: dict[int | str, Dims]
    #: Whether a batch of one, if it needs a graph of its own, is worth that before it comes.
    is_large: bool
    #: The names of the tensors whose batch may have any size, 1 included.
    batches: list[str]


def scope_of(names: dict[str, Any], module: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call as guards name its parts."""
    return {"L": {"module": module, "args": args, "kwargs": kwargs}, "G": names}


class Captured:
    def __init__(
        self, dynamo: Dynamo, capture: Capture, guards: Guards, assumptions: Assumptions
    ) -> None:
        self.loader, self.is_large = capture.lowered.loader, capture.is_large
        self.batches = capture.batches
        self.other_strides = OtherStrides(capture.orders) if capture.orders else None
        self._guards, self._sizes = guards, ShapeGuards(capture.sizes)
        self._names, self.assumptions = capture.names, assumptions
        graph = torch.compiler.disable(  # type: ignore[no-untyped-call]
            partial(capture.recovery.run, capture.lowered.function)
        )
        called = {name: graph for name in capture.code.co_names if name.startswith(GRAPH_NAME)}
        self._function = dynamo.run_only(FunctionType(capture.code, capture.names | called))

    def fits(self, *call: Any) -> bool:
        scope = scope_of(self._names, *call)
        return self._sizes.failure(scope) == "" and self._guards.hold(scope["L"])

    def wrong_size(self, *call: Any) -> str:
        return self._sizes.failure(scope_of(self._names, *call)) or ""

    def wrong_value(self, *call: Any) -> str:
        return self._guards.failure(scope_of(self._names, *call)["L"])

    def run(self, *call: Any) -> Any:
        """Answer a call that fits. `StaleError` and `RerunError` leave no effect."""
        self.assumptions.verify(scope_of(self._names, *call))
        try:
            return self._function(*call)
        finally:
            caches.settle()
