"""Correct what Dynamo traces with: sizes that it would pin, and wrong strides.

Where its numbers or functions differ from Python's, the capture is refused.
"""

from __future__ import annotations

import functools
import inspect
import operator
import random
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import fx

from primitive_cache.errors import RefusalError
from primitive_cache.torch.capture import batch_of_one, strides
from primitive_cache.torch.lowering import effects, nodes

#: Dynamo would draw them all before the graph.
DRAWS = "it draws Python's random numbers"
_POOL = re.compile("(max|avg)_pool[123]d")
_CACHED = type(functools.cache(int))


def without_guards(select: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch picks a convolution's kernel by size, and each threshold would cost a capture.

    All those on the CPU give the same layout, which is all that Dynamo asks for.
    """
    sizes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
    with sizes.suppress_guards() if sizes and x.device.type == "cpu" else nullcontext():
        return select(x, *args, **kwargs)


class Examples:
    """Computes the example of each node in one capture."""

    def __init__(self) -> None:
        self._probe = strides.Probe()
        #: Dynamo drops the nodes that only Python has used.
        self.numbers: list[batch_of_one.Number] = []

    def computed(self, compute: Callable[[], Any], node: fx.Node) -> Any:
        _require_pythons_number(node)
        target = node.target
        if _POOL.fullmatch(nodes.spelling(node)) and _has_varying_window(node):
            node.target = functools.partial(_pooled_at_any_size, nodes.spelling(node), target)
        elif nodes.spelling(node) == "linspace" and not node.kwargs.keys() & {
            "out",
            "requires_grad",
        }:
            node.target = _spaced
        elif nodes.spelling(node) == "max_pool1d":
            node.target = _pooled
        elif nodes.spelling(node) in nodes.RECURRENCES:
            node.target = _recurred
        elif nodes.spelling(node) == "scaled_dot_product_attention":
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), _decided)
        try:
            return compute()
        except Exception as error:
            # Dynamo would go on in the model's `except`, though real tensors may raise nothing.
            raise RefusalError(str(error) or type(error).__name__) from error
        finally:
            node.target = target

    def correct(self, node: fx.Node, value: Any) -> None:
        self._probe.correct(node, value)
        if isinstance(value, int | float | nodes.Symbolic):
            self.numbers.append((node.target, list(map(nodes.example, node.args)), value))

    def searched(self, search: Callable[..., Any], items: Any, wanted: Any, *rest: Any) -> Any:
        """Compare a number with each varying item of a list, which leaves guards."""
        number = wanted.as_python_constant() if wanted.is_python_constant() else None
        for item in items if isinstance(number, int | float) else ():
            if isinstance(size := getattr(item, "sym_num", None), nodes.Symbolic):
                self.numbers.append((operator.eq, [size, number], is_equal := bool(size == number)))
                if is_equal:
                    return search([wanted], wanted, *rest)
        return search(items, wanted, *rest)


def _require_pythons_number(node: fx.Node) -> None:
    kinds = {type(nodes.example(argument)) for argument in node.args}
    is_of_size = bool(node.args) and isinstance(nodes.example(node.args[0]), torch.SymInt)
    if node.target in (round, "__round__") and is_of_size and (node.args[1:] or node.kwargs):
        raise RefusalError("it rounds a size to digits")
    is_mixed = kinds & {int, torch.SymInt} and kinds & {float, torch.SymFloat}
    if node.target in (torch.sym_max, torch.sym_min) and is_mixed:
        raise RefusalError("it takes the min or max of an int and a float that depend on a size")


def require_exact(graph: fx.Graph) -> None:
    """Dynamo goes on with the sizes that a tensor had before it got other memory."""
    if any(nodes.called(node) in effects.REBINDERS for node in graph.nodes):
        raise RefusalError("it assigns to a tensor's .data")


def unrepeatable_places(graph: fx.Graph) -> set[str]:
    """Return the stack traces of the nodes that may give another result at another call."""
    given = {node for node in graph.find_nodes(op="placeholder") if nodes.storage(node)}
    return {
        node.stack_trace or ""
        for node in graph.nodes
        if effects.may_draw(node) or not given.isdisjoint(node.all_input_nodes)
    }


def require_pythons_functions(values: Iterable[Any], unrepeatable: set[str]) -> None:
    """Look among the guarded values for functions that Dynamo does not call as Python would."""
    for value in values:
        is_method = type(value) in (MethodType, BuiltinMethodType)
        if value is random or isinstance(value.__self__ if is_method else value, random.Random):
            raise RefusalError(DRAWS)
        if type(function := value.__func__ if type(value) is MethodType else value) is _CACHED:
            name = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_name", "")
            if any(f", in {name}\n" in trace for trace in unrepeatable):
                raise RefusalError(f"Dynamo would skip the cache of {name}")


def _decided(argument: fx.Node) -> Any:
    """Attention takes no symbolic flag, such as `is_causal=length > 1`. This guards its value."""
    value = nodes.example(argument)
    return bool(value) if isinstance(value, torch.SymBool) else argument


def _has_varying_window(node: fx.Node) -> bool:
    given = (nodes.example(n) for n in node.all_input_nodes)
    sizes = (n for value in given for n in (value if isinstance(value, tuple | list) else [value]))
    return bool(nodes.symbols_of(*map(nodes.size_of, sizes)))


def _pooled_at_any_size(name: str, pool: Any, *args: Any, **kwargs: Any) -> Any:
    """A window that depends on a size, as in a pooling of whole maps, would pin that size."""
    rest = ("dilation", "ceil_mode", "return_indices") if name[0] == "m" else ("ceil_mode",)
    names, rank = ("input", "kernel_size", "stride", "padding", *rest), int(name[-2])
    given = {"padding": 0, "dilation": 1} | dict(zip(names, args, strict=False)) | kwargs
    if given.get("ceil_mode") or given.get("return_indices"):
        return pool(*args, **kwargs)
    if given.get("stride") is None or given["stride"] in ((), []):
        given["stride"] = given["kernel_size"]
    x: Any = given["input"]
    lists: Any = [given[key] for key in ("kernel_size", "stride", "padding", "dilation")]
    lists = [(list(n) if isinstance(n, tuple | list) else [n]) * rank for n in lists]
    axes = zip(x.shape[-rank:], *lists, strict=False)
    counts = [(n + 2 * pad - gap * (size - 1) - 1) // step + 1 for n, size, step, pad, gap in axes]
    return x.new_empty(*x.shape[:-rank], *counts)


def _spaced(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    """`linspace` would pin its numbers."""
    ends = (nodes.hint_of(start), nodes.hint_of(end))
    return torch.linspace(*ends, 2, **options).new_empty(steps)


def _pooled(*args: Any, **kwargs: Any) -> Any:
    """`max_pool1d` would pin its input's sizes, and so cost a capture for each."""
    *given, has_indices = args if len(args) > 6 else (*args, kwargs.pop("return_indices", False))
    both = torch.nn.functional.max_pool1d_with_indices(*given, **kwargs)
    return both if has_indices else both[0]


def _recurred(x: Any, hx: Any, weights: Any, *options: Any) -> Any:
    """Dynamo would unroll a recurrent layer, and so cost a capture for each length."""
    if isinstance(options[0], tuple | list):
        raise RefusalError("a recurrent layer gets packed sequences")
    states, (*_, is_bidirectional, is_batch_first) = (
        hx if type(hx) in (tuple, list) else [hx],
        options,
    )
    length, batch = x.shape[1::-1] if is_batch_first else x.shape[:2]
    output = x.new_empty(length, batch, (1 + is_bidirectional) * states[0].shape[-1])
    return output.transpose(0, int(is_batch_first)), *(x.new_empty(state.shape) for state in states)
