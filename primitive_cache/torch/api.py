"""`optimize`, and what it leaves on a model."""

from __future__ import annotations

import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import nn

from primitive_cache.backends.onednn import pages
from primitive_cache.backends.onednn.backend import OneDnn, usable_precision
from primitive_cache.backends.onednn.binding import library
from primitive_cache.caching import context
from primitive_cache.recordings import folder
from primitive_cache.torch import capture, eligibility, model_copy, stand_in
from primitive_cache.torch.capture.self_check import TOO_OLD
from primitive_cache.torch.report import Expectation, Report, Stats
from primitive_cache.torch.single_layers import LayerForward
from primitive_cache.torch.weights import offload, tracker

M = TypeVar("M", bound=nn.Module)

_SUMMARY = "_primitive_cache_summary"
# Between PyTorch's large buffers, an entry holds back several times its own size of heap.
_PAR_SIZE = 384
# A part with this share of the weights may be called by itself, as an encoder is by `generate`.
_LARGE_PART = 0.2
_COMPILED = "torch.compile runs it"
_TABLES = nn.Embedding, nn.EmbeddingBag
_OTHER_PRODUCTS = nn.RNNBase, nn.RNNCellBase, nn.Bilinear


def optimize(
    model: M,
    *,
    inplace: bool = False,
    fuse: bool = True,
    freeze: bool = False,
    precision: str = "float32",
    skip_padding: bool = False,
) -> M:
    """Return a model that runs on our operators and cache.

    It keeps its class, modules and `state_dict`. Calls that we cannot answer exactly as PyTorch
    would, such as those that need gradients, still go to PyTorch. With `fuse`, the first call
    captures the model, which then runs as whole plans. With `freeze`, its original weights
    leave memory for a temporary file.

    With the `precision` "int8" or "bfloat16", its large layers multiply in that. With
    `skip_padding`, padded positions are not computed, and its results have zeros there.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if skip_padding not in (False, True):
        raise TypeError(f"skip_padding must be True or False, not {skip_padding!r}")
    if skip_padding and not fuse:
        raise ValueError("skip_padding=True needs fuse=True, since only a capture finds the mask")
    library.load()  # A missing library or a bad variable should be an error now, not a slow model.
    folder.configured()
    lowered = usable_precision(precision)
    context.current().set_par_size(_PAR_SIZE)
    no_capture = capture.obstacle() if fuse else ""
    fuse = fuse and not no_capture
    model, report = model if inplace else model_copy.clone(model), Report()
    report.precision, report.skips_padding = lowered, bool(skip_padding)
    repack(model)
    if freeze:
        _freeze(model, report)
    offload.leave_checkpoints(_tensors(model))
    for module in model.modules():
        stand_in.remove(module)
        vars(module).pop(_SUMMARY, None)
    vars(model)[_SUMMARY] = report
    left = _replace_layers(model, report, fuse)
    if fuse:
        total = sum(
            size for name, size in report.sizes.items() if report.expected[name] != "unknown"
        )
        for name, module in model.named_modules():
            is_large = _count(module) >= _LARGE_PART * total and not isinstance(
                module, nn.ModuleList
            )
            if module is model or is_large:
                capture.install(module, report, name)
    if no_capture:
        report.layers[f"captured nothing, because {no_capture}"] = [""]
        if no_capture != TOO_OLD:
            report.warn_of_single_layers(no_capture)
    if any(map(eligibility.is_quantized, model.modules())):
        report.warn(
            "PyTorch has quantized layers of this model, which stay on its kernels: "
            "optimize the float32 model with precision='int8' instead"
        )
    elif lowered and not any(p.dtype is torch.float32 for p in _weights(model)):
        report.warn(
            f"precision={lowered!r} needs float32 weights: load it with dtype=torch.float32"
        )
    cause = left.most_common(1)[0][0] if left else "it has no convolution or linear layer"
    report.warn_if_idle(cause, _cure(cause))
    logging.getLogger("primitive_cache").info("%s", report)
    return model


def _freeze(model: nn.Module, report: Report) -> None:
    left = set(offload.freeze(_tensors(model)))
    pages.trim_heap()
    if names := [name for name, weight in model.named_parameters() if weight in left]:
        cause = "another tensor or process shares their memory"
        cure = "delete any state_dict, view or result with gradients, and optimize again"
        if all(weight.is_inference() for weight in left):
            cause, cure = "they were made in inference mode", "load the model outside it"
        report.layers[f"did not freeze weights, because {cause}"] = names
        warnings.warn(
            f"freeze=True leaves {len(names)} weights in memory, such as {names[0]}, "
            f"because {cause}: {cure}",
            RuntimeWarning,
            stacklevel=3,
        )


def _replace_layers(model: nn.Module, report: Report, fuse: bool) -> Counter[str]:
    """Tell the report of every weight. Return the sizes of those that PyTorch keeps, by cause."""
    expected: dict[int, Expectation] = {}
    compiled = {inner for m in model.modules() if _is_compiled(m) for inner in m.modules()}
    left = Counter[str]()
    for name, module, obstacle in list(_products(model)):
        kind = (eligibility.base_class(module) or type(module)).__name__
        is_planned = fuse and _plans_take(module, model)
        reason = _COMPILED if module in compiled else "" if is_planned else obstacle
        note = f"left {kind}, because {reason}" if reason else f"replaced {kind}"
        if not reason and obstacle == eligibility.OWN_FORWARD:
            note = f"left {kind} to the capture, because {obstacle}"
        report.layers.setdefault(note, []).append(name)
        expectation: Expectation = (
            "pytorch" if reason else "ours if captured" if obstacle else "ours"
        )
        expected |= dict.fromkeys(map(id, _weights(module)), expectation)
        if reason:
            left[reason] += sum(weight.numel() for weight in _weights(module))
        if not obstacle:
            LayerForward(module, report, name)
    tables = {id(w) for m in model.modules() if isinstance(m, _TABLES) for w in m.parameters()}
    first_names: dict[int, str] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if (first := first_names.setdefault(id(weight), name)) != name:
            report.first_names[name] = first
        elif _is_matrix(weight) and (id(weight) in expected or id(weight) not in tables):
            report.sizes[name] = weight.numel()
            report.expected[name] = expected.get(id(weight), "unknown")
    return left


def _is_compiled(module: nn.Module) -> bool:
    is_wrapper = "get_compiler_config" in vars(module) or type(module).__name__ == "OptimizedModule"
    return is_wrapper or getattr(module, "_compiled_call_impl", None) is not None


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
        if eligibility.is_only_planned(module):
            kind = next(
                kind for kind in eligibility.ONLY_PLANNED if isinstance(module, kind)
            ).__name__
            yield name, module, f"{kind} runs on our kernels only inside a captured model"
        elif eligibility.base_class(module) and module not in unused:
            yield name, module, eligibility.obstacle(module) or ""
        elif isinstance(module, _OTHER_PRODUCTS):
            yield name, module, f"{type(module).__name__} is not supported"


def _plans_take(module: nn.Module, model: nn.Module) -> bool:
    """Whether a capture of `model` takes a module that no single layer may stand in for."""
    kinds = {(weight.dtype, weight.is_cpu) for weight in _weights(module)}
    is_short = kinds == {(torch.bfloat16, True)} and "bfloat16" in OneDnn().dtypes()
    if eligibility.is_only_planned(module):
        is_short &= not isinstance(module, nn.RNNBase)
        is_alone = module is model and isinstance(module, nn.MultiheadAttention)
        return not is_alone and (is_short or kinds == {(torch.float32, True)})
    if module is model or not eligibility.base_class(module):
        return False
    is_own = eligibility.obstacle(module) == eligibility.OWN_FORWARD
    return is_short or (is_own and kinds == {(torch.float32, True)})


def _is_matrix(weight: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.ndim > 1


def _weights(module: nn.Module) -> list[torch.Tensor]:
    return list(filter(_is_matrix, module.parameters()))


def _count(module: nn.Module) -> int:
    ours = (m for m in module.modules() if eligibility.has_products(m))
    return sum(w.numel() for w in {w: None for m in ours for w in _weights(m)})


def _tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return (t for t in tensors if eligibility.is_strided(t))


def _report_of(model: nn.Module) -> Report | str:
    """Release e5c9e04 saved only the text."""
    if _SUMMARY not in getattr(model, "__dict__", ()):
        raise ValueError("this model did not come from optimize()")
    report: Report | str = vars(model)[_SUMMARY]
    return report


def reports_in(model: nn.Module) -> list[Report]:
    """Return those of all its optimized parts."""
    found = (vars(module).get(_SUMMARY) for module in model.modules())
    return [report for report in found if isinstance(report, Report)]


def summary(model: nn.Module) -> str:
    """Say what share of this model runs on our kernels, and why any part or call does not."""
    return str(_report_of(model))


def stats(model: nn.Module) -> Stats:
    """Return what `summary` says, as a dict that `json.dumps` takes."""
    if isinstance(report := _report_of(model), str):
        raise ValueError("this model was saved without its counts: pass it to optimize() again")
    return report.stats()


def seal(model: nn.Module) -> None:
    """End the warm-up. From now on no call waits for a capture: a new kind runs layer by layer."""
    if not (reports := reports_in(model) if isinstance(model, nn.Module) else []):
        raise ValueError("this model did not come from optimize()")
    for report in reports:
        report.is_sealed = True


def repack(model: nn.Module) -> None:
    """Drop the packed weights. A frozen model needs this after a write through `.data` or NumPy."""
    tracker.retire(_tensors(model))
