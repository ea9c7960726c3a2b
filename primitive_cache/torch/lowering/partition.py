"""Cut a graph from Dynamo into subgraphs that run as plans, and PyTorch's nodes between them."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.errors import RefusalError
from primitive_cache.graph import fusion
from primitive_cache.graph.nodes import PRODUCTS, VIEWS, Node, as_text
from primitive_cache.torch.lowering import effects, exposure, nodes
from primitive_cache.torch.lowering.converters import (
    RESHAPES,
    SPLITS,
    Fixed,
    convert,
    is_converted,
    require,
)
from primitive_cache.torch.lowering.coverage import Coverage
from primitive_cache.torch.lowering.emitter import Emitter
from primitive_cache.torch.lowering.nodes import (
    dtype_of,
    example,
    name_of,
    shape_of,
    storage,
    symbols_of,
)
from primitive_cache.torch.lowering.subgraphs import Builder, Members, Views
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime import loader
from primitive_cache.torch.runtime.subgraph import Subgraph
from primitive_cache.torch.weights import offload

# These operations are computed once and stored, if all their operands are weights.
_FOLDED = {*RESHAPES, *SPLITS, "_weight_norm", "norm", "cat", "stack", "getitem", ".T"}
_FOLDED |= {"t", "transpose", "permute", "to", "float", "expand", "repeat"}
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


def _leaves(node: Any) -> Iterator[fx.Node | Fixed]:
    for source in node.inputs:
        if isinstance(source, Node):
            yield from _leaves(source)
        elif source is not None:
            yield source


def _has_exact_sizes(node: Any) -> bool:
    is_ours = isinstance(node, Node)
    return not is_ours or (nodes.is_exact(node.options) and all(map(_has_exact_sizes, node.inputs)))


def _is_private_write(node: fx.Node) -> bool:
    return bool(node.meta.get("is_private_write"))


class Partition:
    def __init__(self, graph: fx.Graph, inputs: Sequence[Input], report: Report) -> None:
        self._graph, self._report = graph, report
        self._written = effects.written_storages(n for n in graph.nodes if not _is_private_write(n))
        self._out = Emitter(self._symbol)
        self.loader = loader.Loader(report)
        self._given: dict[fx.Node, int] = {}
        self._names: dict[fx.Node, str] = {}
        self._symbols: dict[Any, Any] = {}
        self._exposed = exposure.exposed_convolutions(graph)
        self._views = Views()
        self._open = Members()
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
            elif node.op != "placeholder" and not self._is_deferred(node):
                try:
                    tree = self._joinable(node)
                except RefusalError as refusal:
                    self._keep(node, str(refusal))
                else:
                    self._join(node, tree)
        if not self._has_plan:
            return None
        self.loader.forms = [(torch.Size(shape_of(n)), example(n).dtype) for n in self._given]
        self.loader.names = [self._names[node] for node in self._given]
        symbols = tuple(map(self._symbol, self._symbols))
        self._context.args = symbols, *(self._out.known[node] for node in self._given)
        return self._out.graph

    def _keep(self, node: fx.Node, reason: str) -> None:
        """Leave a node to PyTorch. If it is pure and independent, the subgraph stays open."""
        is_pure = node.op == "get_attr" or effects.is_pure(node)
        is_between = not is_pure or self._reads_open(node)
        if is_between:
            self._close()
        self._out.copy(node)
        is_own = storage(node) is not None and name_of(node) != "getitem"
        is_named = is_between or (is_own and not self._open.nodes)
        self.coverage.kept(node, reason if is_named and not node.meta.get("is_check") else None)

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
        dtype, dtypes = dtype_of(node), OneDnn().dtypes()
        require(dtype in dtypes, f"its result is no {dtypes[0]} tensor")
        tree = convert(node)
        require(_has_exact_sizes(tree), "one of its sizes is rounded")
        tensors = [node]
        for leaf in _leaves(tree):
            if isinstance(leaf, Fixed):
                require((leaf := leaf.node).meta.get("is_fixed"), "its weights may vary")
            allowed = dtypes if tree.op == "cast" else (dtype,)
            require(dtype_of(leaf) in allowed, "its operands differ in their dtypes")
            tensors.append(leaf)
        for shape in map(shape_of, tensors):
            require(self._is_known(*shape), "its sizes depend on the data")
            require(0 not in shape, "one of its tensors is empty")
        return tree

    def _reads_open(self, node: fx.Node) -> bool:
        return any(self._views.base(source) in self._open.nodes for source in node.all_input_nodes)

    def _joinable(self, node: fx.Node) -> Node:
        require(is_converted(node), "plans lack it")
        if _is_private_write(node):
            is_whole = self._views.base(node.all_input_nodes[0]) is node.args[0]
            require(is_whole, "it writes to a view")
        else:
            require(effects.is_pure(node), "it may write to a tensor or have another effect")
        tree = self._converted(node)
        require(nodes.dense_order(node) is not None, "its result has gaps")
        return tree

    def _join(self, node: fx.Node, tree: Node) -> None:
        operands = [
            n for n in _leaves(tree) if isinstance(n, fx.Node) and not n.meta.get("is_mask")
        ]
        symbols = symbols_of(*(size for n in (node, *operands) for size in shape_of(n)))
        members, is_product = self._open, tree.op in PRODUCTS
        # A plan is made for each value of its sizes, so a node with a further one starts another.
        # That keeps a decoder's growing length out of the plans for its linear layers.
        fits = symbols <= members.symbols and (
            members.products or not is_product or symbols == members.symbols
        )
        # Only a plan whose feature maps are never reshaped can serve a bucket of sizes.
        unfolds = members.convolutions > 1 and any(
            n in self._views and nodes.is_map(base := self._views.base(n)) and base in members.nodes
            for n in operands
        )
        if not fits or unfolds or not members.nodes:
            is_cut = bool(members.products)
            self._close()
            if is_cut:
                self.coverage.cut(node, "it reshapes feature maps" if fits else "its sizes differ")
            members = self._open = Members(symbols)
        members.nodes[node] = tree
        members.products += is_product
        members.convolutions += tree.op == "convolution"

    def _is_needed(self, node: fx.Node, members: dict[fx.Node, Node]) -> bool:
        """Whether a node outside the subgraph reads this one, or a view of it."""
        return any(
            self._is_needed(user, members) if user in self._views else not self._is_size(user)
            for user in node.users
            if user not in members
        )

    def _close(self) -> None:
        members, self._open = self._open, Members()
        outputs = [node for node in members.nodes if self._is_needed(node, members.nodes)]
        if not members.products or not outputs:  # PyTorch is as fast at the rest.
            for node in members.nodes:
                self._out.copy(node)
                self.coverage.kept(node, None)
            return
        builder = Builder(members, self._views, self._position)
        results = [Node("output", [builder.value(n)], (nodes.dense_order(n),)) for n in outputs]
        inputs = [builder.nodes[node] for node in builder.inputs]
        fused, notes = fusion.fuse([*inputs, *builder.nodes.values(), *results])
        self.coverage.fusions += notes
        self.coverage.planned(members.nodes)
        is_exposed = any(node in self._exposed for node in members.nodes)
        subgraph = Subgraph(
            as_text(fused),
            [node.recipe for node in fused if node.op == "weight"],
            [node.dtype for node in inputs],
            self._original(members, builder.inputs, outputs),
            self._report,
            may_use_winograd=not (is_exposed or self._is_frozen),  # Frozen weights must not grow.
        )
        self._has_plan = True
        sizes = tuple(map(self._out.size, builder.sizes))
        arguments: Any = self._context, sizes, *map(self._out.need, builder.inputs)
        call = self._out.graph.call_function(subgraph, arguments)
        for at, node in enumerate(outputs):
            self._out.known[node] = self._out.graph.call_function(operator.getitem, (call, at))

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
        for node in members.nodes:
            emitter.copy(node)
        emitter.graph.output([emitter.known[node] for node in outputs])
        return emitter.graph
