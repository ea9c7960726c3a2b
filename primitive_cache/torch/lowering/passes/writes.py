"""Find the writes in place that no other node can tell from pure operations."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor, fx

from primitive_cache.torch.lowering import effects
from primitive_cache.torch.lowering.nodes import dtype_of, example, spelling, storage


def assigned(target: Tensor, index: Any, value: Any) -> Tensor:
    """An assignment to some elements, as a write in place that returns its target."""
    target[index] = value
    return target


def mark_private_writes(graph: fx.Graph) -> None:
    """Mark those nodes, and let later readers of each one's target read the node instead."""
    position = {node: at for at, node in enumerate(graph.nodes)}
    aliases: dict[int | None, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        is_assignment = spelling(node) == "setitem" and dtype_of(node.args[0]) is not None
        if is_assignment or (
            node.op.startswith("call") and node.args and effects.is_in_place(node)
        ):
            target: Any = node.args[0]
            earlier = aliases[storage(target)]
            is_private = bool(earlier) and all(
                alias.op.startswith("call")
                and (spelling(alias) or alias.target is assigned)
                and (alias is target or all(position[u] <= position[node] for u in alias.users))
                for alias in earlier
            )
            if is_private and is_assignment and not node.users:
                node.target = assigned
                node.meta.update(example_value=example(target), storage=storage(target))
            if is_private and storage(node) == storage(target):
                node.meta["is_private_write"] = True
                for user in [user for user in target.users if position[user] > position[node]]:
                    user.replace_input_with(target, node)
        aliases[storage(node)].append(node)
