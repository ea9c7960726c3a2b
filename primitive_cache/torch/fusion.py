"""Turn a traced graph into steps, with each layer absorbing what follows it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from primitive_cache.torch import steps
from primitive_cache.torch.patterns import Reader
from primitive_cache.torch.replacement import Kernel, is_channels_last
from primitive_cache.torch.steps import Fused, Ref, Step


@dataclass
class Chain:
    """A layer and the nodes that directly follow it, each the only user of the one before."""

    nodes: list[fx.Node]
    kernel: Kernel
    residual: fx.Node | None = None
    residual_is_first: bool = False
    absorbed: list[str] = field(default_factory=list)

    @property
    def operands(self) -> list[fx.Node]:
        return [*self.nodes[0].all_input_nodes, *filter(None, [self.residual])]


class Compiler:
    def __init__(self, model: nn.Module, graph: fx.Graph, layers: Collection[nn.Module]) -> None:
        self._model = model
        self._read = Reader(model)
        self._nodes: list[fx.Node] = list(graph.nodes)
        self._slots = {node: slot for slot, node in enumerate(self._nodes)}
        self._spare_slots = itertools.count(len(self._nodes))
        self._steps: list[Step] = []
        self._formats: dict[fx.Node, Ref] = {}
        starts = [
            n
            for n in self._nodes
            if self._read.module(n) in layers
            and len(n.args) == 1 == len(n.all_input_nodes)
            and not n.kwargs
        ]
        #: Each chain under its last node. No node can follow two others, so none is in two chains.
        self.chains: dict[fx.Node, Chain] = {}
        for start in starts:
            chain = self._grow(start)
            self.chains[chain.nodes[-1]] = chain
        self._inside = {node: chain for chain in self.chains.values() for node in chain.nodes}
        found = ((n, self._read.standin(n)) for n in self._nodes if n not in self._inside)
        self.standins = {node: standin for node, standin in found if standin}
        self._free = self._find_free()
        #: The values that may be channels-last where eager PyTorch's would not be.
        self.relaid: set[fx.Node] = set()
        for node in self._nodes:
            if node in self.chains:
                if self.chains[node].kernel.is_convolution and node in self._free:
                    self.relaid.add(node)
            elif (
                node not in self._inside
                and self._read.passes_layout(node)
                and self.relaid.intersection(node.all_input_nodes)
            ):
                self.relaid.add(node)

    def _grow(self, start: fx.Node) -> Chain:
        read, last = self._read, start
        chain = Chain([start], kernel := Kernel(read.module(start)))
        while kernel.activation is None and list(last.users) == [node := last.next]:
            spatial = (
                len(kernel.module.kernel_size)
                if kernel.is_convolution and not chain.absorbed
                else 0
            )
            if spatial and (norm := read.norm(node, spatial)) is not None:
                kernel.norm = norm
                chain.absorbed.append("batch norm")
            elif chain.residual is None and (other := read.addend(node, last)):
                first = node.args[0] is other
                # `other += result` must reach whoever else holds `other`.
                if first and read.overwrites(node) and not self._is_private(other):
                    break
                chain.residual, chain.residual_is_first = other, first
                chain.absorbed.append("residual add")
            elif (activation := read.activation(node)) is not None:
                kernel.activation = activation
                chain.absorbed.append("activation")
            elif not read.is_idle(node):
                break
            chain.nodes.append(last := node)
        while list(last.users) == [last.next] and read.is_idle(last.next):
            chain.nodes.append(last := last.next)
        return chain

    def _is_private(self, node: fx.Node) -> bool:
        """Whether a value is a layer's fresh result, which has one user."""
        return node in self.chains and len(node.users) == 1

    def _find_free(self) -> set[fx.Node]:
        """Return the values whose layout no code but ours can observe."""
        free: set[fx.Node] = set()

        def is_blind(user: fx.Node) -> bool:
            if user in self._inside:
                return self._inside[user].kernel.is_convolution
            return self._read.hides_layout(user) or (
                self._read.passes_layout(user) and user in free
            )

        for node in reversed(self._nodes):
            if all(map(is_blind, node.users)):
                free.add(node)
        return free

    def compile(self) -> list[Step]:
        for node in self._nodes[1:]:  # The first is the tuple of inputs, in slot 0.
            if node in self.chains:
                self._steps.append(self._fused(node, self.chains[node]))
            elif node in self.standins:
                function, *options = self.standins[node]
                arguments = self._convert((node.args[0], *options))
                self._steps.append(Step(self._slots[node], function, arguments, {}))
            elif node not in self._inside:
                self._steps.append(self._plain(node))
        seen: set[int] = set()
        for index in reversed(range(len(self._steps))):
            step = self._steps[index]
            used = _slots_in((step.args, step.kwargs))
            self._steps[index] = step._replace(last_uses=tuple(used - seen))
            seen |= used
        return self._steps

    def _convert(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return Ref(self._slots[value])
        if isinstance(value, dict):
            return {key: self._convert(item) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(*self._convert((value.start, value.stop, value.step)))
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._convert, value))
        return value

    def _plain(self, node: fx.Node) -> Step:
        functions: dict[str, Any] = {
            "call_function": node.target,
            "call_module": self._read.module(node),
            "call_method": functools.partial(steps.call_method, str(node.target)),
            "get_attr": functools.partial(steps.attribute, self._model, str(node.target)),
            "output": steps.identity,
        }
        return Step(
            self._slots[node],
            functions[node.op],
            self._convert(node.args),
            self._convert(node.kwargs),
        )

    def _fused(self, node: fx.Node, chain: Chain) -> Step:
        leader = int(chain.residual_is_first)
        relaid = chain.operands[leader] in self.relaid
        layout: Any = None
        if node in self.relaid:
            layout = True
        elif chain.kernel.is_convolution and (relaid or chain.residual_is_first):
            layout = self._eager_format(node)
        operands = [self._slots[operand] for operand in chain.operands]
        fused = Fused(chain.kernel, list(map(self._plain, chain.nodes)), operands, leader, relaid)
        return Step(self._slots[node], fused, (layout, *map(Ref, operands)), {})

    def _eager_format(self, node: fx.Node) -> Ref:
        """Add steps that tell whether eager PyTorch would have this value channels-last."""
        path = [node]
        while path[-1] not in self._formats and (path[-1] in self.relaid or len(path) == 1):
            chain = self.chains.get(path[-1])
            path.append(
                chain.operands[chain.residual_is_first] if chain else path[-1].all_input_nodes[0]
            )
        origin = path.pop()
        known = self._formats.get(origin) or self._emit(is_channels_last, Ref(self._slots[origin]))
        for value in reversed(path):
            if (chain := self.chains.get(value)) and not chain.residual_is_first:
                known = self._emit(chain.kernel.keeps_channels_last, known)
            self._formats[value] = known
        return known

    def _emit(self, function: Any, argument: Ref) -> Ref:
        self._steps.append(step := Step(next(self._spare_slots), function, (argument,), {}))
        return Ref(step.slot)


def _slots_in(value: Any) -> set[int]:
    if isinstance(value, Ref):
        return {value.slot}
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, slice):
        value = value.start, value.stop, value.step
    return set().union(*map(_slots_in, value)) if isinstance(value, list | tuple) else set()
