"""When a call must go to PyTorch's own code."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as hooks
from torch.nn.utils.weight_norm import WeightNorm


def is_plain(tensor: Any) -> bool:
    """Whether this is an ordinary float32 tensor on the CPU."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
    )


def is_eager() -> bool:
    """Whether nothing casts, traces, transforms or watches the operators now."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
    )


def may_train() -> bool:
    """Whether gradients are on, outside `torch.compile`, which must not trace our bookkeeping."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def weight_norm_hook(module: nn.Module) -> WeightNorm | None:
    """Return the hook by which the older `torch.nn.utils.weight_norm` makes the weight."""
    for hook in module._forward_pre_hooks.values():
        if type(hook) is WeightNorm and hook.name == "weight":
            return hook
    return None


def has_hooks(module: nn.Module) -> bool:
    before = module._forward_pre_hooks
    return bool(
        module._forward_hooks or (before and (len(before) > 1 or not weight_norm_hook(module)))
    )
