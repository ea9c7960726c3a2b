"""The private functions of PyTorch's that single layers need too, each with its reason.

Dynamo's are in `capture/private_api.py`. A function that this PyTorch lacks gets a substitute that
is safe for single layers, and nothing is captured.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

missing: list[str] = []


def _resolved(path: str, substitute: Callable[..., Any]) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.append(path.replace(":", "."))
        return substitute
    return function


def _never(*arguments: Any) -> bool:
    return False


def _plain_format(tensor: Tensor) -> torch.memory_format:
    is_last = tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()
    return torch.channels_last if is_last else torch.contiguous_format


# The copy-on-write flag is the only exact sign that nothing has written to a storage.
lazy_clone = _resolved("torch:_lazy_clone", _never)
is_copy_on_write = _resolved("torch._C:_is_cow_tensor", _never)
# A NumPy view that is older than the flag writes unseen, but it counts as a user of the storage.
_storage_users = _resolved("torch._C:_storage_Use_Count", lambda handle: float("inf"))
# These modes and hooks must see each operation or module, and nothing public says that one is on.
is_transforming = _resolved("torch._C:_are_functorch_transforms_active", _never)
dispatch_modes = _resolved("torch._C:_len_torch_dispatch_stack", _never)
has_global_hooks = _resolved("torch.nn.modules.module:_has_any_global_hook", _never)
# A convolution chooses its result's layout by this rule, which `is_contiguous` does not follow.
suggest_memory_format = _resolved("torch._prims_common:suggest_memory_format", _plain_format)


def count_tensors(storage: torch.UntypedStorage) -> float:
    """Return how many tensors and exported views lie in a storage, or infinity if unknown."""
    try:
        return float(_storage_users(storage._cdata) - 1)  # Its Python object is a user too.
    except (AttributeError, TypeError):
        return float("inf")


def may_be_viewed(tensor: Tensor) -> bool:
    """Whether another object may already point into a tensor's memory."""
    storage = tensor.untyped_storage()
    if (count := count_tensors(storage)) < float("inf"):
        return count > 1
    # Older CPU builds cannot count. Their only writable view is `numpy()`, which forbids resizing.
    return not storage.resizable() or storage.nbytes() != tensor.nbytes
