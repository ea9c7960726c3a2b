"""Find where Dynamo's examples have other strides than PyTorch's kernels give.

A batch normalization of a transposed tensor is one such place. Strides decide what is a view, and
so whom a write reaches. To learn them, the kernel runs once on zeros. Where that
cannot be done, the node is marked, and its result is checked at each call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from primitive_cache.torch.lowering import effects
from primitive_cache.torch.lowering.nodes import (
    called,
    dtype_of,
    example,
    hint_of,
    is_built_in,
    storage,
)


def _kernel(node: fx.Node) -> Callable[..., Any]:
    """Return PyTorch's function for a node, such that it leaves the random numbers as they are."""
    if (name := called(node)) == "rrelu":
        return lambda input, *rest, **options: torch.rrelu(input)
    function: Any = getattr(Tensor, name) if node.op == "call_method" else node.target
    return partial(function, generator=torch.Generator()) if effects.may_draw(node) else function


def _is_in_order(x: Tensor) -> bool:
    steps = [hint_of(step) or 0 for step in x.stride()]
    return steps == sorted(steps, reverse=True) and 0 not in steps


def _form(given: Any) -> Any:
    """Return all that the strides of a kernel's result depend on."""
    if isinstance(value := example(given), tuple | list):
        return tuple(map(_form, value))
    if not isinstance(value, Tensor):
        return hint_of(value)
    return value.dtype, tuple(map(hint_of, value.shape)), tuple(map(hint_of, value.stride()))


def _zeros(given: Any) -> Any:
    """Nothing symbolic may reach a kernel, which would pin it to its value."""
    if isinstance(value := example(given), tuple | list):
        return tuple(map(_zeros, value))
    if not isinstance(value, Tensor):
        return hint_of(value)
    forms: Any = (list(map(hint_of, numbers)) for numbers in (value.shape, value.stride()))
    zeros: Any = torch.empty_strided(*forms, dtype=value.dtype, device="cpu")
    zeros.untyped_storage().fill_(0)
    return zeros


def _order_of(x: Tensor, axes: list[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -hint_of(x.stride(axis)))


def _tensors(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def orders_of(value: Any) -> list[list[int] | None]:
    """Return the order of the axes of each tensor in an example, where that is known."""
    return [
        _order_of(x, list(range(x.ndim))) if dtype_of(x) and None not in _form(x)[2] else None
        for x in _tensors(value)
    ]


def are_in_orders(result: Any, orders: list[list[int] | None]) -> bool:
    for x, order in zip(_tensors(result), orders, strict=False):
        if order and x.numel():
            steps = [x.stride(axis) for axis in order if x.shape[axis] > 1]
            if steps != sorted(steps, reverse=True):
                return False
    return True


class Probe:
    """Runs each kernel once for equal arguments, as those of a model's layers are."""

    def __init__(self) -> None:
        self._results: dict[str, list[Any] | None] = {}

    def _run(self, node: fx.Node) -> list[Any] | None:
        """Return the results without their data, or None if the kernel cannot be tried."""
        key = repr((node.target, fx.map_arg((node.args, node.kwargs), _form)))
        if key not in self._results:
            try:
                args, kwargs = fx.map_arg((node.args, node.kwargs), _zeros)
                found = _tensors(_kernel(node)(*args, **kwargs))
            except Exception:  # It takes no zeros or no generator, or a size depends on the data.
                self._results[key] = None
            else:
                self._results[key] = list(map(_without_data, found))
        return self._results[key]

    def misjudged(self, node: fx.Node, value: Any) -> list[tuple[Tensor, list[int]]]:
        """Return each tensor in a node's example that is laid out wrongly, with its true order."""
        inputs = [n for n in node.all_input_nodes if isinstance(example(n), Tensor)]
        if not node.op.startswith("call") or storage(value) in (None, *map(storage, inputs)):
            return []
        is_trusted = all(map(dtype_of, inputs)) and all(_is_in_order(example(n)) for n in inputs)
        if is_built_in(node) and (
            is_trusted or effects.is_idle(node) or not all(map(dtype_of, inputs))
        ):
            return []
        if not is_built_in(node) or (results := self._run(node)) is None:
            node.meta["is_unprobed"] = True
            return []
        wrong = []
        for guess, real in zip(_tensors(value), results, strict=False):
            if (
                dtype_of(guess)
                and real is not None
                and _form(guess)[1] == real.shape
                and real.numel()
            ):
                long = [axis for axis, size in enumerate(real.shape) if size > 1]
                is_known = None not in _form(guess)[2] and 0 not in real.stride()
                if is_known and _order_of(guess, long) != _order_of(real, long):
                    wrong.append((guess, _order_of(real, list(range(real.ndim)))))
        return wrong

    def correct(self, node: fx.Node, value: Any) -> None:
        """Lay a node's example out as its result will be, before the next node is traced."""
        for guess, order in self.misjudged(node, value):
            with guess.fake_mode, torch.no_grad():  # type: ignore[attr-defined]
                guess.as_strided_(guess.shape, torch.empty_permuted(guess.shape, order).stride())


def _without_data(x: Any) -> Tensor | None:
    is_strided = isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested
    return torch.empty_strided(x.shape, x.stride(), device="meta") if is_strided else None
