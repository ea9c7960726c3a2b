"""Spell out the attention layers of `torch.nn`, each of which Dynamo leaves as one node."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from primitive_cache.errors import RefusalError
from primitive_cache.torch.lowering.nodes import dtype_of, example, shape_of, spelling


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Gives each new node an example, as Dynamo does."""

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any) -> fx.Node:
        node = super().create_node(kind, target, args, kwargs, *rest)
        args, kwargs = fx.map_arg((args, kwargs), example)
        function = getattr(torch.Tensor, target) if kind == "call_method" else target
        node.meta["example_value"] = function(*args, **kwargs)
        return node


def expand_attention_layers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.op != "call_function" or not (body := _BODIES.get(spelling(node))):
            continue
        source, tracer = node.all_input_nodes[0], _Tracer(graph)
        is_pair = isinstance(example(node), tuple)
        picks = list(node.users) if is_pair else []
        is_picked = all(pick.target is operator.getitem for pick in picks)
        if not dtype_of(source) or len(shape_of(source)) != 3 or not is_picked:
            continue
        proxy: Any = tracer.proxy
        args, kwargs = fx.map_arg((node.args, node.kwargs), proxy)
        try:
            with graph.inserting_before(node), example(source).fake_mode:
                new = body(*args, **kwargs)
        except RefusalError:
            continue
        for old in picks if is_pair else [node]:
            if old.users:
                old.replace_all_uses_with((new[old.args[1]] if is_pair else new).node)
        for old in (*picks, node):
            graph.erase_node(old)


def _thirds(joined: Any) -> list[Any]:
    size = 0 if joined is None else shape_of(joined.node)[0] // 3
    return [joined[at * size : (at + 1) * size] if size else None for at in range(3)]


def _attend(
    inputs: Any, weights: Any, biases: Any, heads: int, is_batch_first: bool, attention: Any
) -> Any:
    there, back = ((0, 2, 1, 3),) * 2 if is_batch_first else ((1, 2, 0, 3), (2, 0, 1, 3))
    products: list[Any] = list(map(functional.linear, inputs, weights, _thirds(biases)))
    split = [x.unflatten(-1, (heads, -1)).permute(there) for x in products]
    return attention(*split).permute(back).flatten(2)


def _fused(mask: Any, is_causal: bool = False) -> Any:
    return partial(functional.scaled_dot_product_attention, attn_mask=mask, is_causal=is_causal)


def _in_steps(mask: Any, kept: list[Any], query: Any, key: Any, value: Any) -> Any:
    """Attend step by step, as PyTorch does with `need_weights`, so that NaN lands alike."""
    scores = (query * shape_of(query.node)[-1] ** -0.5).matmul(key.transpose(-2, -1))
    kept.append((scores if mask is None else scores + mask).softmax(-1))
    return kept[0].matmul(value)


def arguments_of(args: Any, kwargs: Any) -> dict[str, Any]:
    """Return all arguments of a call of `multi_head_attention_forward`, by their names."""
    bound = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _additive(mask: Any, dtype: torch.dtype) -> Any:
    if mask is None or dtype_of(mask.node) != "bool":
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)


def _multi_head(*args: Any, **kwargs: Any) -> Any:
    a = arguments_of(args, kwargs)
    heads, mask, padding = a["num_heads"], a["attn_mask"], a["key_padding_mask"]
    mask, padding = (_additive(m, example(a["query"].node).dtype) for m in (mask, padding))
    masks = [m for m in (mask, padding) if m is not None]
    extras = a["bias_k"], a["bias_v"], a["static_k"], a["static_v"]
    if a["training"] or a["add_zero_attn"] or any(extra is not None for extra in extras):
        raise RefusalError
    if any(dtype_of(m.node) != dtype_of(a["query"].node) for m in masks):
        raise RefusalError
    if is_causal := a["is_causal"] and padding is None and not a["need_weights"]:
        mask = None
    if mask is not None and len(shape_of(mask.node)) == 3:
        mask = mask.unflatten(0, (-1, heads))
    if padding is not None:
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    if a["use_separate_proj_weight"]:
        weights = [a[f"{name}_proj_weight"] for name in "qkv"]
    else:
        weights = _thirds(a["in_proj_weight"])
    kept: list[Any] = []
    attention = partial(_in_steps, mask, kept) if a["need_weights"] else _fused(mask, is_causal)
    inputs = a["query"], a["key"], a["value"]
    attended = _attend(inputs, weights, a["in_proj_bias"], heads, False, attention)
    output = functional.linear(attended, a["out_proj_weight"], a["out_proj_bias"])
    return output, *(shares.mean(1) if a["average_attn_weights"] else shares for shares in kept)


def _encoder_layer(x: Any, width: int, heads: int, *arguments: Any) -> Any:
    """This is what `TransformerEncoderLayer` runs in evaluation, with its batch first."""
    joined, biases, *last, is_gelu, is_norm_first, eps = arguments[:7]
    first_norm, second_norm, up, down = (arguments[at : at + 2] for at in range(7, 15, 2))
    mask, kind = arguments[15:]
    if mask is not None:  # Any number but 0 hides a key, and a row that sees none gives NaN.
        batch, length = example(x.node).shape[:2]
        wanted = (batch, length) if kind == 1 else (batch, heads, length, length)
        if example(mask.node).shape != wanted:  # This adds a guard.
            raise RefusalError
        hidden = (mask[:, None, None] if kind == 1 else mask) != 0
        mask = torch.zeros_like(hidden, dtype=example(x.node).dtype).masked_fill(hidden, -math.inf)
        mask = mask.masked_fill(hidden.all(-1, keepdim=True), math.nan)

    def attend(x: Any) -> Any:
        attended = _attend([x] * 3, _thirds(joined), biases, heads, True, _fused(mask))
        return functional.linear(attended, *last)

    def feed(x: Any) -> Any:
        activation: Any = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for step, (weight, bias) in ((attend, first_norm), (feed, second_norm)):
        if is_norm_first:
            x = step(functional.layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = functional.layer_norm(step(x) + x, (width,), weight, bias, eps)
    return x


_BODIES: dict[Any, Callable[..., Any]] = {
    "multi_head_attention_forward": _multi_head,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
