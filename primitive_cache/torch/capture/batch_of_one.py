"""Serve a batch of one, which Dynamo takes for a constant, without making a request wait.

It assumes that any other batch has two or more. Most graphs hold for one all the same. For the
rest, another is captured at once.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from primitive_cache.torch import eligibility
from primitive_cache.torch.capture.arguments import CONSTANTS
from primitive_cache.torch.capture.other_strides import MAYBE_VIEWS
from primitive_cache.torch.lowering import nodes
from primitive_cache.torch.lowering.nodes import example, name_of, shape_of, size_of, symbols_of

#: A graph with fewer nodes is captured so fast that it can wait until it is needed.
FEWEST_NODES = 100

_ARITHMETIC = operator.add, operator.mul, operator.imul, operator.floordiv
_RELATIONS = {getattr(operator, name): name for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_REDUCTIONS = {"sum", "mean", "all", "any", "max", "min", "amax", "amin"}
_PRODUCTS = {"bmm", "baddbmm", "matmul", "linear", "addmm", "scaled_dot_product_attention"}

#: A node that gives a number or a flag: its target, its operands and its result.
Number = tuple[Any, list[Any], Any]


def holds_for_one(graph: fx.Graph, numbers: Sequence[Number], symbols: Sequence[Any]) -> bool:
    """Whether nothing has relied on the batch being above 1. The graph lacks the `numbers`.

    Each argument may have a symbol of its own for it. Strides differ for a batch of one, so the
    graph must be indifferent to those.
    """
    batch = _Batch(symbols)
    return all(batch.is_alike(*number) for number in numbers) and all(
        batch.is_kept(node) for node in graph.nodes if nodes.storage(node) is not None
    )


class _Batch:
    def __init__(self, symbols: Sequence[Any]) -> None:
        self._symbol, self._symbols = symbols[0], dict.fromkeys(symbols, symbols[0])
        self._power = functools.cache(self._power_in)

    def _is_in(self, *sizes: Any) -> bool:
        return not symbols_of(*sizes).isdisjoint(self._symbols)

    def _power_in(self, size: Any) -> float:
        """Return how often the batch is a factor of a size, or -inf if it occurs in another way."""
        if not self._is_in(size):
            return 0
        rest, power = size.xreplace(self._symbols).as_coeff_exponent(self._symbol)
        return -math.inf if self._is_in(rest) or not power.is_Integer or power < 1 else int(power)

    def is_alike(self, target: Any, operands: list[Any], result: Any) -> bool:
        """Whether Python, which may have branched on a number, would have done so for 1 too."""
        sizes = [n.node.expr if isinstance(n, nodes.Symbolic) else n for n in operands]
        if not self._is_in(*sizes):
            return True
        if relation := _RELATIONS.get(target):
            import sympy

            if not all(isinstance(n, int | sympy.Expr) for n in sizes):
                return False
            ones = (sympy.sympify(n).subs(dict.fromkeys(self._symbols, 1)) for n in sizes)
            return bool(sympy.Rel(*ones, relation) == bool(nodes.hint_of(result)))
        if type(result) is not torch.SymInt or target not in _ARITHMETIC:
            return False
        return self._power(size_of(result)) > 0 or all(self._power(size) > 0 for size in sizes)

    def _degree(self, value: Any) -> float:
        """Return the power of the batch in a tensor's count of elements."""
        if isinstance(value, tuple | list):
            return min((self._degree(x) for x in value if isinstance(x, Tensor)), default=0)
        return sum(map(self._power, shape_of(value)))

    def is_kept(self, node: fx.Node) -> bool:
        """A slice such as `x[:2]` has lost the batch, and a `squeeze` would lose it."""
        given = [example(n) for n in node.all_input_nodes if isinstance(example(n), Tensor)]
        degree, name = self._degree(example(node)), name_of(node)
        if degree < (0 if name in _REDUCTIONS else max([0, *map(self._degree, given)])):
            return False
        if name == "repeat" and given[0].is_floating_point() and degree > self._degree(given[0]):
            return False  # A graph of its own would compute such a copy of weights only once.
        if name in ("group_norm", "instance_norm"):  # They refuse a single value.
            return any(size != 1 and not self._is_in(size) for size in shape_of(node)[2:])
        if name == "squeeze" and degree:
            axis = node.args[1] if node.args[1:] else node.kwargs.get("dim")
            return type(axis) is int and not self._is_in(shape_of(given[0])[axis])
        if name in MAYBE_VIEWS - {"contiguous", "to"} and degree and not nodes.is_view(node):
            # For a batch of one it may be a view, whose strides would spread.
            firsts = shape_of(given[0])[0], shape_of(node)[0]
            return all(size in self._symbols for size in firsts) or _feeds_products(node)
        return True


def _feeds_products(node: fx.Node) -> bool:
    return all(
        name_of(user) in _PRODUCTS
        or nodes.storage(user) is None
        or (nodes.is_view(user) and _feeds_products(user))
        for user in node.users
    ) and all(user.op != "output" for user in node.users)


def _is_batch(x: Any) -> bool:
    """Whether its first row looks to Dynamo as a batch of one would."""
    is_plain = eligibility.is_strided(x) and x.ndim > 1 and not x.requires_grad
    return is_plain and x.stride(0) == max(x.stride())


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """To rebuild any other container would run the user's code."""
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)
    return value if type(value) in CONSTANTS else function(value)


def first_row(arguments: Any) -> Any:
    """Return `arguments` with one row of each tensor, or () unless all share a larger batch."""
    tensors: dict[int, Any] = {}
    try:
        _mapped(lambda x: tensors.setdefault(id(x), x), arguments)
    except RecursionError:
        return ()
    if not all(map(_is_batch, tensors.values())):
        return ()
    if len(sizes := set(map(Tensor.__len__, tensors.values()))) != 1 or max(sizes) < 2:
        return ()
    rows = {key: x[:1].detach() for key, x in tensors.items()}
    return _mapped(lambda x: rows[id(x)], arguments)
