"""Keep a graph's packed weights in step with the tensors that it is called with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from primitive_cache.backends.onednn.arena import Lease
from primitive_cache.backends.protocol import Packing
from primitive_cache.graph.weights import Recipe, substituted
from primitive_cache.torch import internals
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime.threads import follow_thread_count
from primitive_cache.torch.weights import store, tracker


@dataclass(frozen=True)
class Given:
    """In a recipe, the tensor at this position among a graph's weights."""

    position: int


@dataclass(frozen=True)
class Call:
    """A step of a recipe that PyTorch computes."""

    target: Any
    names: tuple[str, ...]

    def __call__(self, *arguments: Any) -> Any:
        count = len(arguments) - len(self.names)
        function = getattr(Tensor, self.target) if isinstance(self.target, str) else self.target
        return function(*arguments[:count], **dict(zip(self.names, arguments[count:], strict=True)))


class State:
    """One model's weights in one graph, for as long as none of them changes."""

    def __init__(self, tensors: Sequence[Tensor], kept: set[store.Stored]) -> None:
        self.watches = list(map(tracker.watch, tensors))
        self._are_flagged = [watch.needs_only_flag for watch in self.watches]
        self._are_counted = [watch.count is not None for watch in self.watches]
        self._counts = [watch.count for watch in compress(self.watches, self._are_counted)]
        kinds = enumerate(zip(self._are_flagged, self._are_counted, strict=True))
        self.others = [at for at, kind in kinds if not any(kind)]
        #: What each subgraph has worked out for these weights.
        self.notes: dict[object, Any] = {}
        self._kept = kept
        self._held: list[store.Stored] = []  # A running call holds the state, and so these.

    def is_current(self, tensors: Sequence[Tensor]) -> bool:
        return (
            all(map(internals.is_copy_on_write, compress(tensors, self._are_flagged)))
            and [tensor._version for tensor in compress(tensors, self._are_counted)] == self._counts
            and all(self.watches[at].is_current(tensors[at]) for at in self.others)
        )

    def make(self, recipe: Recipe, packing: Packing | None, tensors: Sequence[Tensor]) -> Any:
        """Return the array for a recipe whose leaves are `Given`."""

        def watch(leaf: Any) -> Any:
            return self.watches[leaf.position] if isinstance(leaf, Given) else leaf

        def tensor(leaf: Any) -> Any:
            return tensors[leaf.position].detach() if isinstance(leaf, Given) else leaf

        stored = store.find(
            substituted(recipe, watch),
            packing,
            lambda: np.asarray(substituted(recipe, tensor, is_evaluated=True), order="C"),
        )
        self._held.append(stored)
        self._kept.add(stored)
        return stored.array


class Context(NamedTuple):
    """What each subgraph of one call gets."""

    #: None if PyTorch must answer.
    state: State | None
    symbols: tuple[int, ...]
    tensors: tuple[Tensor, ...]
    lease: Lease
    #: Gets the arguments of each `entries.find`.
    note_plan: Callable[[Any, Any], None] | None


def end(context: Context) -> None:
    """The last node of a lowered graph."""
    context.lease.end()


class Loader:
    """The first node of a lowered graph. Under `torch.compile`, several models may share that."""

    __name__ = "load"

    def __init__(self, report: Report) -> None:
        #: The shape and dtype of each tensor, and its name.
        self.forms: list[tuple[Any, ...]] = []
        self.names: list[str] = []
        self.note_plan: Callable[[Any, Any], None] | None = None
        self._report = report
        self._states: dict[tuple[int, ...], State] = {}
        self._kept: set[store.Stored] = set()  # So that one weight's change costs only its packing.

    def __call__(self, symbols: tuple[int, ...], *tensors: Tensor) -> Context:
        follow_thread_count()
        addresses = tuple(map(Tensor.const_data_ptr, tensors))  # type: ignore[attr-defined]
        state = self._states.get(addresses)
        if state is None or not state.is_current(tensors):
            state = self._load(addresses, tensors)
        for at in state.others if state else ():
            self._report.compares(self.names[at], state.watches[at].is_compared)  # type: ignore[union-attr]
        return Context(state, symbols, tensors, Lease(), self.note_plan)

    def _load(self, addresses: tuple[int, ...], tensors: Sequence[Tensor]) -> State | None:
        self._states.pop(addresses, None)
        forms = [(t.shape, t.dtype) for t in tensors]
        if forms != self.forms or not all(addresses) or not all(t.is_cpu for t in tensors):
            return None
        state = State(tensors, self._kept)
        for name, watch in zip(self.names, state.watches, strict=True):
            watch.users.add(self)
            self._report.compares(name, watch.is_compared)
        self._states[addresses] = state
        return state

    def drop(self, watch: tracker.Watch) -> None:
        for addresses, state in self._states.copy().items():
            if watch in state.watches:
                self._states.pop(addresses, None)
        self._kept.difference_update([s for s in self._kept.copy() if watch in s.watches])

    def clear(self) -> None:
        self._states.clear()
        self._kept.clear()
