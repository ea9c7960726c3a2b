"""Attention's boolean masks. Most hide nothing, yet take a dozen small operations to build."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor, fx, nn

from primitive_cache.torch import reading
from primitive_cache.torch.reading import example, name_of
from primitive_cache.torch.sharing import share

# Their results follow from their arguments alone.
_PLAIN = {"arange", "new_ones", "new_zeros", "ones", "zeros", "full", "to", "bool", "long"}
_PLAIN |= {"add", "sub", "ge", "gt", "le", "lt", "eq", "ne", "and", "or", "invert", "tril", "triu"}
_PLAIN |= {"getitem", "expand", "unsqueeze", "view", "reshape"}
_WHOLE_NUMBERS = torch.bool, torch.uint8, torch.int32, torch.int64
_FEWEST_NODES, _LARGEST_INPUT, _MOST_REMEMBERED = 3, 512, 256
_CPU = torch.device("cpu")


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Return a boolean mask as one that is added, or None if it hides nothing."""
    if mask.all():
        return None
    return torch.zeros(mask.shape, dtype=dtype, device=_CPU).masked_fill_(~mask, -torch.inf)


class Recalled:
    """Builds an additive mask of sizes and small tensors, unless it once hid nothing for them."""

    __name__ = "mask"

    def __init__(self, build: Callable[..., Tensor | None]) -> None:
        self._build = build
        self._idle: set[tuple[Any, ...]] = set()

    def __call__(self, *inputs: Any) -> Tensor | None:
        facts = []
        for x in inputs:
            if not isinstance(x, Tensor):
                facts.append(x)
            elif x.numel() > _LARGEST_INPUT:
                return self._build(*inputs)
            else:
                facts.append((x.shape, share(x).tobytes()))
        if (key := tuple(facts)) in self._idle:
            return None
        if (mask := self._build(*inputs)) is None:
            if len(self._idle) >= _MOST_REMEMBERED:
                self._idle = set()
            self._idle.add(key)
        return mask


def _is_whole(node: fx.Node, written: set[int | None]) -> bool:
    """Whether this is a tensor of integers that nothing in the graph changes."""
    value = example(node)
    is_plain = isinstance(value, Tensor) and reading.dtype_of(node) is not None
    return is_plain and value.dtype in _WHOLE_NUMBERS and reading.storage(node) not in written


def recall(graph: fx.Graph, added: fx.Node, written: set[int | None]) -> None:
    """Move the nodes that serve only `added`, a call of `additive`, into a `Recalled`."""
    members = {added: None}
    for node in reversed(graph.nodes):
        is_plain = name_of(node) in _PLAIN and reading.is_pure(node) and _is_whole(node, written)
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
