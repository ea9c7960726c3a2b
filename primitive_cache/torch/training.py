"""Notice the writes by which training changes weights without changing their `_version`.

Fused optimizers write like that, as does all code that goes through `.data`.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from primitive_cache.torch import guards
from primitive_cache.torch.sharing import share

# A counter for each watched storage, so tied weights and views share one.
_counters: weakref.WeakKeyDictionary[torch.UntypedStorage, list[int]] = weakref.WeakKeyDictionary()


class Watch:
    """`now` equals `then` until training may have changed one of the tensors.

    Make it before reading them. `now` points into their memory: check their addresses first.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        counters = list(map(counter_of, tensors))
        samples = [sample(t) for t in tensors if t.is_floating_point() and t.numel()]
        self.now = [*counters, *samples]
        self.then = [*map(list, counters), *map(bytes, samples)]


def counter_of(tensor: Tensor) -> list[int]:
    """Return a list whose number grows when training may have changed the tensor."""
    hooks = tensor._post_accumulate_grad_hooks or {}
    if tensor.requires_grad and tensor.is_leaf and _after_backward not in hooks.values():
        tensor.register_post_accumulate_grad_hook(_after_backward)  # type: ignore[no-untyped-call]
    return _counters.setdefault(tensor.untyped_storage(), [0])


def sample(tensor: Tensor) -> memoryview:
    """Return a view of the element that a step by hand would change most, or else of the first.

    Nothing announces such a step, which may come long after its `backward`.
    """
    grad: Any = tensor.grad if tensor.is_leaf else None
    known = guards.is_plain(grad) and grad.shape == tensor.shape
    index = np.unravel_index(np.abs(share(grad)).argmax() if known else 0, tensor.shape)
    return memoryview(share(tensor.detach())[*index, None].view(np.uint8))


def expire(tensors: Iterable[Tensor]) -> None:
    """End every watch on the memory of these tensors."""
    for tensor in (t for t in tensors if t.layout is torch.strided):
        with suppress(
            RuntimeError, ValueError
        ):  # Inside a `torch.func` transform it has no storage.
            if counter := _counters.get(tensor.untyped_storage()):
                counter[0] += 1


def _after_backward(tensor: Tensor) -> None:
    """Sees the training that bypasses our layers: by a tied module, or compiled."""
    if not torch.compiler.is_compiling():
        expire([tensor])


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # This runs for every optimizer in the process, so it must not break a graph that Dynamo traces.
    # Such a graph counts its writes in `_version`, and a fused step is never part of one.
    if not torch.compiler.is_compiling() or any(g.get("fused") for g in optimizer.param_groups):
        _expire_parameters(optimizer)


@_disable_dynamo
def _expire_parameters(optimizer: Optimizer) -> None:
    if not _counters:
        return
    spares_frozen = type(optimizer).__module__.startswith("torch.optim.")
    for group in optimizer.param_groups:
        expire(
            p for p in group["params"] if not spares_frozen or p.requires_grad or p.grad is not None
        )


register_optimizer_step_post_hook(_after_step)
