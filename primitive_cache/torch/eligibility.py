"""Which tensors, calls and layers we may answer for. PyTorch's own code gets all others."""

from __future__ import annotations

import functools
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import has_torch_function_unary

from primitive_cache.torch import internals

OWN_FORWARD = "the layer's class has its own forward"
GRADIENTS = "gradients are on", "call it under torch.inference_mode()"

#: For each layer of `torch.nn` that we stand in for, the function that it calls.
_KERNELS: dict[type, tuple[Any, str]] = {
    nn.Linear: (functional, "linear"),
    nn.Conv1d: (functional, "conv1d"),
    nn.Conv2d: (functional, "conv2d"),
    nn.ConvTranspose1d: (functional, "conv_transpose1d"),
    nn.ConvTranspose2d: (functional, "conv_transpose2d"),
}
ONLY_PLANNED = nn.MultiheadAttention, nn.Conv3d, nn.ConvTranspose3d, nn.LSTM, nn.GRU
_GPT2_LINEAR = "transformers.pytorch_utils", "Conv1D"
_PYTORCHS_FOLDER = f"{Path(torch.__file__).parent}/"
# PyTorch 2.6 has only the second, which an export makes true too.
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
_is_tracing = getattr(torch.jit, "is_tracing", bool)
_unpack_dual: Any = forward_ad.unpack_dual
_PLAIN = torch.empty(0, device="cpu")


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


def is_stock(function: Any) -> bool:
    """Whether a function is PyTorch's own. `functools.wraps` would copy its `__module__`."""
    if inspect.isfunction(function):
        return function.__code__.co_filename.startswith(_PYTORCHS_FOLDER)
    return inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)


def interference() -> tuple[str, str | None] | None:
    """If something casts, traces, transforms or watches the operators, return that and a cure."""
    if torch.is_autocast_enabled("cpu"):
        return (
            "autocast is on",
            "call it outside torch.autocast, and pass precision='bfloat16' to optimize",
        )
    if internals.has_global_hooks():
        return "all modules have a hook", "remove the global hook"
    if has_torch_function_unary(_PLAIN) and not _is_exporting():
        return (
            "a mode such as torch.set_default_device sees every operation",
            "call torch.set_default_device(None) first",
        )
    if (
        _is_exporting()
        or _is_tracing()
        or internals.is_transforming()
        or internals.dispatch_modes()
        or _unpack_dual(_PLAIN).primal is not _PLAIN  # It is a view in a dual level.
    ):
        return "PyTorch traces or transforms it", None
    return None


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


def base_class(module: nn.Module) -> Any:
    """Return the layer that we can stand in for, of which `module` is an instance, or None."""
    for kind in type(module).__mro__:
        if kind in _KERNELS or (kind.__module__, kind.__name__) == _GPT2_LINEAR:
            return kind
    return None


def is_only_planned(module: nn.Module) -> bool:
    """Whether plans take a layer that we cannot stand in for."""
    return isinstance(module, ONLY_PLANNED) and not getattr(module, "proj_size", 0)


def is_quantized(module: nn.Module) -> bool:
    """Whether `torch.ao` or torchao has quantized a layer."""
    home, weights = type(module).__module__, module.parameters(recurse=False)
    is_swapped = home.startswith("torch.ao.nn.") and "quantized" in home
    return is_swapped or any(type(w).__module__.startswith("torchao.") for w in weights)


def has_products(module: nn.Module) -> bool:
    return bool(base_class(module)) or is_only_planned(module)


def sources(module: Any) -> list[Any] | None:
    """Return the tensors that weight and bias are made of, or None if that is not known."""
    own = module._parameters
    if "bias" not in own or module.bias is not own["bias"]:
        return None
    if "weight" in own:
        return [own["weight"], own["bias"]] if module.weight is own["weight"] else None
    if weight_norm_hook(module):
        return [own.get("weight_g"), own.get("weight_v"), own["bias"]]
    chain: Any = dict(getattr(module, "parametrizations", {}).items()).get("weight", ())
    if [type(link) for link in chain] == [_weight_norm_class()]:
        return [chain.original0, chain.original1, own["bias"]]
    return None


@functools.cache
def _weight_norm_class() -> type:
    module: Any = nn.Module()
    with torch.inference_mode(False):
        module.weight = nn.Parameter(torch.ones(1, 1, device="cpu"))
        return type(parametrizations.weight_norm(module).parametrizations.weight[0])


def code_of(module: nn.Module) -> list[tuple[Any, str]] | None:
    """Return where a layer finds the code that we stand in for, or None if that was replaced."""
    if (base := base_class(module)) is None or type(module).forward is not base.forward:
        return None
    # `functools.wraps` would copy `__module__`.
    if getattr(base.forward, "__globals__", {}).get("__name__") != base.__module__:
        return None
    helpers = [name for name in base.forward.__code__.co_names if callable(getattr(base, name, 0))]
    helpers = [name for name in helpers if not hasattr(nn.Module, name)]
    kernel = _KERNELS.get(base, (torch, "addmm"))
    for name in helpers:
        if name in vars(module) or not is_stock(getattr(type(module), name)):
            return None
    places = [(type(module), name) for name in ("forward", *helpers)]
    return [*places, kernel] if inspect.isbuiltin(getattr(*kernel)) else None


def obstacle(module: nn.Module) -> str | None:
    """Return why a layer of a supported class must stay with PyTorch, if it must."""
    if code_of(module) is None:
        return OWN_FORWARD
    if "forward" in vars(module):
        return "its forward was replaced"
    if has_hooks(module):
        return "it has hooks"
    if (tensors := sources(module)) is None:
        return "its weight or bias has an unknown parametrization"
    for tensor in tensors:
        if tensor is not None and not is_plain(tensor):
            return (
                f"its weights are not plain float32 on the CPU ({tensor.dtype} on {tensor.device})"
            )
    return None
