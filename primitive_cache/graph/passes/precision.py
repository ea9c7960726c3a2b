"""Let the products that gain from it multiply in a lower precision."""

from __future__ import annotations

from primitive_cache.graph.ir import Graph
from primitive_cache.graph.ops import PRODUCTS
from primitive_cache.ir.precision import for_filter, for_linear


def lower_precision(graph: Graph, precision: str | None) -> None:
    """This comes after all fusions, which then round no weight twice."""
    for node in graph.nodes:
        if node.op in PRODUCTS and (weight := node.inputs[1].options).dtype == "float32":
            if node.op == "linear":
                own = for_linear(precision, weight.shape)
            else:
                own = for_filter(precision, weight.shape, node.options.geometry.groups)
            node.options = node.options._replace(precision=own)
