"""Compute only the rows that a model goes on to read.

A classifier reads one token of its last layer. All steps since the last attention treat each token
alone, so the selection can come before them.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from primitive_cache.errors import RefusalError
from primitive_cache.graph.ir import Node
from primitive_cache.graph.ops import VIEWS
from primitive_cache.torch.lowering import effects, nodes
from primitive_cache.torch.lowering.converters import convert
from primitive_cache.torch.lowering.nodes import dtype_of, example, name_of, shape_of

_WHOLE = slice(None)


def select_early(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if (index := _index_of(node)) and all(map(_computation, node.users)):
            steps = _steps_before(node)
            if any(name_of(step) == "linear" for step in steps):
                _narrow(node, index, steps)


def _computation(node: fx.Node) -> Node | None:
    """Return the conversion of a node that makes a new tensor, whatever its operands' strides."""
    is_plain = node.op.startswith("call") and dtype_of(node) and effects.is_pure(node)
    try:
        tree = convert(node) if is_plain else None
    except RefusalError:
        return None
    return tree if tree and tree.op not in VIEWS else None


def _index_of(node: fx.Node) -> tuple[Any, ...] | None:
    """Return the index of a node that takes one position of an axis, and leaves the last whole."""
    if name_of(node) != "getitem" or not dtype_of(node.args[0]) or len(node.all_input_nodes) > 1:
        return None
    shape, index = shape_of(node.args[0]), node.args[1]
    index = index if isinstance(index, tuple) else (index,)
    if len(shape) < 3 or not all(type(item) in (int, slice) for item in index):
        return None
    axes = [axis for axis, item in enumerate(index) if item != _WHOLE]
    if len(axes) != 1 or axes[0] == len(shape) - 1 or shape[axes[0]] == 1:
        return None
    return index if type(index[axes[0]]) is int or shape_of(node)[axes[0]] == 1 else None


def _operands_by_rows(node: fx.Node, rows: tuple[Any, ...]) -> list[fx.Node] | None:
    """Return a node's operands, if each row of its result depends only on that row of theirs."""
    if not (tree := _computation(node)) or shape_of(node)[:-1] != rows:
        return None
    is_by_rows = (
        tree.op in ("linear", "unary", "binary", "cast")
        or (tree.op in ("layer_norm", "rms_norm") and len(tree.options.shape) == 1)
        or (tree.op == "reduce" and tree.options.axes == (-1,) and tree.options.keeps_axes)
    )
    if not is_by_rows or nodes.dense_order(node) != tuple(range(len(rows) + 1)):
        return None
    given: list[Any] = tree.inputs
    operands = [n for n in given if isinstance(n, fx.Node) and len(shape_of(n)) > 1]
    return operands if all(dtype_of(n) and shape_of(n)[:-1] == rows for n in operands) else None


def _steps_before(selection: fx.Node) -> dict[fx.Node, list[fx.Node]]:
    """Return the steps by rows that serve only `selection`, each with its operands."""
    (whole,), steps = selection.all_input_nodes, dict[fx.Node, list[fx.Node]]()
    rows, waiting = shape_of(whole)[:-1], [whole]
    for node in waiting:
        is_ready = node not in steps and all(u in steps or u is selection for u in node.users)
        if is_ready and (operands := _operands_by_rows(node, rows)) is not None:
            steps[node] = operands
            waiting += operands
    return steps


def _narrow(
    selection: fx.Node, index: tuple[Any, ...], steps: dict[fx.Node, list[fx.Node]]
) -> None:
    """Move a selection before the steps. They keep the axis, since their arguments count axes."""
    kept = tuple(slice(item, item + 1 or None) if type(item) is int else item for item in index)
    (whole,), graph = selection.all_input_nodes, selection.graph
    with example(whole).fake_mode:
        for step, operands in steps.items():
            for operand in dict.fromkeys(n for n in operands if n not in steps):
                with graph.inserting_before(step):
                    part = graph.call_function(operator.getitem, (operand, kept))
                part.meta["example_value"] = example(operand)[kept]
                part.meta["storage"] = nodes.storage(operand)
                step.replace_input_with(operand, part)
            step.meta["example_value"] = example(step).new_empty(example(step)[kept].shape)
        rest = tuple(0 if type(item) is int else _WHOLE for item in index)
        selection.args, selection.meta["example_value"] = (whole, rest), example(whole)[rest]
    for node in (*steps, selection):
        node.meta.pop("storage", None)
