"""Keep a graph's packed weights in step with the tensors that it is called with."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from primitive_cache.backends.onednn.block import bytes_at
from primitive_cache.backends.onednn.plan import address
from primitive_cache.graph.weights import Recipe, Source, Weights, substituted
from primitive_cache.ir.dtypes import numpy_dtype
from primitive_cache.torch import freezing, training
from primitive_cache.torch.sharing import share

_version = operator.attrgetter("_version")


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


def as_array(tensor: Tensor) -> Any:
    if tensor.dtype is torch.bfloat16:
        return share(tensor.detach().view(torch.int16)).view(numpy_dtype("bfloat16"))
    return share(tensor.detach())


class _Tracked(Source):
    """A view of a storage, until it is written to. It keeps neither alive."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.address, self.version = tensor.data_ptr(), tensor._version
        self.counter = training.counter_of(tensor)
        self.count = self.counter.copy()
        self.places = _places(tensor)
        self.sample = bytes_at(self.places)
        #: What must be forgotten with it.
        self.users: weakref.WeakSet[_State] = weakref.WeakSet()
        self._release = freezing.releaser(tensor)

    def is_current(self, tensor: Tensor) -> bool:
        stamp = tensor.data_ptr(), tensor._version, self.counter
        return (
            stamp == (self.address, self.version, self.count)
            and bytes_at(self.places) == self.sample
        )

    def retire(self) -> None:
        super().retire()
        for state in list(self.users):
            state.forget()

    def rest(self) -> None:
        self._release()


def _places(tensor: Tensor) -> Any:
    """Return the addresses of the bytes that are compared at each call.

    A batch normalization changes its buffers unannounced, so those have two more elements.
    """
    starts = [tensor.data_ptr()]
    if tensor.dtype is torch.float32:
        starts = [address(np.asarray(training.sample(tensor)))]
    if not isinstance(tensor, nn.Parameter) and tensor.is_contiguous():
        ends = tensor.numel() // 2, tensor.numel() - 1
        starts += [tensor.data_ptr() + at * tensor.element_size() for at in ends]
    return np.add.outer(starts, np.arange(tensor.element_size())).ravel()


_tracked: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, _Tracked]] = (
    weakref.WeakKeyDictionary()
)


def _retire(views: dict[Any, _Tracked]) -> None:
    while views:
        views.popitem()[1].retire()


def _source(tensor: Tensor) -> _Tracked:
    storage = tensor.untyped_storage()
    views = _tracked.setdefault(storage, fresh := dict[Any, _Tracked]())
    if views is fresh:
        weakref.finalize(storage, _retire, views).atexit = False
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    if (source := views.get(view)) and not source.is_current(tensor):
        views.pop(view, source).retire()
    return views.get(view) or views.setdefault(view, _Tracked(tensor))


def repack(tensor: Tensor) -> None:
    """Drop what graphs have made of this tensor's memory."""
    _retire(_tracked.get(tensor.untyped_storage(), {}))


class _State:
    """One model's weights in one graph."""

    def __init__(
        self, tensors: Sequence[Tensor], recipes: list[list[Recipe]], forget: Callable[[], object]
    ) -> None:
        self.forget = forget
        sources = list(map(_source, tensors))
        self.positions: dict[Source, int] = {source: at for at, source in enumerate(sources)}
        self.versions = [source.version for source in sources]
        self.counters = [source.counter for source in sources]
        self.counts = [source.count for source in sources]
        self.places = np.concatenate([source.places for source in sources])
        self.samples = b"".join(source.sample for source in sources)

        def leaf(value: Any) -> Any:
            return sources[value.position] if isinstance(value, Given) else value

        self.weights = [Weights([substituted(r, leaf) for r in each]) for each in recipes]
        for source in sources:
            source.users.add(self)


class Context(NamedTuple):
    """What each plan of one call gets."""

    #: None if PyTorch must answer.
    state: _State | None
    symbols: tuple[int, ...]
    tensors: tuple[Tensor, ...]

    def read(self, source: Source) -> Tensor:
        assert self.state is not None
        return self.tensors[self.state.positions[source]].detach()


class Loader:
    """The first node of a rewritten graph. Two models of one class may share that."""

    __name__ = "load"

    def __init__(self) -> None:
        #: Those of each plan, whose leaves are `Given`.
        self.recipes: list[list[Recipe]] = []
        #: The shape and dtype of each tensor.
        self.forms: list[tuple[Any, ...]] = []
        self._states: dict[tuple[int, ...], _State] = {}

    def __call__(self, symbols: tuple[int, ...], *tensors: Tensor) -> Context:
        addresses = tuple(map(Tensor.data_ptr, tensors))
        state = self._states.get(addresses)
        if (
            state is None
            or state.versions != list(map(_version, tensors))
            or state.counters != state.counts
            or state.samples != bytes_at(state.places)
        ):
            del state  # So that stale copies go before new ones are made.
            return Context(self._load(addresses, tensors), symbols, tensors)
        return Context(state, symbols, tensors)

    def _load(self, addresses: tuple[int, ...], tensors: Sequence[Tensor]) -> _State | None:
        states = self._states
        states.pop(addresses, None)
        if [(t.shape, t.dtype) for t in tensors] != self.forms or not all(addresses):
            return None
        if any(t.is_inference() or not t.is_cpu for t in tensors):
            return None
        state = states[addresses] = _State(
            tensors, self.recipes, lambda: states.pop(addresses, None)
        )
        return state
