"""Find where Dynamo's examples have other strides than PyTorch's kernels give.

A batch normalization of a transposed tensor is one such place. Strides decide what is a view, and
so whom a write reaches. To learn them, the kernel runs once on zeros.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from primitive_cache.torch.reading import called, dtype_of, example, hint_of, is_built_in, storage

# They take long, and are foretold well.
_PRODUCTS = re.compile("linear$|^conv|attention|layer_fwd|matmul|^b?mm$|lstm|gru|rnn")
_RANDOM = re.compile(
    "rand|dropout|gumbel|fractional|normal(_|$)|bernoulli|poisson$|nomial|standard_gamma|dirichlet"
    "|lowrank|uniform|exponential|cauchy|geometric|rrelu"
)


def _kernel(node: fx.Node) -> Callable[..., Any] | None:
    """Return a function of PyTorch's own for a node. It leaves the random numbers as they are."""
    if not is_built_in(node) or _PRODUCTS.search(name := called(node)):
        return None
    if name == "rrelu":
        return lambda input, *rest, **options: torch.rrelu(input)
    function: Any = getattr(Tensor, name) if node.op == "call_method" else node.target
    return partial(function, generator=torch.Generator()) if _RANDOM.search(name) else function


def _is_in_order(x: Tensor) -> bool:
    steps = [hint_of(step) or 0 for step in x.stride()]
    return steps == sorted(steps, reverse=True) and 0 not in steps


def _stand_in(given: Any) -> Any:
    """Nothing symbolic may reach a kernel, which would pin it to its value."""
    if isinstance(value := example(given), tuple | list):
        return tuple(map(_stand_in, value))
    if not isinstance(value, Tensor):
        return hint_of(value)
    forms: Any = (list(map(hint_of, numbers)) for numbers in (value.shape, value.stride()))
    zeros: Any = torch.empty_strided(*forms, dtype=value.dtype, device="cpu")
    zeros.untyped_storage().fill_(0)
    return zeros


def _order_of(x: Tensor, axes: list[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -hint_of(x.stride(axis)))


def misjudged(node: fx.Node, value: Any) -> Iterator[tuple[Tensor, list[int]]]:
    """Yield each new tensor in a node's example that is laid out wrongly, with its true order."""
    inputs = [n for n in node.all_input_nodes if isinstance(example(n), Tensor)]
    if not all(map(dtype_of, inputs)) or all(_is_in_order(example(n)) for n in inputs):
        return
    if storage(value) in (None, *map(storage, inputs)) or not (function := _kernel(node)):
        return
    try:
        args, kwargs = fx.map_arg((node.args, node.kwargs), _stand_in)
        result = function(*args, **kwargs)
    except Exception:  # It takes no zeros or no generator, or a size depends on the data.
        return
    if isinstance(value, Tensor):
        value, result = [value], [result]
    for guess, real in zip(value, result, strict=False):
        if dtype_of(guess) and tuple(map(hint_of, guess.shape)) == real.shape and real.numel():
            long = [axis for axis, size in enumerate(real.shape) if size > 1]
            is_known = None not in map(hint_of, guess.stride()) and 0 not in real.stride()
            if is_known and _order_of(guess, long) != _order_of(real, long):
                yield guess, _order_of(real, list(range(real.ndim)))


def correct(node: fx.Node, value: Any) -> None:
    """Lay a node's example out as its result will be, before the next node is traced."""
    for guess, order in list(misjudged(node, value)):
        with guess.fake_mode, torch.no_grad():  # type: ignore[attr-defined]
            guess.as_strided_(guess.shape, torch.empty_permuted(guess.shape, order).stride())
