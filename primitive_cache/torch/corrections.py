"""Correct the examples that Dynamo traces with: sizes that it would pin, and wrong strides.

Each function stands in for one of PyTorch's, which it gets as its first argument.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from primitive_cache.torch import probing, reading


def without_guards(select: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch picks a convolution's kernel by size, and each threshold would cost a capture.

    All those on the CPU give the same layout, which is all that Dynamo asks for.
    """
    sizes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
    with sizes.suppress_guards() if sizes and x.device.type == "cpu" else nullcontext():
        return select(x, *args, **kwargs)


def with_growing_length(
    produce: Callable[..., Any], env: Any, shape: Any, source: Any, context: Any, **options: Any
) -> Any:
    """Dynamo takes each size of 1 for a constant, so a cache of one token would cost a capture.

    A cache is (batch, heads, length, width), and lies within another object. Code that treats a
    length of 1 apart still gets its guard.
    """
    from torch._dynamo.source import TensorProperty, TensorPropertySource
    from torch.utils._sympy.numbers import int_oo

    sizes = produce(env, shape, source, context, **options)
    is_held = hasattr(getattr(source, "base", None), "base")
    if is_held and len(shape) == 4 and sizes[2] == 1 < min(shape[1], shape[3]):
        length = TensorPropertySource(source, TensorProperty.SIZE, 2)
        sizes[2] = env.create_symbol(
            1,
            length,
            context.dynamic_sizes[2],
            do_not_specialize_zero_one=True,
            symbolic_context=context,
        )
        if sizes[2].is_Symbol:
            env.constrain_symbol_range(sizes[2], 1, int_oo)
    return sizes


def corrected_example(compute: Callable[..., Any], node: Any, *args: Any) -> Any:
    from torch._dynamo import exc

    target = node.target
    if reading.spelling(node) == "max_pool1d":
        node.target = _pooled
    elif reading.spelling(node) == "scaled_dot_product_attention":
        node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), _decided)
    try:
        value = compute(node, *args)
    except exc.ObservedException as error:
        # PyTorch 2.14 would capture the model's `except`, though real tensors may raise nothing.
        raise exc.TorchRuntimeError(str(error)) from None
    finally:
        node.target = target
    probing.correct(node, value)
    return value


def _decided(argument: torch.fx.Node) -> Any:
    """Attention takes no symbolic flag, such as `is_causal=length > 1`. This guards its value."""
    value = reading.example(argument)
    return bool(value) if isinstance(value, torch.SymBool) else argument


def _pooled(*args: Any, **kwargs: Any) -> Any:
    """`max_pool1d` would pin its input's sizes, and so cost a capture for each."""
    *given, has_indices = args if len(args) > 6 else (*args, kwargs.pop("return_indices", False))
    both = torch.nn.functional.max_pool1d_with_indices(*given, **kwargs)
    return both if has_indices else both[0]
