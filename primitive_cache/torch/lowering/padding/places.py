"""Follow a batch's positions back through a node, from its result to its operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import sympy
from torch import fx

from primitive_cache.errors import RefusalError
from primitive_cache.graph.ir import Node
from primitive_cache.graph.ops import FLOATS, VIEWS, Positions
from primitive_cache.torch.lowering import effects
from primitive_cache.torch.lowering.converters import RESHAPES, SPLITS, convert
from primitive_cache.torch.lowering.nodes import (
    dtype_of,
    example,
    name_of,
    shape_of,
    size_of,
)

_POINTWISE = {"add", "sub", "mul", "div", "pow", "where", "masked_fill", "to", "float", "type_as"}
_POINTWISE |= {"clamp", "clamp_min", "clamp_max", "reciprocal", "log1p", "expm1", "selu", "celu"}
#: These work along one axis. For each, the position of that argument, and its default.
_ALONG = {"gather": (1, None), "normalize": (2, 1), "glu": (1, -1)}


class Digit(NamedTuple):
    """Where a tensor counts up to `size`: as `index // inner % size`, along one axis."""

    axis: int
    inner: Any
    size: Any


#: Where it counts the tokens, and then the batch, unless that is always 1.
Place = tuple[Digit, ...]
Back = Callable[[Digit], Digit | None]


def positions_of(place: Place, shape: tuple[Any, ...]) -> Positions | None:
    """Return None unless both have a whole axis."""
    if any(shape[digit.axis] != digit.size for digit in place):
        return None
    return Positions(len(shape), place[1].axis if place[1:] else None, place[0].axis)


def followed(place: Place, back: Back) -> Place | None:
    digits = tuple(filter(None, map(back, place)))
    return digits if len(digits) == len(place) else None


def is_functional(node: fx.Node) -> bool:
    return node.op.startswith("call") and (
        bool(node.meta.get("is_private_write")) or effects.is_pure(node)
    )


def conversion(node: fx.Node) -> Node | None:
    with suppress(RefusalError):
        return convert(node) if dtype_of(node) in FLOATS and is_functional(node) else None
    return None


def ways_back(node: fx.Node) -> Iterator[tuple[fx.Node, Back | None]]:
    """Yield each tensor that a node reads, once for each of its parts in it.

    Where the function finds a digit in the operand, an element of the result depends only on
    elements with the same value of that digit.
    """
    known = list(_ways_back(node)) if dtype_of(node) and is_functional(node) else []
    yield from known
    for operand in node.all_input_nodes:
        if all(operand is not other for other, _ in known):
            yield operand, None


def _ways_back(node: fx.Node) -> Iterator[tuple[fx.Node, Back | None]]:
    name, tree, shape = name_of(node), conversion(node), shape_of(node)
    op, tensors = tree.op if tree else "", [n for n in node.all_input_nodes if dtype_of(n)]
    given: list[Any] = tree.inputs if tree else []

    def along(operand: Any, *axes: int) -> tuple[fx.Node, Back]:
        return operand, partial(_aligned, shape, shape_of(operand), {a % len(shape) for a in axes})

    if not shape or (op not in VIEWS and not tensors):
        return
    if op in VIEWS and name in RESHAPES:
        yield tensors[0], partial(reshaped, shape, shape_of(tensors[0]))
    elif op in VIEWS:
        source: Any = node.args[0]
        if name_of(source) in SPLITS:
            yield source, None  # `analysis` passes over it, to the tensor itself.
            source = source.args[0]
        if dtype_of(source):
            yield source, partial(_viewed, node, source)
    elif name in _POINTWISE or (op in ("unary", "binary") and "norm" not in name):
        yield from map(along, tensors)
    elif name in _ALONG and len(shape_of(tensors[0])) == len(shape):
        position, default = _ALONG[name]
        axis = node.args[position] if len(node.args) > position else node.kwargs.get("dim", default)
        if type(axis) is int and tensors[0] is node.args[0]:
            yield along(tensors[0], axis)
    elif name == "stack" and isinstance(parts := node.args[0] if node.args else None, list | tuple):
        axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        if type(axis) is int:
            yield from ((part, partial(_unstacked, axis % len(shape))) for part in parts)
    elif tree is None:
        return
    elif op in ("linear", "layer_norm", "rms_norm", "softmax"):
        count = len(getattr(tree.options, "shape", "1"))
        axes = [tree.options.axis] if op == "softmax" else range(-count, 0)
        yield along(given[0], *axes)
        yield from ((n, None) for n in (*node.args[1:], *node.kwargs.values()) if n is given[0])
    elif op == "cat" and name == "cat":
        yield from (along(part, tree.options.axis) for part in given)
    elif op == "reduce":
        yield given[0], partial(_reduced, len(shape_of(given[0])), tree.options)
    elif op == "matmul" and min(len(shape_of(n)) for n in given) > 1:
        yield along(given[0], -1)
        yield along(given[1], -2)
    elif op == "attention":
        yield along(given[0], -1)
        yield from ((n, None) for n in given[1:] if n is not None)


def _aligned(
    result: tuple[Any, ...], operand: tuple[Any, ...], mixed: set[int], digit: Digit
) -> Digit | None:
    axis = digit.axis + len(operand) - len(result)
    is_same = axis >= 0 and digit.axis not in mixed and operand[axis] == result[digit.axis]
    return digit._replace(axis=axis) if is_same else None


def _unstacked(axis: int, digit: Digit) -> Digit | None:
    return None if digit.axis == axis else digit._replace(axis=digit.axis - (digit.axis > axis))


def _reduced(rank: int, options: Any, digit: Digit) -> Digit | None:
    reduced = {axis % rank for axis in options.axes}
    axes = [axis for axis in range(rank) if options.keeps_axes or axis not in reduced]
    return None if axes[digit.axis] in reduced else digit._replace(axis=axes[digit.axis])


def _viewed(view: fx.Node, source: fx.Node, digit: Digit) -> Digit | None:
    """Find the one axis of a view's source that has the same size and stride."""
    own, others = (
        list(zip(shape_of(n), map(size_of, example(n).stride()), strict=True))
        for n in (view, source)
    )
    axes = [axis for axis, form in enumerate(others) if form == own[digit.axis] and form[1] != 0]
    return digit._replace(axis=axes[0]) if len(axes) == 1 else None


