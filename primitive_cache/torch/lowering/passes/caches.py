"""Find where a decoder appends to its keys and values."""

from __future__ import annotations

from typing import Any

from torch import fx

from primitive_cache.graph.ops import FLOATS
from primitive_cache.torch.lowering import effects, nodes
from primitive_cache.torch.lowering.nodes import dtype_of, name_of, shape_of, symbols_of
from primitive_cache.torch.runtime import caches

# These take any strides, and what they give does not depend on them.
_READERS = "scaled_dot_product_attention", "matmul", "bmm"
# These may give a view, whose own users must then be such.
_PASSING = "getitem", "expand", "reshape", "transpose", "unsqueeze", "contiguous", "to"


def append_in_place(graph: fx.Graph) -> None:
    """Mark each such input and result as `is_loose`, since they may have any strides."""
    written, pairs = effects.written_storages(graph.nodes), list[fx.Node]()
    for node in graph.nodes:
        if not (parts := _parts(node)) or {nodes.storage(parts[0]), nodes.storage(node)} & written:
            continue
        readers = [user for user in parts[0].users if nodes.storage(user) or user.op == "output"]
        if readers == [node] and (results := _results(node)):
            node.target, node.args, node.kwargs = caches.appended, parts, {}
            node.meta["is_pure"] = node.meta["is_loose"] = parts[0].meta["is_loose"] = True
            node.meta["refusal"] = "it grows a cache in place"
            pairs += [n for result in results for n in (parts[0], result)]
    if pairs:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(caches.note, tuple(pairs))


def _parts(node: fx.Node) -> Any:
    """Return the operands of a node that appends positions to an input of varying length."""
    if name_of(node) != "cat" or dtype_of(node) not in FLOATS or not node.args:
        return None
    parts: Any = node.args[0]
    axis = node.args[1] if node.args[1:] else node.kwargs.get("dim")
    if axis not in (2, -2) or not isinstance(parts, tuple | list) or len(parts) != 2:
        return None
    is_plain = all(dtype_of(n) == dtype_of(node) and len(shape_of(n)) == 4 for n in parts)
    is_cache = is_plain and parts[0].op == "placeholder" and symbols_of(shape_of(parts[0])[2])
    if not is_cache or parts[0] is parts[1] or (order := nodes.dense_order(node)) is None:
        return None
    long = [axis for axis in order if shape_of(node)[axis] != 1]
    return tuple(parts) if long == sorted(long) else None


def _results(node: fx.Node) -> list[fx.Node] | None:
    """Return the graph's results that are views of a node, or None if its strides could show."""
    found = []
    for user in node.users:
        if user.op == "output":
            found.append(node)
        elif name_of(user) in _PASSING and (more := _results(user)) is not None:
            found += more
        elif name_of(user) not in _READERS and nodes.storage(user) is not None:
            return None
    return found
