"""Softmax and the normalizations."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from primitive_cache.graph.ir import Node
from primitive_cache.torch.lowering.converters.registry import (
    Fixed,
    axis_of,
    converts,
    integers,
    number,
    require,
)
from primitive_cache.torch.lowering.nodes import dtype_of, name_of, shape_of


@converts("softmax", "log_softmax")
def _softmax(node: fx.Node, input: Any, dim: Any, *rest: Any, **options: Any) -> Node:
    """A `dtype` that casts shows in the result's dtype, which must be the input's."""
    return Node("softmax", [input], (axis_of(input, dim), name_of(node) == "log_softmax"))


def _epsilon(eps: Any) -> float:
    require(number(eps) > 1e-30, "its eps is zero or tiny")
    return float(eps)


@converts("layer_norm")
def _layer_norm(
    node: fx.Node,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Node:
    return Node("layer_norm", [input, weight, bias], (integers(normalized_shape), _epsilon(eps)))


@converts("rms_norm")
def _rms_norm(
    node: fx.Node, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Node:
    require(eps is not None or dtype_of(node) == "float32", "its eps depends on the dtype")
    options = integers(normalized_shape), None if eps is None else _epsilon(eps)
    return Node("rms_norm", [input, weight], options)


@converts("group_norm")
def _group_norm(
    node: fx.Node,
    input: Any,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Node:
    return Node("group_norm", [input, weight, bias], (*integers(num_groups), _epsilon(eps)))


@converts("instance_norm")
def _instance_norm(
    node: fx.Node,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Node:
    """It is pure only without running statistics."""
    require(use_input_stats is True, "it has running statistics")
    return _group_norm(node, input, shape_of(input)[1], weight, bias, eps)


@converts("batch_norm")
def _batch_norm(
    node: fx.Node,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Node:
    require(
        node.target is torch.nn.functional.batch_norm and training is False,
        "it is in training mode",
    )
    require(running_mean and running_var, "it has no running statistics")
    vectors = [vector and Fixed(vector) for vector in (running_mean, running_var, weight, bias)]
    return Node("batch_norm", [input, *vectors], (_epsilon(eps),))
