"""Pooling and reductions."""

from __future__ import annotations

from typing import Any

from torch import fx

from primitive_cache.graph.ir import Node
from primitive_cache.torch.lowering.converters.registry import (
    axis_of,
    converts,
    integers,
    require,
)
from primitive_cache.torch.lowering.nodes import dtype_of, name_of, shape_of


def _window(node: fx.Node, kernel: Any, stride: Any, padding: Any) -> tuple[Any, ...]:
    rank = int(name_of(node)[-2])
    require(len(shape_of(node)) == rank + 2, "it has no batch axis")
    return rank, *(integers(numbers, rank) for numbers in (kernel, stride or kernel, padding))


@converts("max_pool1d", "max_pool2d", "max_pool3d")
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
    # A plan would refuse each call, since it lets only finite values reach this kernel.
    given = *input.args, *input.kwargs.values()
    require(not any(type(n) is float and abs(n) > 1e30 for n in given), "its input may be infinite")
    window = _window(node, kernel_size, stride, padding)
    return Node("max_pool", [input], (*window, integers(dilation, window[0]), bool(ceil_mode)))


@converts("avg_pool1d", "avg_pool2d", "avg_pool3d")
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


@converts("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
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


@converts("linalg_vector_norm", "norm")
def _length(
    node: fx.Node,
    input: Any,
    ord: Any = 2,
    dim: Any = None,
    keepdim: Any = False,
    *,
    p: Any = None,
    dtype: Any = None,
) -> Node:
    is_euclidean = (ord if p is None else p) == 2 and dtype_of(input) == "float32"
    require(is_euclidean and dim is not None, "plans take only a Euclidean length along some axes")
    axes = tuple(sorted(axis_of(input, axis) - len(shape_of(input)) for axis in integers(dim)))
    require(axes, "it names no axis")
    squares = Node("reduce", [Node("unary", [input], ("square",))], ("sum", axes, bool(keepdim)))
    return Node("unary", [squares], ("power", 1.0, 0.5))
