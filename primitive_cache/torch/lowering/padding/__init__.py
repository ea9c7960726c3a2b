"""Find a padding mask in a graph from Dynamo, and mark what need not be computed for padding."""

from __future__ import annotations

from itertools import starmap
from typing import Any, NamedTuple

from torch import fx

from primitive_cache.graph.ops import FLOATS
from primitive_cache.torch.lowering import nodes
from primitive_cache.torch.lowering.nodes import dtype_of, name_of, shape_of
from primitive_cache.torch.lowering.padding import places
from primitive_cache.torch.lowering.padding.analysis import Analysis, Batch
from primitive_cache.torch.lowering.padding.masks import Mask, Masks
from primitive_cache.torch.lowering.padding.places import Place
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime import padding

# A score that is lower by so much counts for nothing. Older models hide keys by -10,000.
_SURELY_HIDDEN, _HIDDEN = -1e9, -1e4
_LEAST_SHARE = 0.6  # The layers for keys and values never need padding, and may be half of all.
_HINT = (
    "computes padded positions, because they are part of its results: "
    "unless its mask is causal, pass skip_padding=True to save that time, and get zeros there"
)
_FOR_A_PART = (
    "computes padded positions in {0} when that is captured apart from its caller: "
    "if the caller ignores them, optimize {0} itself with skip_padding=True"
)


class Padded(NamedTuple):
    #: Its node gives each call's `runtime.padding.Padding`, or None.
    finder: fx.Node
    size: Any
    length: Any
    #: Whether the user has declared that padded positions do not matter.
    is_asked: bool


def mark_padding(graph: fx.Graph, report: Report, name: str) -> Padded | None:
    """Give nodes the marks `unneeded` and `mask` of `graph.ir.Node`, and add the finder.

    A part of the model, which has a `name`, gives no zeros. Its caller might read them.
    """
    is_asked = report.skips_padding and not name
    hidden_from = _HIDDEN if is_asked else _SURELY_HIDDEN
    if not any(
        name_of(node) in ("softmax", "scaled_dot_product_attention") for node in graph.nodes
    ):
        return None
    batch = Batch(graph, Masks(graph, hidden_from))
    if not batch.attentions or _keeps_keys(batch) or not _is_known(batch):
        return None
    results = _results(batch)
    found, keeps_all = Analysis(batch, results), False
    if found.share() < _LEAST_SHARE:
        if found.obstacle:
            reason = nodes.called(found.obstacle).lstrip(".")
            report.note_padding(f"computes padded positions, because {reason} reads them")
        if not is_asked:
            return None
    elif not is_asked and results:
        if (exact := Analysis(batch, {})).share() >= _LEAST_SHARE:
            found = exact
        else:
            report.note_padding(_FOR_A_PART.format(name) if name else _HINT)
            # Rounding to int8 magnifies the last bits, so each sequence attends alone even so.
            could = any(starmap(_takes_sequences, batch.attentions.items()))
            if not (keeps_all := could and report.precision == "int8"):
                return None
    finder = _add_finder(batch, found, hidden_from, keeps_all)
    for result, place in results.items() if is_asked else ():
        with graph.inserting_before(graph.output_node()):
            axes = places.positions_of(place, shape_of(result))
            graph.call_function(padding.clear, (result, finder, axes and tuple(axes)))
    return Padded(finder, batch.size, batch.length, is_asked)


def _is_known(batch: Batch) -> bool:
    """Whether the batch's sizes follow from those of the graph's inputs."""
    given = batch.graph.find_nodes(op="placeholder")
    sizes = [
        n for node in given for n in (shape_of(node) if dtype_of(node) else [nodes.size_of(node)])
    ]
    symbols = {size for size in sizes if getattr(size, "is_Symbol", False)}
    own = batch.size, batch.length
    return nodes.is_exact(own) and nodes.symbols_of(*own) <= symbols


def _keeps_keys(batch: Batch) -> bool:
    """Whether the graph fills a decoder's cache. Its masks are causal, and so never plain."""
    leaving = set(map(nodes.storage, batch.graph.output_node().all_input_nodes))
    return any(
        nodes.storage(node.kwargs.get("key")) in leaving - {None} for node in batch.attentions
    )


def _results(batch: Batch) -> dict[fx.Node, Place]:
    """Return the graph's results that have a value or more for each position."""
    given = set(map(nodes.storage, batch.graph.find_nodes(op="placeholder")))
    found = {}
    for node in batch.graph.output_node().all_input_nodes:
        if (
            dtype_of(node) not in FLOATS
            or node in batch.masks.early
            or nodes.storage(node) in given
        ):
            continue
        repeats = any(nodes.size_of(stride) == 0 for stride in nodes.example(node).stride())
        place = None if repeats else batch.place_in(shape_of(node))
        if place and batch.has_tokens(node, place):
            found[node] = place
    return found


def _add_finder(batch: Batch, found: Analysis, hidden_from: float, keeps_all: bool) -> fx.Node:
    graph, tensors = batch.graph, dict[fx.Node, int]()

    def numbered(mask: Mask) -> tuple[int, padding.Kind]:
        return tensors.setdefault(mask[0], len(tensors)), mask[1]

    groups = list(dict.fromkeys(batch.attentions.values()))
    attentions = [tuple(map(numbered, group)) for group in groups]
    factors = [
        (numbered(mask), rank, [d.axis for d in place]) for mask, rank, place in found.factors
    ]
    finder = padding.Finder(attentions, factors, sorted(found.picks), hidden_from, keeps_all)
    for node, unneeded in found.unneeded.items():
        if unneeded and dtype_of(node):
            axes = [
                places.positions_of(place, shape_of(node)) for place in sorted(unneeded, key=str)
            ]
            node.meta["unneeded"] = tuple(axes) if all(axes) else ()
    for node, group in batch.attentions.items():
        if _takes_sequences(node, group):
            node.meta["mask"] = groups.index(group)
    layers = (n for n in graph.nodes if found.unneeded.get(n))
    first = next(n for n in (*layers, graph.output_node()) if _is_layer(n))
    _move_before(first, set(tensors))
    with graph.inserting_before(first):
        node = graph.call_function(finder, tuple(tensors))
    node.meta["is_pure"] = True
    return node


def _is_layer(node: fx.Node) -> bool:
    tree = places.conversion(node)
    return node.op == "output" or bool(tree and tree.op in ("linear", "matmul", "attention"))


def _takes_sequences(node: fx.Node, masks: tuple[Mask, ...]) -> bool:
    """Whether an attention could run for each sequence, and has no other mask than this one."""
    tree = places.conversion(node)
    if tree is None or tree.op != "attention" or dtype_of(node) != "float32":
        return False
    is_even = all(shape_of(n)[:-1] == shape_of(node)[:-1] for n in tree.inputs[:3])
    is_scaled = tree.options.scale is None or tree.options.scale > 0
    return is_even and is_scaled and masks[0][0] is tree.inputs[3]


def _move_before(first: fx.Node, needed: set[fx.Node]) -> None:
    """Compute these early nodes, and all that they need, before another."""
    later = []
    for node in reversed(first.graph.nodes):
        if node is first:
            break
        if node in needed:
            needed.update(node.all_input_nodes)
            later.append(node)
    for node in reversed(later):
        first.prepend(node)
