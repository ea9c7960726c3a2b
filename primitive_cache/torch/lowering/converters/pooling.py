"""Pooling and reductions."""

from __future__ import annotations

from typing import Any

from torch import fx

from primitive_cache.graph.nodes import Node
from primitive_cache.torch.lowering.converters.registry import (
    axis_of,
    converts,
    integers,
    require,
)
from primitive_cache.torch.lowering.nodes import name_of, shape_of


def _window(node: fx.Node, kernel: Any, stride: Any, padding: Any) -> tuple[Any, ...]:
    rank = int(name_of(node)[-2])
    require(len(shape_of(node)) == rank + 2, "it has no batch axis")
    return rank, *(integers(numbers, rank) for numbers in (kernel, stride or kernel, padding))


@converts("max_pool1d", "max_pool2d")
def _max_pool(
    node: fx.Node,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Node:
    window = _window(node, kernel_size, stride, padding)
    return Node("max_pool", [input], (*window, integers(dilation, window[0]), bool(ceil_mode)))


@converts("avg_pool1d", "avg_pool2d")
def _avg_pool(
    node: fx.Node,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Node:
    require(divisor_override is None, "it has a divisor of its own")
    options = *_window(node, kernel_size, stride, padding), bool(ceil_mode), bool(count_include_pad)
    return Node("avg_pool", [input], (*options, None))


@converts("adaptive_avg_pool1d", "adaptive_avg_pool2d")
def _adaptive(node: fx.Node, input: Any, output_size: Any) -> Node:
    rank = int(name_of(node)[-2])
    require(len(shape_of(node)) == rank + 2, "it has no batch axis")
    return Node("adaptive_avg_pool", [input], (rank, integers(shape_of(node)[2:])))


@converts("mean", "sum")
def _reduce(node: fx.Node, input: Any, dim: Any, keepdim: Any = False) -> Node:
    rank = len(shape_of(input))
    axes = tuple(sorted(axis_of(input, axis) - rank for axis in integers(dim)))
    require(axes, "it names no axis")
    if (name_of(node), rank, axes) == ("mean", 4, (-2, -1)):
        return Node("reshape", [Node("adaptive_avg_pool", [input], (2, (1, 1)))], (shape_of(node),))
    return Node("reduce", [input], (name_of(node), axes, bool(keepdim)))
