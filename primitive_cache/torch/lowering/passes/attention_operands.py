"""Give `scaled_dot_product_attention` its masks and keys in the forms that cost least."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import SymInt, Tensor, fx, nn

from primitive_cache.torch.lowering import effects, nodes
from primitive_cache.torch.lowering.nodes import example, name_of, shape_of
from primitive_cache.torch.runtime import masks
from primitive_cache.torch.runtime.masks import Recalled

_ATTENTION = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
# The results of these operations depend only on their arguments.
_PLAIN = {"arange", "new_ones", "new_zeros", "ones", "zeros", "full", "to", "bool", "long"}
_PLAIN |= {"add", "sub", "ge", "gt", "le", "lt", "eq", "ne", "and", "or", "invert", "tril", "triu"}
_PLAIN |= {"getitem", "expand", "unsqueeze", "view", "reshape"}
_WHOLE_NUMBERS = torch.bool, torch.uint8, torch.int32, torch.int64
_FEWEST_NODES = 3


def simplify_attention(graph: fx.Graph) -> None:
    """Convert each boolean mask once, and share the keys of grouped queries without a copy."""
    written = effects.written_storages(graph.nodes)
    converted: dict[tuple[Any, torch.dtype], fx.Node] = {}
    for node in list(graph.nodes):
        if name_of(node) != "scaled_dot_product_attention" or not nodes.dtype_of(node):
            continue
        given: dict[str, Any] = dict(zip(_ATTENTION, node.args, strict=False)) | node.kwargs
        mask, dtype = given.get("attn_mask"), example(node).dtype
        if nodes.dtype_of(mask) == "bool" and nodes.storage(mask) not in written:
            if (mask, dtype) not in converted:
                with graph.inserting_before(node):
                    converted[mask, dtype] = added = graph.call_function(
                        masks.additive, (mask, dtype)
                    )
                with getattr(example(mask), "fake_mode", contextlib.nullcontext()):
                    added.meta["example_value"] = example(mask).new_empty(
                        example(mask).shape, dtype=dtype
                    )
                added.meta["is_mask"] = added.meta["is_pure"] = True
            given["attn_mask"] = converted[mask, dtype]
        repeated = given["key"], given["value"]
        key, value = map(_before_repeating, repeated)
        if key and value and shape_of(key)[1] == shape_of(value)[1]:
            is_grouped = shape_of(given["query"])[1:-2] == shape_of(repeated[0])[1:2]
            if is_grouped and not {nodes.storage(key), nodes.storage(value)} & written:
                given |= {"key": key, "value": value, "enable_gqa": True}
        node.args, node.kwargs = (), given
        for unused in dict.fromkeys(repeated):
            if not unused.users:
                graph.erase_node(unused)
    for added in converted.values():
        _recall(graph, added, written)


def _before_repeating(node: Any) -> fx.Node | None:
    """Return `x` of `x[:, :, None].expand(...).reshape(...)`, which repeats each head."""
    chain = [node]
    for name in ("reshape", "expand", "getitem"):
        if name_of(chain[-1]) != name or not chain[-1].args:
            return None
        chain.append(chain[-1].args[0])
    if not nodes.dtype_of(chain[-1]) or len(shape := shape_of(chain[-1])) != 4:
        return None
    index, wide = chain[2].args[1], shape_of(chain[1])
    whole = slice(None)
    is_repeated = (
        index in ((whole, whole, None), (whole, whole, None, whole, whole))
        and wide[:2] + wide[3:] == shape
        and shape_of(node) == (shape[0], shape[1] * wide[2], *shape[2:])
    )
    return chain[-1] if is_repeated else None


def _is_whole(node: fx.Node, written: set[int | None]) -> bool:
    """Whether this is a tensor of integers that nothing in the graph changes."""
    value = example(node)
    is_plain = isinstance(value, Tensor) and nodes.dtype_of(node) is not None
    return is_plain and value.dtype in _WHOLE_NUMBERS and nodes.storage(node) not in written


def _recall(graph: fx.Graph, added: fx.Node, written: set[int | None]) -> None:
    """Move the nodes that serve only `added`, a call of `additive`, into a `Recalled`."""
    members = {added: None}
    for node in reversed(graph.nodes):
        is_plain = name_of(node) in _PLAIN and effects.is_pure(node) and _is_whole(node, written)
        if is_plain and node.users and node.users.keys() <= members.keys():
            members[node] = None
    inputs = list({n: None for node in members for n in node.all_input_nodes if n not in members})
    is_known = all(type(example(n)) in (int, SymInt) or _is_whole(n, written) for n in inputs)
    if len(members) < _FEWEST_NODES or not is_known:
        return
    inner = fx.Graph()
    copies = {node: inner.placeholder(f"given_{at}") for at, node in enumerate(inputs)}
    for node in reversed(members):
        copies[node] = inner.node_copy(node, copies.__getitem__)
        copies[node].meta = {}  # The examples are fake tensors.
    inner.output(copies[added])
    added.target, added.args = Recalled(fx.GraphModule(nn.Module(), inner).forward), tuple(inputs)
    for node in list(members)[1:]:
        graph.erase_node(node)
