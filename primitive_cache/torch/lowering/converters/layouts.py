"""Views, casts, and what only moves values."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import fx

from primitive_cache.graph.ir import Node
from primitive_cache.torch.lowering.converters import recurrence
from primitive_cache.torch.lowering.converters.registry import (
    RESHAPES,
    SPLITS,
    Table,
    axis_of,
    converts,
    is_tensor,
    number,
    require,
)
from primitive_cache.torch.lowering.nodes import (
    dtype_of,
    example,
    hint_of,
    name_of,
    shape_of,
    size_of,
)


@converts(*RESHAPES, "detach")
def _reshape(node: fx.Node, input: Any, *sizes: Any, **options: Any) -> Node:
    return Node("reshape", [input], (shape_of(node),))


@converts("narrow")
def _narrow(node: fx.Node, input: Any, dim: Any, start: Any, length: Any) -> Node:
    require(type(start) is int and start >= 0, "its start varies or is negative")
    return Node("slice", [input], (axis_of(input, dim), start, start + size_of(length), 1))


@converts("movedim", "moveaxis")
def _move(node: fx.Node, input: Any, source: Any, destination: Any) -> Node:
    axes = list(range(len(shape_of(input))))
    axes.insert(axis_of(input, destination), axes.pop(axis_of(input, source)))
    return Node("permute", [input], (tuple(axes),))


@converts(".T", ".mT")
def _transposed(node: fx.Node, input: Any, name: Any = None) -> Node:
    require(name_of(node) == ".mT" or len(shape_of(input)) == 2, "it is no matrix")
    return _transpose(node, input, -2, -1)


@converts("expand", "broadcast_to")
def _expand(node: fx.Node, input: Any, *sizes: Any) -> Node:
    return Node("expand", [input], (shape_of(node),))


@converts("permute")
def _permute(node: fx.Node, input: Any, *axes: Any) -> Node:
    axes = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes  # type: ignore[assignment]
    require(len(axes) == len(shape_of(input)), "its axes are not listed")
    return Node("permute", [input], (tuple(axis_of(input, axis) for axis in axes),))


@converts("transpose", "swapaxes", "t")
def _transpose(node: fx.Node, input: Any, dim0: Any = 0, dim1: Any = -1) -> Node:
    axes, first, second = (
        list(range(len(shape_of(input)))),
        axis_of(input, dim0),
        axis_of(input, dim1),
    )
    axes[first], axes[second] = second, first
    return Node("permute", [input], (tuple(axes),))


@converts("getitem")
def _item(node: fx.Node, input: Any, index: Any) -> Node:
    if name_of(input) in ("lstm", "gru") and type(index) is int:
        return recurrence.result_of(input, range(len(example(input)))[index])
    if not is_tensor(input):
        return _piece(node, input, index)
    items = index if isinstance(index, tuple) else (index,)
    axis, rank, result = 0, len(shape_of(input)), input
    for item in items:
        if item is Ellipsis:
            axis += rank - sum(i is not None and i is not Ellipsis for i in items)
        elif isinstance(item, slice):
            ends = item.start, item.stop, item.step
            require(not any(map(is_tensor, ends)), "its index is a tensor")
            if ends != (None, None, None):
                result = Node("slice", [result], (axis, *map(size_of, ends)))
            axis += 1
        elif item is not None:
            require(type(example(item)) in (int, torch.SymInt), "its index is a tensor or a list")
            result = Node("select", [result], (axis, size_of(item)))
    return Node("reshape", [result], (shape_of(node),))


def _piece(node: fx.Node, pieces: fx.Node, index: Any) -> Node:
    require(
        name_of(pieces) in SPLITS and type(index) is int and pieces.args,
        "it picks one of PyTorch's results",
    )
    whole: Any = pieces.args[0]
    given = pieces.args[1:] if name_of(pieces) == "unbind" else pieces.args[2:]
    axis = axis_of(whole, given[0] if given else pieces.kwargs.get("dim", 0))
    if name_of(pieces) == "unbind":
        return Node("select", [whole], (axis, index))
    lengths = [size_of(piece.shape[axis]) for piece in example(pieces)]
    end = list(itertools.accumulate(lengths))[index]
    return Node("slice", [whole], (axis, end - lengths[index], end, 1))


@converts("to", "float", "bfloat16", "type")
def _cast(node: fx.Node, input: Any, *arguments: Any, **options: Any) -> Node:
    return Node("cast", [input], (dtype_of(node),))


@converts("cat")
def _cat(node: fx.Node, tensors: Any, dim: Any = 0) -> Node:
    require(isinstance(tensors, tuple | list), "its tensors are one of PyTorch's results")
    parts = [part for part in tensors if shape_of(part) != (0,)]
    return Node("cat", parts, (axis_of(node, dim),))


@converts("stack")
def _stack(node: fx.Node, tensors: Any, dim: Any = 0) -> Node:
    require(isinstance(tensors, tuple | list), "its tensors are one of PyTorch's results")
    axis, shape = axis_of(node, dim), shape_of(node)
    require(axis < len(shape) - 1, "PyTorch is faster at interleaving")
    each = (*shape[:axis], 1, *shape[axis + 1 :])
    return Node("cat", [Node("reshape", [part], (each,)) for part in tensors], (axis,))


@converts("pad")
def _pad(node: fx.Node, input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Node:
    require(isinstance(pad, tuple | list), "its widths are not listed")
    widths = tuple(map(size_of, pad))
    require(all((hint_of(example(width)) or 0) >= 0 for width in pad), "it crops")
    return Node("pad", [input], (widths, mode, 0.0 if value is None else number(value)))


@converts("embedding")
def _embedding(node: fx.Node, input: Any, weight: Any, *rest: Any, **options: Any) -> Node:
    require(node.target is torch.nn.functional.embedding, "plans lack it with these arguments")
    return Node("embedding", [Table(weight), input])
