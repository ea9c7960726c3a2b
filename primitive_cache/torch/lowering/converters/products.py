"""Linear layers, matrix products, convolutions and attention."""

from __future__ import annotations

from typing import Any

from torch import fx

from primitive_cache.graph.ir import Node
from primitive_cache.torch.lowering.converters.registry import (
    Fixed,
    converts,
    integers,
    number,
    require,
)
from primitive_cache.torch.lowering.nodes import shape_of


@converts("linear")
def _linear(node: fx.Node, input: Any, weight: Any, bias: Any = None) -> Node:
    require(
        len(shape_of(weight)) == 2 and (not bias or shape_of(bias) == shape_of(weight)[:1]),
        "its weight is no matrix, or its bias is broadcast",
    )
    return Node("linear", [input, Fixed(weight), bias and Fixed(bias), None], (None,))


@converts("addmm")
def _addmm(node: fx.Node, input: Any, mat1: Any, mat2: Any) -> Node:
    require(shape_of(input) == shape_of(mat2)[1:], "it adds more than a bias")
    return Node("linear", [mat1, Fixed(mat2, True), Fixed(input), None], (None,))


@converts("matmul", "mm", "bmm")
def _matmul(node: fx.Node, input: Any, other: Any) -> Node:
    if other.meta.get("is_fixed") and len(shape_of(other)) == 2:
        return Node("linear", [input, Fixed(other, True), None, None], (None,))
    return Node("matmul", [input, other])


@converts("conv1d", "conv2d", "conv3d")
def _convolution(
    node: fx.Node,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    *,
    extra: Any = None,
) -> Node:
    rank = len(shape_of(weight)) - 2
    geometry = (
        rank,
        integers(stride, rank),
        padding if isinstance(padding, str) else integers(padding, rank),
        integers(dilation, rank),
        *integers(groups),
        None if extra is None else integers(extra, rank),
    )
    return Node("convolution", [input, Fixed(weight), bias and Fixed(bias), None], (geometry, None))


@converts("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _transposed(
    node: fx.Node,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Node:
    arguments = input, weight, bias, stride, padding, dilation, groups
    return _convolution(node, *arguments, extra=output_padding)


@converts("scaled_dot_product_attention")
def _attention(
    node: fx.Node,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Node:
    require(
        dropout_p == 0 and type(is_causal) is type(enable_gqa) is bool,
        "it has dropout, or a flag that varies",
    )
    require(shape_of(node)[:-1] == shape_of(query)[:-1], "its query is broadcast")
    options = is_causal, None if scale is None else number(scale), enable_gqa
    return Node("attention", [query, key, value, attn_mask], options)
