"""Cut a graph from Dynamo into stretches that run as plans, and PyTorch's nodes between them."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.errors import RefusalError
from primitive_cache.graph import fusion
from primitive_cache.graph.nodes import DIRECT, PRODUCTS, VIEWS, Node, as_text
from primitive_cache.torch import expansion, freezing, narrowing, reading, rewriting
from primitive_cache.torch.emitting import Emitter
from primitive_cache.torch.reading import dtype_of, example, name_of, shape_of, storage, symbols_of
from primitive_cache.torch.report import Report
from primitive_cache.torch.segments import Segment
from primitive_cache.torch.sources import Loader
from primitive_cache.torch.stretches import Builder, Stretch, Views
from primitive_cache.torch.translation import RESHAPES, SPLITS, Fixed, translate

# What may be computed once, if it is computed of weights alone.
_FOLDED = {*RESHAPES, *SPLITS, "_weight_norm", "norm", "cat", "stack", "getitem", ".T"}
_FOLDED |= {"t", "transpose", "permute", "to", "float", "expand", "repeat"}
_FOLDED |= {"add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "exp", "mean", "var", "sum"}
_PRODUCT = re.compile("linear|conv|attention|layer_fwd|mm|lstm|gru|rnn|matmul|einsum")


def _leaves(node: Any) -> Iterator[fx.Node | Fixed]:
    for source in node.inputs:
        if isinstance(source, Node):
            yield from _leaves(source)
        elif source is not None:
            yield source


def _has_exact_sizes(node: Any) -> bool:
    is_ours = isinstance(node, Node)
    return not is_ours or (
        reading.is_exact(node.options) and all(map(_has_exact_sizes, node.inputs))
    )


class Partition:
    def __init__(self, module: fx.GraphModule, examples: list[Any], report: Report) -> None:
        self._module, self._report, graph = module, report, module.graph
        if any(map(reading.changes_shapes, graph.nodes)):
            raise RefusalError("it changes a tensor's shape or .data in place, or uses out=")
        expansion.expand(graph)
        rewriting.drop_idle(graph)
        narrowing.select_early(graph)
        rewriting.join_equal_views(graph)
        self._harmless, self._written = reading.make_writes_explicit(graph)
        rewriting.simplify_attention(graph, self._written | set(map(storage, self._harmless)))
        rewriting.drop_unread(graph)
        self._out = Emitter(self._symbol)
        self._loader = Loader()
        self._given: dict[fx.Node, int] = {}
        self._parameters: dict[int | None, fx.Node] = {}  # By storage, which their views share.
        self._symbols: dict[Any, Any] = {}
        self._views = Views()
        self._open = Stretch()
        self._is_frozen = False
        for node, value in zip(graph.find_nodes(op="placeholder"), examples, strict=True):
            self._take_in(node, value)
        self._context = self._out.graph.call_function(self._loader, ())

    def _take_in(self, node: fx.Node, value: Any) -> None:
        self._out.known[node] = new = self._out.graph.placeholder(node.name)
        if isinstance(value, Tensor):
            for axis, size in enumerate(shape_of(node) if dtype_of(node) else ()):
                if getattr(size, "is_Symbol", False):
                    self._symbols.setdefault(size, (new, axis))
            if isinstance(value, nn.Parameter) and storage(node):
                self._parameters[storage(node)] = node
            is_held = isinstance(value, nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
            if is_held and type(value) in (Tensor, nn.Parameter) and not value.is_inference():
                node.meta["is_fixed"] = self._is_steady(node)
                self._is_frozen |= node.meta["is_fixed"] and freezing.is_frozen(value)
        elif getattr(size := reading.size_of(node), "is_Symbol", False):
            self._symbols[size] = new

    def _is_steady(self, node: fx.Node) -> bool:
        if name_of(node) in SPLITS:
            return storage(node) not in self._written
        return (
            dtype_of(node) in ("float32", "bfloat16")
            and all(type(size) is int and size for size in shape_of(node))
            and storage(node) not in self._written
            and not any(user in self._harmless for user in node.users)
        )

    def _symbol(self, symbol: Any) -> Any:
        if isinstance(found := self._symbols[symbol], tuple):
            with self._out.graph.inserting_before(self._context):
                found = self._symbols[symbol] = self._out.graph.call_method("size", found)
        return found

    def rewritten(self) -> Callable[..., Any] | None:
        """Return None if no plan would run."""
        for node in self._module.graph.nodes:
            if node.op != "placeholder" and not self._is_deferred(node) and not self._join(node):
                is_pure = node.meta.get("is_mask") or node.op == "get_attr" or reading.is_pure(node)
                if not is_pure or self._reads_open(node):
                    self._close()
                self._out.copy(node)
                self._note_weights(node)
        if not self._loader.recipes:
            return None
        self._loader.forms = [(torch.Size(shape_of(n)), example(n).dtype) for n in self._given]
        symbols = tuple(map(self._symbol, self._symbols))
        self._context.args = symbols, *(self._out.known[node] for node in self._given)
        return fx.GraphModule(self._module, self._out.graph).forward

    def _note_weights(self, node: fx.Node) -> None:
        """Tell the report of products that PyTorch keeps. An empty batch says nothing of them."""
        name = reading.called(node)
        sources = node.all_input_nodes if _PRODUCT.search(name) else []
        if any(dtype_of(source) and 0 in shape_of(source) for source in sources):
            return
        for source in sources:
            is_whole = isinstance(example(source), nn.Parameter)
            if weight := source if is_whole else self._parameters.get(storage(source)):
                self._report.saw(weight.name, example(weight).numel(), name)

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
            and reading.is_exact(tuple(map(reading.size_of, sizes)))
            and name != "item"
            and bool(name or node.all_input_nodes)
            and self._is_known(*map(reading.size_of, sizes))
        )

    def _is_deferred(self, node: fx.Node) -> bool:
        """Mark what is computed only where it is needed: a size, a view, or more weights."""
        name, inputs = name_of(node), node.all_input_nodes
        if self._is_size(node):
            node.meta["is_size"] = True
            return True
        if not inputs or not reading.is_pure(node):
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
        elif (view := self._translated(node)) and view.op in VIEWS:
            self._views[node] = view
        return node in self._views

    def _translated(self, node: fx.Node) -> Node | None:
        dtype = dtype_of(node)
        if dtype not in OneDnn().dtypes() or not (tree := translate(node)):
            return None
        if not _has_exact_sizes(tree):
            return None
        for leaf in _leaves(tree):
            if isinstance(leaf, Fixed) and not (leaf := leaf.node).meta.get("is_fixed"):
                return None
            allowed = OneDnn().dtypes() if tree.op == "cast" else (dtype,)
            if dtype_of(leaf) not in allowed or not self._is_known(*shape_of(leaf)):
                return None
            if 0 in shape_of(leaf):
                return None
        return tree if self._is_known(*shape_of(node)) and 0 not in shape_of(node) else None

    def _reads_open(self, node: fx.Node) -> bool:
        return any(
            self._views.base(source) in self._open.members for source in node.all_input_nodes
        )

    def _join(self, node: fx.Node) -> bool:
        if not node.op.startswith("call") or not (reading.is_pure(node) or node in self._harmless):
            return False
        if not (tree := self._translated(node)) or reading.dense_order(node) is None:
            return False
        if node in self._harmless and self._views.base(node.all_input_nodes[0]) is not node.args[0]:
            return False
        operands = [
            n for n in _leaves(tree) if isinstance(n, fx.Node) and not n.meta.get("is_mask")
        ]
        symbols = symbols_of(*(size for n in (node, *operands) for size in shape_of(n)))
        stretch, is_product = self._open, tree.op in PRODUCTS
        # A plan is made for each value of its sizes. So a decoder's growing length stays out of it.
        fits = symbols <= stretch.symbols and (
            stretch.products or not is_product or symbols == stretch.symbols
        )
        # And maps share plans only as long as they stay maps.
        unfolds = stretch.convolutions > 1 and any(
            n in self._views
            and reading.is_map(base := self._views.base(n))
            and base in stretch.members
            for n in operands
        )
        if not fits or unfolds or not stretch.members:
            self._close()
            stretch = self._open = Stretch(symbols)
        stretch.members[node] = tree
        stretch.products += is_product
        stretch.convolutions += tree.op == "convolution"
        return True

    def _is_needed(self, node: fx.Node, members: dict[fx.Node, Node]) -> bool:
        """Whether a node outside the stretch reads this one, or a view of it."""
        return any(
            self._is_needed(user, members) if user in self._views else not self._is_size(user)
            for user in node.users
            if user not in members
        )

    def _close(self) -> None:
        stretch, self._open = self._open, Stretch()
        outputs = [node for node in stretch.members if self._is_needed(node, stretch.members)]
        if not stretch.products or not outputs:  # PyTorch is as fast at the rest.
            for node in stretch.members:
                self._out.copy(node)
            return
        builder = Builder(stretch, self._views, self._position)
        results = [Node("output", [builder.value(n)], (reading.dense_order(n),)) for n in outputs]
        inputs = [builder.nodes[node] for node in builder.inputs]
        nodes, notes = fusion.fuse([*inputs, *builder.nodes.values(), *results])
        self._report.fused(notes)
        text = as_text(nodes)
        for fused in nodes:
            if fused.op == "convolution":
                fused.inputs[1].options = (DIRECT,)
        direct = as_text(nodes)
        for given in builder.nodes:
            if isinstance(given, Fixed) and len(shape_of(given.node)) > 1:
                self._report.saw(given.node.name, example(given.node).numel(), None)
        segment = Segment(
            len(self._loader.recipes),
            (direct if self._is_frozen else text, direct),  # Frozen weights must not grow.
            [node.dtype for node in inputs],
            self._original(stretch, builder.inputs, outputs),
            self._report,
        )
        self._loader.recipes.append([node.recipe for node in nodes if node.op == "weight"])
        sizes = tuple(map(self._out.size, builder.sizes))
        arguments: Any = self._context, sizes, *map(self._out.need, builder.inputs)
        call = self._out.graph.call_function(segment, arguments)
        for at, node in enumerate(outputs):
            self._out.known[node] = self._out.graph.call_function(operator.getitem, (call, at))

    def _original(
        self, stretch: Stretch, inputs: list[fx.Node], outputs: list[fx.Node]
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
        for node in stretch.members:
            emitter.copy(node)
        emitter.graph.output([emitter.known[node] for node in outputs])
        return emitter.graph
