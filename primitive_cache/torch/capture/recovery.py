"""Let eager answer a call whose graph has failed midway, as if the graph had never run.

A graph knows no `except`, and Dynamo applies `forward`'s changes to Python objects only after it.
So the graph's writes and random draws are undone, and eager then raises or catches the error.
"""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from primitive_cache.torch.capture import signals, strides
from primitive_cache.torch.lowering import effects
from primitive_cache.torch.lowering.nodes import called, dtype_of, example, storage
from primitive_cache.torch.lowering.passes import writes
from primitive_cache.torch.lowering.passes.attention_layers import arguments_of

_CHEAP_TO_COPY = 1 << 20  # Bytes.


class RerunError(Exception):
    """A graph has had no effect, and eager must answer. The message says why."""


def _add_checks(graph: fx.Graph) -> bool:
    """Make a graph fail where it would differ from eager. Return whether it can do so now."""
    count = len(graph.nodes)
    for node in list(graph.nodes):
        if node.meta.get("is_unprobed"):
            with graph.inserting_after(node):
                _add(graph, _check_strides, node, strides.orders_of(example(node)), called(node))
        elif called(node) == "multi_head_attention_forward":
            a = arguments_of(node.args, node.kwargs)
            masks = a["attn_mask"], a["key_padding_mask"]
            may_fuse = a["query"] is a["key"] is a["value"] and not a["use_separate_proj_weight"]
            if may_fuse and any(map(dtype_of, masks)):
                with graph.inserting_before(node):
                    _add(graph, _check_masks, *masks, a["is_causal"])
    return len(graph.nodes) > count


def _add(graph: fx.Graph, check: Callable[..., None], *arguments: Any) -> None:
    graph.call_function(check, arguments).meta.update(is_pure=True, is_check=True)


def _check_strides(result: Any, orders: list[Any], name: str) -> None:
    if not strides.are_in_orders(result, orders):
        raise RerunError(f"Dynamo misjudges the strides that {name} gives")


def _check_masks(mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> None:
    """Eager may take a fused kernel that ignores `is_causal`, and gives NaN if no key is seen."""
    hidden, padded = (None if m is None else _hides(m) for m in (mask, padding))
    if hidden is not None:
        later = torch.ones(hidden.shape[-2:], dtype=torch.bool, device="cpu").triu_(1)
        if is_causal and not (hidden == later).all():
            raise RerunError("MultiheadAttention got is_causal with a mask that is not")
        if padded is not None:
            padded = padded.reshape(-1, 1, 1, padded.shape[-1])
            hidden = (
                hidden.reshape(len(padded) if hidden.ndim > 2 else 1, -1, *later.shape) | padded
            )
    if (hidden if hidden is not None else padded).all(-1).any():  # type: ignore[union-attr]
        raise RerunError("a position of MultiheadAttention sees no key")


def _hides(mask: Tensor) -> Tensor:
    return mask if mask.dtype is torch.bool else mask == -math.inf


def _is_pytorchs(error: Exception) -> bool:
    """Whether one of a graph's own nodes raised this, and neither our code nor a signal handler."""
    if signals.is_from_handler(error):
        return False
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_filename.startswith("<eval_with_key>"):
            return True
        is_ours = frame.f_globals.get("__name__", "").startswith("primitive_cache.")
        if is_ours and frame.f_code is not writes.assigned.__code__:
            return False
    return False


class Recovery:
    def __init__(self, graph: fx.Graph, may_catch: bool) -> None:
        """This adds checks to the graph. `may_catch` says that `forward` has an `except`."""
        has_checks = _add_checks(graph)
        written = effects.written_storages(graph.nodes)
        inputs = graph.find_nodes(op="placeholder")
        self._written = [at for at, node in enumerate(inputs) if storage(node) in written]
        self._draws = any(map(effects.may_draw, graph.nodes))
        given = set(map(storage, inputs)) - {None}
        reshaping = filter(effects.changes_shapes, graph.nodes)
        self._can_undo = given.isdisjoint(map(storage, reshaping))
        has_assert = any("assert" in called(node) for node in graph.nodes)
        # Otherwise eager would raise the same error, and large writes are not worth a copy.
        self._is_needed = may_catch or has_checks or has_assert

    def run(self, function: Callable[..., Any], *inputs: Any) -> Any:
        written = [inputs[at] for at in self._written]
        is_cheap = sum([x.nbytes for x in written]) <= _CHEAP_TO_COPY
        if not self._can_undo or not (self._is_needed or is_cheap):
            return function(*inputs)
        copies = [x.clone() for x in written]
        generator = torch.get_rng_state() if self._draws else None
        try:
            return function(*inputs)
        except RerunError as error:
            reason = str(error)
        except Exception as error:
            if not _is_pytorchs(error):
                raise
            reason = f"an operation raised {type(error).__name__}"
        torch.set_grad_enabled(False)  # The graph may have ended within `enable_grad`.
        for x, copy in zip(written, copies, strict=True):
            if not torch.equal(x, copy):
                x.copy_(copy)
        if generator is not None:
            torch.set_rng_state(generator)
        raise RerunError(reason)
