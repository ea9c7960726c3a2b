"""`optimize`, and what it leaves on a model."""

from __future__ import annotations

import functools
import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import nn

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.onednn.binding import library
from primitive_cache.caching import context
from primitive_cache.torch import capture, freezing, replacement, sources
from primitive_cache.torch.capture import CapturedForward
from primitive_cache.torch.copying import clone
from primitive_cache.torch.replacement import LayerForward
from primitive_cache.torch.report import Report

M = TypeVar("M", bound=nn.Module)

_SUMMARY = "_primitive_cache_summary"
# Between PyTorch's large buffers, an entry holds back several times its own size of heap.
_PAR_SIZE = 384
# A part with this share of the weights may be called by itself, as an encoder is by `generate`.
_LARGE_PART = 0.2
_COMPILED = "torch.compile runs it"
_OTHER_PRODUCTS = nn.Conv3d, nn.ConvTranspose3d, nn.RNNBase, nn.RNNCellBase, nn.Bilinear


def optimize(model: M, *, inplace: bool = False, fuse: bool = True, freeze: bool = False) -> M:
    """Return a model that runs on our operators and cache.

    It keeps its class, modules and `state_dict`. Calls that we cannot answer exactly as PyTorch
    would, such as those that need gradients, still go to PyTorch. With `fuse`, the first call
    captures the model, which then runs as whole plans. With `freeze`, its original weights
    leave memory for a temporary file.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    library.load()  # A missing library or a bad variable should be an error now, not a slow model.
    context.current().set_par_size(_PAR_SIZE)
    model = model if inplace else clone(model)
    notes = _freeze(model) if freeze else {}
    for module in model.modules():
        _restore(module)
    is_compiled = "_orig_mod" in model._modules or model._compiled_call_impl is not None
    layers, sizes = [], Counter[str]()
    for name, module, obstacle in _products(model):
        kind = (replacement.base_class(module) or type(module)).__name__
        is_planned = fuse and capture.IS_AVAILABLE and _plans_take(module, model)
        reason = _COMPILED if is_compiled else "" if is_planned else obstacle
        note = f"left {kind}, because {reason}" if reason else f"replaced {kind}"
        notes.setdefault(note, []).append(name)
        sizes[reason] += sum(weight.numel() for weight in _weights(module))
        if not obstacle:
            layers.append(module)
    if fuse and not capture.IS_AVAILABLE:
        notes["captured nothing, because that needs PyTorch 2.13"] = [""]
    total = sizes.total()
    vars(model)[_SUMMARY] = report = Report(notes, sizes.pop("", 0) / (total or 1))
    for module in layers:
        module.forward = LayerForward(module, report)
    if fuse:
        for module in model.modules():
            if module is model or (
                _count(module) >= _LARGE_PART * total and not isinstance(module, nn.ModuleList)
            ):
                capture.install(module, report)
    for module in model.modules():
        if module is model or any(map(_is_replaced, module.modules())):
            vars(module)["__prepare_scriptable__"] = functools.partial(_scriptable, module)
    cause = sizes.most_common(1)[0][0] if sizes else "it has no convolution or linear layer"
    report.warn_if_idle(cause, _cure(cause))
    logging.getLogger("primitive_cache").info("%s", report)
    return model


def _freeze(model: nn.Module) -> dict[str, list[str]]:
    """Return the summary's note on the parameters that had to stay, if any did."""
    repack(model)  # An earlier `optimize` may still hold views of the weights.
    left = set(freezing.freeze(_tensors(model)))
    if not (names := [name for name, weight in model.named_parameters() if weight in left]):
        return {}
    cause = "another tensor or process shares their memory"
    warnings.warn(
        f"freeze=True leaves {len(names)} weights in memory, such as {names[0]}, because {cause}: "
        "if that is a state_dict, a view or a result with gradients, delete it and optimize again",
        RuntimeWarning,
        stacklevel=3,
    )
    return {f"did not freeze weights, because {cause}": names}


def _cure(cause: str) -> str:
    if cause == _COMPILED:
        return "optimize the model without torch.compile"
    if "float32" in cause:
        return "load it with dtype=torch.float32, on the CPU"
    return "see summary(model)"


def _products(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield each module that multiplies by weights, and why no single layer stands in for it."""
    unused = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            yield (
                name,
                module,
                "MultiheadAttention runs on our kernels only inside a captured model",
            )
        elif replacement.base_class(module) and module not in unused:
            yield name, module, replacement.obstacle(module) or ""
        elif isinstance(module, _OTHER_PRODUCTS):
            yield name, module, f"{type(module).__name__} is not supported"


def _plans_take(module: nn.Module, model: nn.Module) -> bool:
    """Whether a capture of `model` takes a module that no single layer may stand in for."""
    kinds = {(weight.dtype, weight.is_cpu) for weight in _weights(module)}
    is_short = kinds == {(torch.bfloat16, True)} and "bfloat16" in OneDnn().dtypes()
    if isinstance(module, nn.MultiheadAttention):
        return module is not model and (is_short or kinds == {(torch.float32, True)})
    return module is not model and is_short and bool(replacement.base_class(module))


def _weights(module: nn.Module) -> list[torch.Tensor]:
    return [p for p in module.parameters() if not nn.parameter.is_lazy(p)]


def _count(module: nn.Module) -> int:
    return sum(
        w.numel() for m in module.modules() if replacement.base_class(m) for w in _weights(m)
    )


def _tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return (t for t in tensors if t.layout is torch.strided and not nn.parameter.is_lazy(t))


def _is_replaced(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), LayerForward | CapturedForward)


def _restore(module: nn.Module) -> None:
    if _is_replaced(module):
        del module.forward
    vars(module).pop("__prepare_scriptable__", None)
    vars(module).pop(_SUMMARY, None)


def _scriptable(module: nn.Module) -> nn.Module:
    """`torch.jit.script` gets a twin without our `forward`, and then asks each of its children."""
    if own := getattr(type(module), "__prepare_scriptable__", None):  # Ours hides it.
        module = own(module)
    if "__prepare_scriptable__" not in vars(module):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules))
    _restore(twin)
    return twin


def summary(model: nn.Module) -> str:
    """Say what share of this model runs on our kernels, and why any part or call does not."""
    if _SUMMARY not in vars(model):
        raise ValueError("this model did not come from optimize()")
    return str(vars(model)[_SUMMARY])


def repack(model: nn.Module) -> None:
    """Drop the packed weights, after a write that nothing announces, such as through `.data`."""
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), LayerForward):
            forward.kernel.forget()
    for tensor in _tensors(model):
        sources.repack(tensor)
