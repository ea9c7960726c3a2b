"""PyTorch as the host of a plan: its kernels, and the nodes that run in the plan's middle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from primitive_cache.errors import RefusalError
from primitive_cache.graph.host import View
from primitive_cache.ir import tensors
from primitive_cache.ir.tensors import Dims

_ATEN: Any = torch.ops.aten
_CPU = torch.device("cpu")
_FLOAT32 = np.dtype("float32")


def _copied(function: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda *arguments, out: out.copy_(function(*arguments))


def _adaptive_pool(x: Tensor, spatial: int, sizes: Dims, out: Tensor) -> None:
    if max(sizes) == 1:
        _ATEN.mean.out(x, list(range(-spatial, 0)), True, out=out)
    else:
        out.copy_(getattr(functional, f"adaptive_avg_pool{spatial}d")(x, sizes))


def _attention(*arguments: Any) -> Tensor:
    *tensors, is_causal, scale, is_grouped = arguments
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": is_grouped}
    return functional.scaled_dot_product_attention(*tensors, **options)


def _without_options(name: str) -> Callable[..., Any]:
    kernel = getattr(_ATEN, name).out
    return lambda x, *options, out: kernel(x, out=out)


#: Each takes the operands, then the options.
_KERNELS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{name: getattr(torch, name) for name in ("matmul", "softmax", "log_softmax")},
    **{name: _without_options(name) for name in ("exp", "log", "mish", "erf", "sin", "cos")},
    "copy": lambda x, out: out.copy_(x),
    "power": lambda x, _, exponent, out: torch.pow(x, exponent, out=out),
    "elu": lambda x, alpha, _, out: _ATEN.elu.out(x, alpha, out=out),
    "softplus": _ATEN.softplus.out,
    "sum": lambda x, *axes, out: torch.sum(x, axes, True, out=out),
    "mean": lambda x, *axes, out: torch.mean(x, axes, True, out=out),
    "adaptive_avg_pool": _adaptive_pool,
    "attention": _copied(_attention),
    "group_norm": _copied(lambda x, w, b, groups, eps: torch.group_norm(x, groups, w, b, eps)),
    "batch_norm": _copied(
        lambda x, mean, variance, w, b, eps: functional.batch_norm(x, mean, variance, w, b, eps=eps)
    ),
}


def _tensor(view: View) -> Any:
    if view is None:
        return None
    if view.dtype is _FLOAT32:
        return torch.from_numpy(view)
    return torch.from_numpy(view.view(np.int16)).view(torch.bfloat16)


def owned(x: Tensor) -> Tensor:
    """Copy a result that has turned out to be a view of a plan's memory."""
    return x if x.untyped_storage().resizable() else x.clone()


def in_order(x: Tensor, order: Dims) -> Tensor:
    """Return a result in the layout that eager gives it."""
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=_CPU).copy_(x)


class Host:
    """Each of the `functions` takes the `values` and a call's operands, and gives its results."""

    def __init__(self, functions: Sequence[Callable[..., Any]], values: dict[int, Any]) -> None:
        self._functions, self._values = iter(functions), values
        self._shelves: dict[int, list[Tensor]] = {}

    def compute(self, name: str, options: Sequence[Any], *arrays: View) -> None:
        *operands, out = map(_tensor, arrays)
        _KERNELS[name](*operands, *options, out=out)

    def call(
        self, operands: Sequence[View], results: Sequence[tensors.Tensor], shelf: int
    ) -> list[int]:
        found = next(self._functions)(self._values, *map(_tensor, operands))
        self._shelves[shelf] = kept = list(map(_as_planned, found, results))
        return list(map(Tensor.const_data_ptr, kept))  # type: ignore[attr-defined]


def _as_planned(x: Tensor, form: tensors.Tensor) -> Tensor:
    if x.shape != form.shape or x.dtype is not getattr(torch, form.dtype) or x.is_neg():
        raise RefusalError("a result has another form than Dynamo foretold")
    if (strides := x.stride()) == form.strides:
        return x
    if all(n == 1 or a == b for n, a, b in zip(form.shape, strides, form.strides, strict=True)):
        return x
    return torch.empty_strided(form.shape, form.strides, dtype=x.dtype, device=_CPU).copy_(x)
