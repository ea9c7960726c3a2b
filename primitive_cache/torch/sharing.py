"""NumPy views of tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def share(tensor: Tensor) -> Any:
    # `tensor.numpy()` would forbid resizing the caller's tensor from then on.
    return np.from_dlpack(_Capsule(torch.to_dlpack(tensor)))  # type: ignore[attr-defined]


class _Capsule(NamedTuple):
    """Hands NumPy a ready capsule: `Tensor.__dlpack__` spends microseconds on checks made above."""

    capsule: Any

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule
