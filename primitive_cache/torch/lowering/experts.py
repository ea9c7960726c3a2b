"""Find the grouped products of a mixture of experts, and give each expert a linear layer's plan."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from torch import fx

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.graph import passes
from primitive_cache.graph.ir import Node
from primitive_cache.graph.ops import INTEGERS
from primitive_cache.graph.serialize import text_of
from primitive_cache.graph.weights import Recipe
from primitive_cache.ir.tensors import Tensor
from primitive_cache.torch.lowering import nodes
from primitive_cache.torch.lowering.nodes import dtype_of, shape_of
from primitive_cache.torch.lowering.subgraphs import UNLIKELY
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime.experts import Experts
from primitive_cache.torch.runtime.subgraph import Calls, Plans
from primitive_cache.torch.weights.arrays import as_array

# Dynamo can trace PyTorch's `grouped_mm` only in bfloat16. For other dtypes, transformers has this
# operator with the same meaning.
_STAND_IN = "transformers.grouped_mm_fallback"


def operands_of(node: fx.Node) -> Any:
    """Return the rows, the weights and the offsets, or None if plans cannot compute the node."""
    is_own = nodes.called(node).lstrip("_") == "grouped_mm" and nodes.is_built_in(node)
    if not is_own and str(node.target).removesuffix(".default") != _STAND_IN:
        return None
    given: Any = [n for n in (*node.args, *node.kwargs.values()) if n is not None]
    if len(given) != 3 or len(node.args) < 2 or not all(map(dtype_of, given)):
        return None
    x, weights, offsets = given
    is_plain = [len(shape_of(n)) for n in given] == [2, 3, 1] and nodes.dense_order(node) == (0, 1)
    is_alike = dtype_of(x) == dtype_of(weights) == dtype_of(node) in OneDnn().dtypes()
    if not (is_plain and is_alike and weights.meta.get("is_fixed")):
        return None
    fits = dtype_of(offsets) in INTEGERS and shape_of(offsets) == shape_of(weights)[:1]
    return given if fits else None


def experts_of(node: fx.Node, recipe: Any, report: Report) -> tuple[Experts, str | None]:
    """`recipe` gives the weights. Also return the products' precision."""
    count, inputs, outputs = shape_of(node.args[1])
    dtype = str(dtype_of(node))
    x = Node("input", [], (), None, dtype)
    product = Node("linear", [x, Node.weight((outputs, inputs), None, dtype), None, None])
    graph, _ = passes.fuse([x, Node("output", [product], ((0, 1),))], report.precision)
    text, other = text_of(graph.nodes), ([Tensor((UNLIKELY, inputs), (inputs, 1), "")], ())
    matrices = (Recipe(operator.getitem, (Recipe(as_array, (recipe,)), at)) for at in range(count))
    each = [
        Plans(text, [Recipe(np.transpose, (matrix,))], [dtype], other, None, Calls((), ()), report)
        for matrix in matrices
    ]
    return Experts(each, node.target, report), product.options.precision  # type: ignore[arg-type]
