"""Cut a graph from Dynamo into subgraphs that run as plans, wherever a node has an effect."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.errors import RefusalError
from primitive_cache.graph import passes
from primitive_cache.graph.ir import Node
from primitive_cache.graph.ops import INTEGERS, PRODUCTS, VIEWS
from primitive_cache.graph.passes.unpadding import can_unpad
from primitive_cache.graph.serialize import text_of
from primitive_cache.graph.weights import substituted
from primitive_cache.torch.lowering import effects, experts, exposure, nodes
from primitive_cache.torch.lowering.converters import (
    RESHAPES,
    SPLITS,
    Fixed,
    Made,
    convert,
    is_converted,
    require,
)
from primitive_cache.torch.lowering.coverage import Coverage
from primitive_cache.torch.lowering.emitter import Emitter
from primitive_cache.torch.lowering.members import LEADING, Members, Views, leaves
from primitive_cache.torch.lowering.nodes import (
    dtype_of,
    example,
    name_of,
    shape_of,
    storage,
    symbols_of,
)
from primitive_cache.torch.lowering.padding import Padded
from primitive_cache.torch.lowering.subgraphs import Builder, recipe_of
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime import loader
from primitive_cache.torch.runtime.subgraph import Plans, Subgraph, Unpadded
from primitive_cache.torch.weights import offload

_EFFECT = "it may write to a tensor or have another effect"
_APART = "it has a size that no product has, or follows PyTorch's nodes"
# These operations are computed once and stored, if all their operands are weights.
_FOLDED = {*RESHAPES, *SPLITS, "_weight_norm", "norm", "cat", "stack", "getitem", ".T"}
_FOLDED |= {"t", "transpose", "permute", "to", "float", "expand", "repeat", "layer_norm", "linear"}
_FOLDED |= {"add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "exp", "mean", "var", "sum"}


class Input(NamedTuple):
    """What a graph was called with."""

    value: Any
    #: That of a parameter or buffer within the model, if it is known.
    name: str | None
    is_static: bool

    @property
    def is_held(self) -> bool:
        """Whether the same tensor is likely to come at each call."""
        return self.is_static or self.name is not None or isinstance(self.value, nn.Parameter)


def _has_exact_sizes(node: Any) -> bool:
    is_ours = isinstance(node, Node)
    return not is_ours or (nodes.is_exact(node.options) and all(map(_has_exact_sizes, node.inputs)))


def _is_private_write(node: fx.Node) -> bool:
    return bool(node.meta.get("is_private_write"))


class Partition:
    def __init__(
        self, graph: fx.Graph, inputs: Sequence[Input], report: Report, padded: Padded | None
    ) -> None:
        self._graph, self._report = graph, report
        self._padded = padded
        self._written = effects.written_storages(n for n in graph.nodes if not _is_private_write(n))
        self._out = Emitter(self._symbol)
        self.loader = loader.Loader(report)
        self._given: dict[fx.Node, int] = {}
        self._names: dict[fx.Node, str] = {}
        self._symbols: dict[Any, Any] = {}
        self._exposed = exposure.exposed_convolutions(graph)
        self._views = Views()
        #: The nodes since the last cut that lead a plan or follow one that does, if converted.
        self._run: dict[fx.Node, Node | None] = {}
        self._read: set[int | None] = set()
        self._is_frozen = self._has_plan = False
        matrices = {}
        for node, given in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            self._take_in(node, given)
            if isinstance(given.value, nn.Parameter) and given.value.ndim > 1:
                matrices[node] = self._names[node]
        self.coverage = Coverage(graph, matrices)
        self._context = self._out.graph.call_function(self.loader, ())

    def _take_in(self, node: fx.Node, given: Input) -> None:
        self._out.known[node] = new = self._out.graph.placeholder(node.name)
        self._names[node] = given.name or node.name
        if isinstance(given.value, Tensor):
            for axis, size in enumerate(shape_of(node) if dtype_of(node) else ()):
                if getattr(size, "is_Symbol", False):
                    self._symbols.setdefault(size, (new, axis))
            if given.is_held and type(given.value) in (Tensor, nn.Parameter):
                node.meta["is_fixed"] = self._is_steady(node)
                self._is_frozen |= node.meta["is_fixed"] and offload.is_frozen(given.value)
        elif getattr(size := nodes.size_of(node), "is_Symbol", False):
            self._symbols[size] = new

    def _is_steady(self, node: fx.Node) -> bool:
        if name_of(node) in SPLITS:
            return storage(node) not in self._written
        return (
            dtype_of(node) in ("float32", "bfloat16")
            and all(type(size) is int and size for size in shape_of(node))
            and storage(node) not in self._written
            and not any(map(_is_private_write, node.users))
        )

    def _symbol(self, symbol: Any) -> Any:
        if isinstance(found := self._symbols[symbol], tuple):
            with self._out.graph.inserting_before(self._context):
                found = self._symbols[symbol] = self._out.graph.call_method("size", found)
        return found

    def lowered(self) -> fx.Graph | None:
        """Return None if no plan would run."""
        for node in self._graph.nodes:
            if node.op == "output":
                self._close()
                self._out.graph.call_function(loader.end, (self._context,))
                self._out.copy(node)
            elif operands := experts.operands_of(node):
                self._close()
                self._plan_experts(node, operands)
            elif node.op != "placeholder" and not self._is_deferred(node):
                self._place(node)
        if not self._has_plan:
            return None
        self.loader.forms = [(torch.Size(shape_of(n)), example(n).dtype) for n in self._given]
        self.loader.names = [self._names[node] for node in self._given]
        symbols = tuple(map(self._symbol, self._symbols))
        self._context.args = symbols, *(self._out.known[node] for node in self._given)
        return self._out.graph

    def _place(self, node: fx.Node) -> None:
        """Add a node to the run, or leave it to PyTorch before the run, or end the run."""
        try:
            tree = self._joinable(node)
        except RefusalError as refusal:
            tree = None
            node.meta.setdefault("refusal", str(refusal))
        follows = any(source in self._run for source in self._views.sources(node))
        if not follows and not (tree and tree.op in LEADING):
            reason = "" if self._may_come_first(node) else _EFFECT
        elif not (reason := self._obstacle(node)):
            self._run[node] = tree
            self._read.update(map(storage, node.all_input_nodes))
            return
        if reason:
            self._close()
            self.coverage.cut(node, reason)
        self._keep(node)

    def _keep(self, node: fx.Node) -> None:
        if self._padded and node is self._padded.finder:  # It takes the batch's sizes first.
            given = (
                *map(self._out.size, (self._padded.size, self._padded.length)),
                *map(self._out.need, node.all_input_nodes),
            )
            self._out.known[node] = self._out.graph.call_function(node.target, given)  # type: ignore[arg-type]
        else:
            self._out.copy(node)
        self.coverage.kept(node)

    def _may_come_first(self, node: fx.Node) -> bool:
        """Whether a node that reads nothing of the run leaves the run's operands as they are."""
        if node.op == "get_attr" or effects.is_pure(node) or "assert" in nodes.called(node):
            return True
        is_write = (
            _is_private_write(node) or effects.is_in_place(node) or name_of(node) == "setitem"
        )
        return is_write and storage(node.args[0]) not in self._read | {None}

    def _obstacle(self, node: fx.Node) -> str:
        """Return why a node cannot run within a plan, be it as ours or as PyTorch's."""
        if _is_private_write(node):
            if node.args[0] in self._views or nodes.is_view(node.all_input_nodes[0]):
                return "it writes to a view"
        elif not effects.is_pure(node):
            return _EFFECT
        if effects.may_draw(node):
            return "it draws random numbers"
        if node.meta.get("is_mask"):
            return "it makes a mask of a plan's result"
        if any(self._views.get(n, True) is None for n in node.all_input_nodes):
            return "it takes all pieces of a split"
        if nodes.is_view(node) and any(map(self._run.get, self._views.sources(node))):
            return "plans lack this view"
        if isinstance(value := example(node), tuple | list):
            is_picked = all(name_of(user) == "getitem" for user in node.users)
            return "" if is_picked else "its results are used as one"
        if isinstance(value, Tensor) and not nodes.is_view(node):
            if not (dtype_of(node) and self._is_known(*shape_of(node))):
                return "its result is no plain tensor of known sizes"
            return "its result is empty or has gaps" if nodes.dense_order(node) is None else ""
        return "" if value is None or dtype_of(node) else "its result is a number"

    def _position(self, weight: fx.Node) -> int:
        return self._given.setdefault(weight, len(self._given))

    def _is_known(self, *sizes: Any) -> bool:
        return symbols_of(*sizes) <= self._symbols.keys()

    def _is_size(self, node: fx.Node) -> bool:
        """Whether a node's value follows from the inputs' sizes."""
        value, name = example(node), name_of(node)
        sizes = value if isinstance(value, torch.Size) else (value,)
        return (
            all(type(size) in (int, torch.SymInt) for size in sizes)
            and nodes.is_exact(tuple(map(nodes.size_of, sizes)))
            and name != "item"
            and bool(name or node.all_input_nodes)
            and self._is_known(*map(nodes.size_of, sizes))
        )

    def _is_deferred(self, node: fx.Node) -> bool:
        """Mark what is computed only where it is needed: a size, a view, or more weights."""
        name, inputs = name_of(node), node.all_input_nodes
        if self._is_size(node):
            node.meta["is_size"] = True
            return True
        if not inputs or not effects.is_pure(node):
            return False
        if (
            name in _FOLDED
            and all(n.meta.get("is_fixed") for n in inputs)
            and self._is_steady(node)
        ):
            node.meta["is_fixed"] = True
            return True
        if storage(node) is None or storage(node) != storage(inputs[0]):
            return False
        if not (dtype_of(inputs[0]) or inputs[0] in self._views):
            return False
        if name in SPLITS and all(
            n.meta.get("is_size") or n.op == "placeholder" for n in inputs[1:]
        ):
            self._views[node] = None
        else:
            with suppress(RefusalError):
                if (view := self._converted(node)).op in VIEWS:
                    self._views[node] = view
        return node in self._views

    def _converted(self, node: fx.Node) -> Node:
        value, dtypes = example(node), OneDnn().dtypes()
        is_recurrent = name_of(node) in nodes.RECURRENCES
        dtype = dtype_of(result := value[0] if is_recurrent else value)
        require(dtype in dtypes, f"its result is no {dtypes[0]} tensor")
        tree = convert(node)
        require(_has_exact_sizes(tree), "one of its sizes is rounded")
        tensors = [result]
        for leaf in leaves(tree):
            given: Any = leaf.nodes if isinstance(leaf, Made) else [getattr(leaf, "node", leaf)]
            if isinstance(leaf, Fixed | Made):
                require(all(n.meta.get("is_fixed") for n in given), "its weights may vary")
            tensors += [n for n in given if name_of(n) not in nodes.RECURRENCES]
        others = [n for n in node.all_input_nodes if not (n.meta.get("is_size") or dtype_of(n))]
        is_plain = all(isinstance(example(n), torch.SymInt | tuple | list) for n in others)
        require(is_plain, "one of its options is computed")
        allowed = {"cast": dtypes, "embedding": (dtype, *INTEGERS)}.get(tree.op, (dtype,))
        for tensor in tensors:
            require(dtype_of(tensor) in allowed, "its operands differ in their dtypes")
            require(self._is_known(*shape_of(tensor)), "its sizes depend on the data")
            require(0 not in shape_of(tensor), "one of its tensors is empty")
        return tree

    def _joinable(self, node: fx.Node) -> Node:
        require(is_converted(node), "plans lack it")
        require(_is_private_write(node) or effects.is_pure(node), _EFFECT)
        return self._converted(node)

    def _is_needed(self, node: fx.Node, members: dict[fx.Node, None]) -> bool:
        """Whether a node outside the subgraph reads this one, or a view of it."""
        return any(
            self._is_needed(user, members) if user in self._views else not self._is_size(user)
            for user in node.users
            if user not in members
        )

    def _close(self) -> None:
        members, self._run, self._read = Members(self._run, self._views), {}, set()
        needed = [node for node in members.within if self._is_needed(node, members.within)]
        for node in members.before:
            self._keep(node)
        if needed:
            self._plan(members, needed)
        else:
            members.after[:0] = members.within
        for node in members.after:
            self._keep(node)

    def _plan(self, members: Members, needed: list[fx.Node]) -> None:
        outputs = [node for node in needed if node in members.ours]
        leaving = [node for node in needed if node not in members.ours]
        builder = Builder(members, self._views, self._position)
        results = [Node("output", [builder.value(n)], (nodes.dense_order(n),)) for n in outputs]
        builder.state_results(leaving)
        calls, extras = builder.stretches.compiled(leaving)
        inputs = list({node: None for node in builder.nodes.values() if node.op == "input"})
        precision = self._report.precision
        fused, notes = passes.fuse([*inputs, *builder.nodes.values(), *results], precision)
        self.coverage.fusions += notes
        self.coverage.planned(members.ours)
        for node in builder.stretches.of:
            self.coverage.hosted(node, node.meta.get("refusal", _APART))
        for product in (node for node in fused.nodes if node.op in PRODUCTS):
            self._tell_precision(product.inputs[1].recipe, product.options.precision)
        padded = self._padded if can_unpad(fused) else None
        batch, other = padded and builder.names_of(*padded[1:3]), builder.other_request()
        unpadded = padded and Unpadded(fused, batch, len(builder.sizes), other, padded.is_asked)
        is_exposed = any(node in self._exposed for node in members.ours)
        plans = Plans(
            text_of(fused.nodes),
            [node.recipe for node in fused.with_op("weight")],
            [node.dtype for node in inputs],
            other,
            unpadded,
            calls,
            self._report,
            may_use_winograd=not (is_exposed or self._is_frozen),  # Frozen weights must not grow.
        )
        original = self._original(members, [*extras, *builder.inputs], [*outputs, *leaving])
        self._has_plan = True
        sizes = tuple(map(self._out.size, builder.sizes))
        padding = self._out.known[self._padded.finder] if self._padded and unpadded else None
        arguments: Any = self._context, sizes, padding, tuple(map(self._out.need, extras))
        arguments += tuple(map(self._out.need, builder.inputs))
        call = self._out.graph.call_function(Subgraph(plans, original, self._report), arguments)
        for at, node in enumerate([*outputs, *leaving]):
            self._out.known[node] = self._out.graph.call_function(operator.getitem, (call, at))

    def _plan_experts(self, node: fx.Node, operands: Sequence[fx.Node]) -> None:
        recipe, self._has_plan = recipe_of(operands[1], self._position), True
        function, precision = experts.experts_of(node, recipe, self._report)
        self.coverage.planned([node])
        self._tell_precision(recipe, precision)
        arguments = self._context, *map(self._out.need, operands)
        self._out.known[node] = self._out.graph.call_function(function, arguments)

    def _tell_precision(self, recipe: Any, precision: str | None) -> None:
        if self._report.precision:
            weights, parts = list(self._given), list[Any]()
            substituted(recipe, parts.append)
            for weight in (weights[part.position] for part in parts if type(part) is loader.Given):
                if example(weight).ndim > 1:
                    self._report.multiplies(self._names[weight], precision)

    def _original(
        self, members: Members, inputs: list[fx.Node], outputs: list[fx.Node]
    ) -> fx.Graph:
        def supply(wanted: Any) -> fx.Node:
            if isinstance(wanted, fx.Node):
                place = tensors, self._position(wanted)
            else:
                place = symbols, list(self._symbols).index(wanted)
            return emitter.graph.call_function(operator.getitem, place)

        emitter = Emitter(supply)
        symbols, tensors = map(emitter.graph.placeholder, ("symbols", "tensors"))
        for at, node in enumerate(inputs):
            emitter.known[node] = emitter.graph.placeholder(f"given_{at}")
        for node in members.within:
            emitter.copy(node)
        emitter.graph.output([emitter.known[node] for node in outputs])
        return emitter.graph
