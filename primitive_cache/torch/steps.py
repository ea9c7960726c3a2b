"""A traced `forward` as a list of steps, which can be copied and pickled with its module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from primitive_cache.torch import guards
from primitive_cache.torch.replacement import Kernel
from primitive_cache.torch.tracing import Snapshot


class Ref(NamedTuple):
    """The result of an earlier step, or in slot 0 the inputs."""

    slot: int


class Step(NamedTuple):
    slot: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The slots that no later step reads.
    last_uses: tuple[int, ...] = ()


def _resolve(value: Any, slots: dict[int, Any]) -> Any:
    kind = type(value)
    if kind is Ref:
        return slots[value.slot]
    if kind is tuple or kind is list:
        return kind([_resolve(item, slots) for item in value])
    if kind is dict:
        return {key: _resolve(item, slots) for key, item in value.items()}
    if kind is slice:
        return slice(*_resolve((value.start, value.stop, value.step), slots))
    return value


def execute(steps: Sequence[Step], slots: dict[int, Any]) -> Any:
    for slot, function, args, kwargs, last_uses in steps:
        slots[slot] = function(*_resolve(args, slots), **(kwargs and _resolve(kwargs, slots)))
        for used in last_uses:
            del slots[used]
    return slots[steps[-1].slot]


def call_method(name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)


def attribute(module: nn.Module, path: str) -> Any:
    return functools.reduce(getattr, path.split(".")[1:], module)


def identity(value: Any) -> Any:
    return value


class Fused:
    """A layer and the steps that it absorbs. Those run as they were if the kernel declines."""

    def __init__(
        self, kernel: Kernel, originals: list[Step], operands: list[int], leader: int, relaid: bool
    ) -> None:
        self.kernel = kernel
        self._originals = originals
        self._operands = operands
        #: The operand whose layout the result follows: the input, or a residual that comes first.
        self._leader = leader
        #: Whether that may be channels-last where eager PyTorch's would not be.
        self._relaid = relaid

    def __call__(self, channels_last: bool | None, x: Any, *residual: Any) -> Any:
        # A sum takes even an unusual layout from its first operand, and only PyTorch knows how.
        if self._relaid or not self._leader or _is_usual(residual[0], self.kernel.is_convolution):
            result = self.kernel.run(x, *residual, channels_last=channels_last)
            if result is not None:
                return result
        result = execute(self._originals, dict(zip(self._operands, (x, *residual), strict=True)))
        if self._relaid and not channels_last and isinstance(result, Tensor):
            return result.contiguous()
        return result


def _is_usual(tensor: Any, convolves: bool) -> bool:
    return guards.is_plain(tensor) and (
        tensor.is_contiguous()
        or (convolves and tensor.is_contiguous(memory_format=torch.channels_last))
    )


class GraphForward:
    """Stands in for a module's `forward` while the module is as it was when it was traced."""

    def __init__(self, module: nn.Module, steps: list[Step], arity: int) -> None:
        self.module = module
        self.steps = steps
        self._arity = arity
        self._snapshots: list[Snapshot] = []

    @property
    def __wrapped__(self) -> Any:
        """Lets `inspect.signature` see the module's own arguments."""
        return type(self.module).forward.__get__(self.module)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.function.kernel for step in self.steps if isinstance(step.function, Fused)]

    def watch(self) -> None:
        self._snapshots = list(map(Snapshot, self.module.modules()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            guards.is_eager()
            and len(args) == self._arity
            and not (kwargs or torch.is_grad_enabled())
            and all(type(arg) is Tensor for arg in args)
            and all(map(Snapshot.holds, self._snapshots))
        ):
            return execute(self.steps, {0: args})
        if guards.may_train():
            for kernel in self.kernels:
                kernel.expect_training()
        return type(self.module).forward(self.module, *args, **kwargs)
