"""A template under construction: its slots, and its steps with their kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.errors import InputError
from primitive_cache.graph.analysis.nan_checks import Check
from primitive_cache.graph.planner import binder
from primitive_cache.graph.planner.binder import Kernel
from primitive_cache.graph.planner.memory import Life
from primitive_cache.ir.tensors import Dims, Tensor, dense_strides

#: The slot of an operand that is left out.
ABSENT = -1


class Assembly:
    def __init__(self) -> None:
        self.slots = 0
        #: Those whose address comes with each call, in that order.
        self.given: list[int] = []
        self.lives: dict[int, Life] = {}
        #: In the order of the graph's weights.
        self.weights: dict[int, Check | None] = {}
        #: Each kernel with its arguments, and its number. Equal layers share these.
        self.kernels: dict[tuple[Any, ...], int] = {}
        #: The kernels that are Python code, and need no binding.
        self.actions: set[Callable[..., Any]] = set()
        #: The number of each step's kernel, and the slots of its operands.
        self.steps: list[tuple[int, Dims]] = []
        #: Whether the temporaries that are made now may become results.
        self.makes_result = False

    def _new(self, shape: Dims, strides: Dims, dtype: str) -> Tensor:
        tensor = Tensor(shape, strides, dtype, self.slots)
        if any(size < 1 for size in shape) or tensor.span * tensor.itemsize > OneDnn.max_bytes:
            raise InputError("a tensor is empty, or takes 2 GiB or more")
        self.slots += 1
        return tensor

    def take(self, like: Tensor) -> Tensor:
        """Return a tensor whose address comes with each call, in the order of these requests."""
        self.given.append((tensor := self._new(*like[:3])).slot)
        return tensor

    def foreign(self, like: Tensor) -> Tensor:
        """Return a tensor whose address the step that writes it gives."""
        return self._new(*like[:3])

    def weight(self, shape: Dims, dtype: str, check: Check | None) -> Tensor:
        if not all(type(size) is int for size in shape):
            raise InputError(f"no weight has the shape {shape}")
        self.weights[(tensor := self._new(shape, dense_strides(shape), dtype)).slot] = check
        return tensor

    def temporary(self, like: Tensor, order: Iterable[int] | None = None) -> Tensor:
        return self.like(like.like(like.shape, order))

    def like(self, dense: Tensor) -> Tensor:
        """Return a temporary with the same strides."""
        tensor, now = self._new(*dense[:3]), len(self.steps)
        self.lives[tensor.slot] = Life(tensor.nbytes, now, now, has_room=not self.makes_result)
        return tensor

    def has_room(self, tensor: Tensor) -> bool:
        return tensor.slot in self.lives and self.lives[tensor.slot].has_room

    def make_room(self, tensor: Tensor) -> None:
        """Let a temporary hold a view that reaches past its end."""
        self.lives[tensor.slot].reaches += ((tensor.offset + tensor.span) * tensor.itemsize,)

    def is_own(self, tensor: Tensor) -> bool:
        """Whether this is the whole of a temporary."""
        life = self.lives.get(tensor.slot)
        return life is not None and life.nbytes == tensor.nbytes and not tensor.offset

    def give(self, tensor: Tensor) -> bool:
        """Let a temporary lie in memory that comes with each call, if it can."""
        if is_possible := self.is_own(tensor) and not self.lives[tensor.slot].reaches:
            del self.lives[tensor.slot]
            self.given.append(tensor.slot)
        return is_possible

    def add(self, kernel: Kernel, *options: Any, on: Sequence[Tensor | None] = ()) -> None:
        """Add a step. Its kernel gets the options, and then the tensors."""
        numbered = [t and t._replace(slot=at) for at, t in enumerate(on)]
        number = self.kernels.setdefault((kernel, *options, *numbered), len(self.kernels))
        for tensor in filter(None, on):
            if life := self.lives.get(tensor.slot):
                life.last = len(self.steps)
        self.steps.append((number, tuple(t.slot if t else ABSENT for t in on)))

    def act(self, function: Callable[..., Any], *options: Any, on: Sequence[Any]) -> None:
        """Add Python code. It gets the options and tensors, their addresses, and a `binder.Call`.

        Its sizes are no part of a schedule, so requests that differ only in those share one.
        """
        self.actions.add(function)
        self.add(function, *options, on=on)

    def by_host(self, name: str, options: Any, *tensors: Tensor | None) -> None:
        """Add a kernel of the host's, which writes to the last tensor."""
        self.act(binder.compute, name, tuple(options), on=tensors)
