"""Rewrites of a graph, so that fewer primitives compute it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from primitive_cache.graph.ir import Graph, Node, in_order
from primitive_cache.graph.passes.absorption import absorb_users
from primitive_cache.graph.passes.formulas import shorten_formulas
from primitive_cache.graph.passes.joining import join_linear_layers
from primitive_cache.graph.passes.precision import lower_precision


def fuse(nodes: Sequence[Node], precision: str | None = None) -> tuple[Graph, Counter[str]]:
    """Return the new graph, and how often each kind of product was fused."""
    nodes, notes = in_order(nodes), Counter[str]()
    # Each pass changes nodes in place, and counts what it did.
    joining = partial(join_linear_layers, precision=precision)
    for rewrite in (shorten_formulas, absorb_users, joining):
        rewrite(nodes, notes)
        nodes = in_order(nodes)
    (graph := Graph(nodes)).verify()
    lower_precision(graph, precision)
    return graph, notes
