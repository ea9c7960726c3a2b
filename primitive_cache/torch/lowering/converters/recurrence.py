"""LSTM and GRU layers."""

from __future__ import annotations

from typing import Any

from torch import fx

from primitive_cache.graph.ir import Node
from primitive_cache.ops.recurrence import side_by_side
from primitive_cache.torch.lowering.converters.registry import Made, converts, require
from primitive_cache.torch.lowering.nodes import dtype_of, name_of, shape_of


@converts("lstm", "gru")
def _recurrence(
    node: fx.Node,
    input: Any,
    hx: Any,
    params: Any,
    has_biases: Any,
    num_layers: Any,
    dropout: Any,
    train: Any,
    bidirectional: Any,
    batch_first: Any,
) -> Node:
    require(type(has_biases) is bool and not (train and dropout), "it is packed or has dropout")
    require(dtype_of(input) == "float32", "it is not in float32")
    directions, count = 1 + bidirectional, 2 + 2 * has_biases
    require(len(params) == count * directions * num_layers, "it has a projection")
    weights = []
    for start in range(0, len(params), count):
        (rows, inputs), (_, hidden) = map(shape_of, params[start : start + 2])
        parts = tuple(params[start : start + count])
        weights.append(Made(side_by_side, parts, (rows, inputs + hidden + 2)))
    states = hx if name_of(node) == "lstm" else (hx, None)
    src = Node("permute", [input], ((1, 0, 2),)) if batch_first else input
    return Node("recurrence", [src, *states, *weights], (name_of(node), directions))


def result_of(layer: fx.Node, position: int) -> Node:
    result = Node("result", [layer], (position,))
    is_transposed = not position and layer.args[-1] is True
    return Node("permute", [result], ((1, 0, 2),)) if is_transposed else result
