"""Operators without weights that a traced graph runs on our kernels."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch.nn import functional

from primitive_cache.ops import elementwise, pooling
from primitive_cache.torch import guards
from primitive_cache.torch.replacement import follow_thread_count, is_channels_last
from primitive_cache.torch.sharing import share


def gelu(x: Any, approximate: str) -> Any:
    """PyTorch gives GELU to its own oneDNN, whose cache would then grow with every size."""
    if guards.is_plain(x) and x.is_contiguous():
        follow_thread_count()
        with suppress(ValueError):
            return torch.from_numpy(elementwise.gelu(share(x), approximate))
    return functional.gelu(x, approximate=approximate)


def max_pool2d(x: Any, *options: Any) -> Any:
    """PyTorch's also finds the indices. oneDNN's skips NaN, so it gets finite input only."""
    if guards.is_plain(x) and is_channels_last(x) and x.sum().isfinite():
        follow_thread_count()
        with suppress(ValueError, TypeError):
            return torch.from_numpy(pooling.max_pool2d(share(x), *options))
    return functional.max_pool2d(x, *options)
