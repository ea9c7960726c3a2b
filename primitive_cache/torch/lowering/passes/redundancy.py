"""Drop nodes that change nothing, that nothing reads, or that repeat another."""

from __future__ import annotations

from typing import Any

from torch import fx

from primitive_cache.torch.lowering import effects, nodes

# None of these draws a random number, or fails on arguments that Dynamo has let pass.
_VIEWS = {"unsqueeze", "squeeze", "view", "expand", "t", "transpose", "permute", "getitem"}
_LIKE_ANOTHER = "view_as", "reshape_as", "expand_as"
_FACTORIES = {"arange", "zeros", "ones", "zeros_like", "ones_like", "new_zeros", "new_ones"}


def drop_idle(graph: fx.Graph) -> None:
    """Drop nodes that return their input. Views of such a node get that input's storage."""
    renamed: dict[int | None, int | None] = {}
    for node in list(graph.nodes):
        if (own := nodes.storage(node)) in renamed:
            node.meta["storage"] = renamed[own]
        if effects.is_idle(node) and own is not None:
            renamed[own] = nodes.storage(node.args[0])
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def name_shapes(graph: fx.Graph) -> None:
    """Let `view_as` and its like read only a shape, so that the other tensor need not exist."""
    for node in graph.nodes:
        if nodes.spelling(node) in _LIKE_ANOTHER and len(node.args) == 2:
            with graph.inserting_before(node):
                shape = graph.call_method("size", node.args[1:])
            shape.meta["example_value"] = nodes.example(node.args[1]).shape
            node.target, node.args = node.target.removesuffix("_as"), (node.args[0], shape)


def _is_view(node: fx.Node) -> bool:
    """Whether a node is a view. Indexing by a tensor is none, since it may change or fail."""
    owners = [own for own in map(nodes.storage, node.all_input_nodes) if own is not None]
    return nodes.spelling(node) in _VIEWS and owners == [nodes.storage(node)]


def drop_unread(graph: fx.Graph) -> None:
    """transformers makes a range for each axis of a mask, though most masks read only two."""
    for node in reversed(graph.nodes):
        if not node.users and (nodes.spelling(node) in _FACTORIES or _is_view(node)):
            graph.erase_node(node)


def join_equal_views(graph: fx.Graph) -> None:
    """Let all layers share one view of the rotary angles, so that they are planned as equals."""
    known: dict[tuple[Any, ...], fx.Node] = {}
    for node in list(graph.nodes):
        if _is_view(node) and all(map(effects.is_pure, node.users)):
            first = known.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)
