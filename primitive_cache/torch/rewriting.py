"""Simplify a graph from Dynamo, in PyTorch's own terms, before it is cut into plans."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import fx

from primitive_cache.torch import masks, reading
from primitive_cache.torch.reading import example, name_of, shape_of

_ATTENTION = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
# None of these draws a random number, or fails on arguments that Dynamo has let pass.
_VIEWS = {"unsqueeze", "squeeze", "view", "expand", "t", "transpose", "permute", "getitem"}
_FACTORIES = {"arange", "zeros", "ones", "zeros_like", "ones_like", "new_zeros", "new_ones"}


def drop_idle(graph: fx.Graph) -> None:
    """An idle dropout returns its input, but its example is a copy. So its aliases are renamed."""
    renamed: dict[int | None, int | None] = {}
    for node in list(graph.nodes):
        if (own := reading.storage(node)) in renamed:
            node.meta["storage"] = renamed[own]
        if reading.is_idle(node) and own is not None:
            renamed[own] = reading.storage(node.args[0])
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _is_view(node: fx.Node) -> bool:
    """One whose index is a tensor does not count, since that may change or be out of range."""
    owners = [own for own in map(reading.storage, node.all_input_nodes) if own is not None]
    return reading.spelling(node) in _VIEWS and owners == [reading.storage(node)]


def drop_unread(graph: fx.Graph) -> None:
    """transformers counts heads for each mask, though few read them."""
    for node in reversed(graph.nodes):
        if not node.users and (reading.spelling(node) in _FACTORIES or _is_view(node)):
            graph.erase_node(node)


def join_equal_views(graph: fx.Graph) -> None:
    """Each layer takes its own view of the rotary angles. With one for all, layers are equal."""
    known: dict[tuple[Any, ...], fx.Node] = {}
    for node in list(graph.nodes):
        if _is_view(node) and all(map(reading.is_pure, node.users)):
            first = known.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def simplify_attention(graph: fx.Graph, written: set[int | None]) -> None:
    """Convert each boolean mask once, and share the keys of grouped queries without a copy."""
    converted: dict[tuple[Any, torch.dtype], fx.Node] = {}
    for node in list(graph.nodes):
        if name_of(node) != "scaled_dot_product_attention" or not reading.dtype_of(node):
            continue
        given: dict[str, Any] = dict(zip(_ATTENTION, node.args, strict=False)) | node.kwargs
        mask, dtype = given.get("attn_mask"), example(node).dtype
        if reading.dtype_of(mask) == "bool" and reading.storage(mask) not in written:
            if (mask, dtype) not in converted:
                with graph.inserting_before(node):
                    converted[mask, dtype] = added = graph.call_function(
                        masks.additive, (mask, dtype)
                    )
                with getattr(example(mask), "fake_mode", contextlib.nullcontext()):
                    added.meta["example_value"] = example(mask).new_empty(
                        example(mask).shape, dtype=dtype
                    )
                added.meta["is_mask"] = True
            given["attn_mask"] = converted[mask, dtype]
        repeated = given["key"], given["value"]
        key, value = map(_before_repeating, repeated)
        if key and value and shape_of(key)[1] == shape_of(value)[1]:
            is_grouped = shape_of(given["query"])[1:-2] == shape_of(repeated[0])[1:2]
            if is_grouped and not {reading.storage(key), reading.storage(value)} & written:
                given |= {"key": key, "value": value, "enable_gqa": True}
        node.args, node.kwargs = (), given
        for unused in dict.fromkeys(repeated):
            if not unused.users:
                graph.erase_node(unused)
    for added in converted.values():
        masks.recall(graph, added, written)


def _before_repeating(node: Any) -> fx.Node | None:
    """Return `x` of `x[:, :, None].expand(...).reshape(...)`, which repeats each head."""
    chain = [node]
    for name in ("reshape", "expand", "getitem"):
        if name_of(chain[-1]) != name or not chain[-1].args:
            return None
        chain.append(chain[-1].args[0])
    if not reading.dtype_of(chain[-1]) or len(shape := shape_of(chain[-1])) != 4:
        return None
    index, wide = chain[2].args[1], shape_of(chain[1])
    whole = slice(None)
    is_repeated = (
        index in ((whole, whole, None), (whole, whole, None, whole, whole))
        and wide[:2] + wide[3:] == shape
        and shape_of(node) == (shape[0], shape[1] * wide[2], *shape[2:])
    )
    return chain[-1] if is_repeated else None
