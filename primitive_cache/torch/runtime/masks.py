"""Attention's boolean masks. Most hide nothing, yet take a dozen small operations to build."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primitive_cache.torch.weights.arrays import share

_LARGEST_INPUT, _MOST_REMEMBERED = 512, 256
_CPU = torch.device("cpu")


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Return a boolean mask as one that is added, or None if it hides nothing."""
    if mask.all():
        return None
    return torch.zeros(mask.shape, dtype=dtype, device=_CPU).masked_fill_(~mask, -torch.inf)


class Recalled:
    """Builds an additive mask, and remembers the sizes and small tensors for which it is None."""

    __name__ = "mask"

    def __init__(self, build: Callable[..., Tensor | None]) -> None:
        self._build = build
        self._idle: set[tuple[Any, ...]] = set()

    def __call__(self, *inputs: Any) -> Tensor | None:
        values = []
        for x in inputs:
            if not isinstance(x, Tensor):
                values.append(x)
            elif x.numel() > _LARGEST_INPUT:
                return self._build(*inputs)
            else:
                values.append((x.shape, share(x).tobytes()))
        if (key := tuple(values)) in self._idle:
            return None
        if (mask := self._build(*inputs)) is None:
            if len(self._idle) >= _MOST_REMEMBERED:
                self._idle = set()
            self._idle.add(key)
        return mask
