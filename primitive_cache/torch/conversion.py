"""`optimize`, and what it leaves on a model."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, TypeVar, cast

from torch import nn

from primitive_cache.backends.onednn.binding import library
from primitive_cache.caching import context
from primitive_cache.errors import UntraceableError
from primitive_cache.torch import replacement, tracing
from primitive_cache.torch.fusion import Compiler
from primitive_cache.torch.replacement import LayerForward
from primitive_cache.torch.steps import GraphForward

M = TypeVar("M", bound=nn.Module)

_SUMMARY = "_primitive_cache_summary"
_MOST_NAMES = 4
# Between PyTorch's large buffers, an entry holds back several times its own size of heap.
_PAR_SIZE = 384


def optimize(model: M, *, inplace: bool = False, fuse: bool = True) -> M:
    """Return a model whose convolutions and linear layers run on our operators and cache.

    It keeps its class, modules and `state_dict`. Calls that we cannot answer exactly as PyTorch
    would, such as those that need gradients, still go to PyTorch. With `fuse`, each part that
    torch.fx can trace also absorbs batch normalization, residual adds and activations.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    library.load()  # A missing library or a bad variable should be an error now, not a slow model.
    context.current().set_par_size(_PAR_SIZE)
    if not inplace:
        model = cast(M, tracing.clone(model))
    for module in model.modules():
        if isinstance(vars(module).get("forward"), LayerForward | GraphForward):
            del module.forward

    notes: dict[str, list[str]] = {}
    layers = set()
    unused = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    for name, module in model.named_modules():
        if base := replacement.base_class(module):
            reason = (
                "MultiheadAttention does not call it"
                if module in unused
                else replacement.obstacle(module)
            )
            note = (
                f"left {base.__name__}, because {reason}" if reason else f"replaced {base.__name__}"
            )
            notes.setdefault(note, []).append(name)
            if not reason:
                layers.add(module)
        elif isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            notes.setdefault("left a 3-d convolution, which is not supported", []).append(name)

    graphs = list(_fuse(model, "", layers, notes, set())) if fuse else []
    forwards: list[Any] = [*map(LayerForward, layers), *graphs]
    for forward in forwards:
        forward.module.forward = forward
    vars(model)[_SUMMARY] = text = (
        "\n".join(_lines(notes)) or "found no convolution or linear layer"
    )
    for graph in graphs:
        graph.watch()
    logging.getLogger("primitive_cache").info("%s", text)
    return model


def _fuse(
    module: nn.Module,
    name: str,
    layers: Collection[nn.Module],
    notes: dict[str, list[str]],
    seen: set[nn.Module],
) -> Iterator[GraphForward]:
    """Trace `module` whole, or else each of its children."""
    if (
        module in seen
        or replacement.base_class(module)
        or not any(m in layers for m in module.modules())
    ):
        return
    seen.add(module)
    prefix = f"{name}." if name else ""
    try:
        if "forward" in vars(module):
            raise UntraceableError("its forward was replaced")
        graph, arity = tracing.trace(module)
    except UntraceableError as reason:
        if type(module).forward is not nn.Module.forward:
            notes.setdefault(f"did not fuse across {type(module).__name__}: {reason}", []).append(
                name
            )
        for child_name, child in module.named_children():
            yield from _fuse(child, prefix + child_name, layers, notes, seen)
        return
    compiler = Compiler(module, graph, layers)
    fused = [chain for chain in compiler.chains.values() if chain.absorbed]
    for chain in fused:
        layer = replacement.base_class(chain.kernel.module).__name__
        target = prefix + str(chain.nodes[0].target).partition(".")[2]
        notes.setdefault(f"fused {' + '.join([layer, *chain.absorbed])}", []).append(target)
    for function, *_ in compiler.standins.values():
        notes.setdefault(f"replaced {function.__name__}", []).append(name)
    if fused or compiler.relaid or compiler.standins:
        yield GraphForward(module, compiler.compile(), arity)


def _lines(notes: dict[str, list[str]]) -> Iterator[str]:
    for note, names in notes.items():
        shown = [name or "the model itself" for name in Counter(names)]
        more = f" and {len(shown) - _MOST_NAMES} more" * (len(shown) > _MOST_NAMES)
        yield f"{note} [{len(shown)}]: {', '.join(shown[:_MOST_NAMES])}{more}"


def summary(model: nn.Module) -> str:
    """Say what `optimize` replaced and fused in this model, and what it left and why."""
    if _SUMMARY not in vars(model):
        raise ValueError("this model did not come from optimize()")
    return str(vars(model)[_SUMMARY])


def repack(model: nn.Module) -> None:
    """Drop the packed weights, after a write that nothing announces, such as through `.data`."""
    for module in model.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, LayerForward):
            forward.kernel.forget()
        elif isinstance(forward, GraphForward):
            for kernel in forward.kernels:
                kernel.forget()
