"""Make functions of PyTorch's nodes within a plan, one for each stretch between two of ours.

They get views of the plan's memory, in the plan's layouts. Their results may then lie otherwise
than in eager, which is mended wherever it could show.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from torch import Tensor, fx, nn

from primitive_cache.torch.lowering import nodes
from primitive_cache.torch.lowering.emitter import Emitter
from primitive_cache.torch.lowering.members import Members, Views
from primitive_cache.torch.runtime import host
from primitive_cache.torch.runtime.subgraph import Calls


def _unknown(wanted: Any) -> fx.Node:
    raise AssertionError(f"no stretch was given {wanted}")


class Stretch:
    """Some of PyTorch's nodes that follow each other."""

    def __init__(self) -> None:
        self.nodes: list[fx.Node] = []
        #: What they read of the plan's values, and what the plan reads of theirs.
        self.operands: list[fx.Node] = []
        self.results: list[fx.Node] = []


class Stretches:
    def __init__(self, members: Members, views: Views) -> None:
        self._members, self._views = members, views
        self.each: list[Stretch] = []
        self.of: dict[fx.Node, Stretch] = {}
        is_open = False
        for node in members.within:
            if node not in members.ours:
                self.each += [] if is_open else [Stretch()]
                self._add(node, self.each[-1])
            is_open = node not in members.ours

    def _add(self, node: fx.Node, stretch: Stretch) -> None:
        stretch.nodes.append(node)
        self.of[node] = stretch
        for source in node.all_input_nodes:
            if self._views.base(source) in self._members.ours and source not in stretch.operands:
                stretch.operands.append(source)

    def shows_layout(self, node: fx.Node, leaving: Collection[fx.Node]) -> bool:
        """Whether one of their results must lie as in eager, since a view or the caller sees it."""
        return node in leaving or any(
            user.meta.get("is_check") or nodes.storage(node) in nodes.storages(user)
            for user in node.users
            if user not in self._members.ours and self._is_run(user)
        )

    def _is_run(self, node: fx.Node) -> bool:
        """Whether they compute a node. A view may serve the plan alone."""
        if node not in self._views:
            return node in self.of
        is_result = node in self.of[self._views.base(node)].results
        return is_result or any(map(self._is_run, node.users))

    def compiled(self, leaving: list[fx.Node]) -> tuple[Calls, list[fx.Node]]:
        """Also return what they read from outside the plan. `leaving` are needed after it."""
        reads = [self._reads(stretch) for stretch in self.each]
        last = {node: at for at, each in enumerate(reads) for node in each}
        extras = [node for node in last if node not in self.of]
        numbers = {node: at for at, node in enumerate([*extras, *self.of])}
        functions = []
        for at, stretch in enumerate(self.each):
            emitter = Emitter(_unknown)
            values, call = emitter.graph.placeholder("values"), emitter.graph.call_function
            for position, node in enumerate(stretch.operands):
                emitter.known[node] = emitter.graph.placeholder(f"given_{position}")
            for node in reads[at]:
                is_last = last[node] == at and node not in leaving
                take = "pop" if is_last else "get"
                emitter.known[node] = emitter.graph.call_method(take, (values, numbers[node]))
            for node in stretch.nodes:
                self._emit(emitter, node, stretch, leaving)
                if node in last or node in leaving:
                    call(operator.setitem, (values, numbers[node], emitter.known[node]))
            emitter.graph.output(list(map(emitter.need, stretch.results)))
            functions.append(fx.GraphModule(nn.Module(), emitter.graph).forward)
        return Calls(functions, [numbers[node] for node in leaving]), extras

    def _reads(self, stretch: Stretch) -> list[fx.Node]:
        """Return what a stretch takes from outside the plan, and from earlier stretches."""
        found: dict[fx.Node, None] = {}

        def visit(node: fx.Node) -> None:
            if node in self._views and self._views.base(node) in self.of:
                for source in node.all_input_nodes:
                    visit(source)
            elif node not in stretch.operands and self.of.get(node) is not stretch:
                found[node] = None

        for source in (
            *(n for node in stretch.nodes for n in node.all_input_nodes),
            *stretch.results,
        ):
            visit(source)
        return list(found)

    def _emit(self, emitter: Emitter, node: fx.Node, stretch: Stretch, leaving: Any) -> None:
        graph, is_tensor = emitter.graph, isinstance(nodes.example(node), Tensor)
        if node.meta.get("is_private_write"):  # If the plan refuses later, this runs again.
            target = graph.call_method("clone", (emitter.need(node.all_input_nodes[0]),))
        emitter.copy(node)
        new: Any = emitter.known[node]
        if node.meta.get("is_private_write"):
            new.update_arg(0, target)
        sources = node.all_input_nodes
        if node.target is operator.getitem and not nodes.dtype_of(sources[0]):
            sources = sources[0].all_input_nodes
        if is_tensor and any(self._views.base(n) in self._members.ours for n in sources):
            new = graph.call_function(host.owned, (new,))
        is_own = is_tensor and not (nodes.is_view(node) or node.meta.get("is_loose"))
        if is_own and self.shows_layout(node, leaving):
            new = graph.call_function(host.in_order, (new, nodes.dense_order(node)))
        emitter.known[node] = new
