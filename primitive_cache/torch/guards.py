"""When a call must go to PyTorch's own code."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as hooks
from torch.nn.utils.weight_norm import WeightNorm

GRADIENTS = "gradients are on", "call it under torch.inference_mode()"
# PyTorch 2.6 has only the second, which an export makes true too.
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)


def is_plain(tensor: Any) -> bool:
    return is_strided(tensor) and tensor.dtype is torch.float32


def is_strided(tensor: Any) -> bool:
    """Whether this is an ordinary tensor on the CPU."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
    )


def is_eager() -> bool:
    """Whether nothing casts, traces, transforms or watches the operators now."""
    return not (
        _is_exporting()
        or torch.is_autocast_enabled("cpu")
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
    )


def interference() -> tuple[str, str | None]:
    """Return why `is_eager` is false, and the cure if a user may have missed it."""
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on", "call it outside torch.autocast"
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return "all modules have a hook", "remove the global hook"
    if torch._C._is_torch_function_mode_enabled() and not _is_exporting():
        return (
            "a mode such as torch.set_default_device sees every operation",
            "call torch.set_default_device(None) first",
        )
    return "PyTorch traces or transforms it", None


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


def has_foreign_hooks(module: nn.Module) -> bool:
    """Whether a hook is the user's own. Those of transformers only collect outputs on request."""
    hooked = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(
        type(hook) is not WeightNorm
        and not str(getattr(hook, "__module__", "")).startswith("transformers.")
        for hook in hooked
    )


def count_hooks(model: nn.Module) -> int:
    return sum(len(module._forward_hooks) for module in model.modules())