@functools.lru_cache(256)  # Layers repeat each other, and SymPy is slow.
def reshaped(given: tuple[Any, ...], other: tuple[Any, ...], digit: Digit) -> Digit | None:
    """Return the same digit of the flat index in another shape, if one axis holds it."""
    step = digit.inner * prod(given[digit.axis + 1 :])
    for axis in range(len(other)):
        inner = _quotient(step, prod(other[axis + 1 :]))
        if inner is not None and _quotient(other[axis], inner * digit.size) is not None:
            return Digit(axis, inner, digit.size)
    return None


def _quotient(size: Any, divisor: Any) -> Any:
    """Return None unless that is whole for all sizes."""
    quotient = sympy.cancel(sympy.sympify(size) / divisor)
    return (int(quotient) if quotient.is_number else quotient) if quotient.is_integer else None


def picked_position(node: fx.Node, length: Any) -> tuple[int, int] | None:
    """Return the axis and the position, if a node takes one fixed position of its operand."""
    tree = conversion(node) if name_of(node) in ("getitem", "narrow") else None
    while tree and isinstance(tree.inputs[0], Node):
        tree = tree.inputs[0]
    if not tree or tree.op not in ("select", "slice") or tree.inputs[0] is not node.args[0]:
        return None
    if shape_of(node.args[0])[tree.options.axis] != length:
        return None
    if tree.op == "select":
        position = tree.options.position
    else:
        position, stop = tree.options.start or 0, tree.options.stop
        if type(position) is not int or stop != (position + 1 or None):
            return None
    return (tree.options.axis, position) if type(position) is int else None
