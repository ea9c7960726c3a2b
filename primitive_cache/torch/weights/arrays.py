"""NumPy views of tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.ir import tensors
from primitive_cache.ir.dtypes import numpy_dtype
from primitive_cache.torch import internals


def share(tensor: Tensor) -> Any:
    """PyTorch takes this for a write. Unlike `tensor.numpy()`, it leaves the tensor resizable."""
    return np.from_dlpack(_Capsule(torch.to_dlpack(tensor)))  # type: ignore[attr-defined]


class _Capsule(NamedTuple):
    """Hands NumPy a ready capsule, since `Tensor.__dlpack__` spends microseconds on checks."""

    capsule: Any

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def borrow(tensor: Tensor, address: int) -> Any:
    """Return a view of a tensor that starts at `address`. The caller keeps the tensor alive."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    return array_at([address], tensors.Tensor(tuple(tensor.shape), tensor.stride(), dtype))


def as_array(tensor: Tensor) -> Any:
    """Read a weight, or what a recipe has made of weights, without counting as a write."""
    if internals.is_copy_on_write(tensor):
        return borrow(tensor, tensor.const_data_ptr())  # type: ignore[attr-defined]
    if tensor.dtype is torch.bfloat16:
        return share(tensor.detach().view(torch.int16)).view(numpy_dtype("bfloat16"))
    return share(tensor.detach())
