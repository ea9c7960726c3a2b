"""Sums, means and maxima over axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from primitive_cache.dispatch import checks, nan
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import InputError
from primitive_cache.ir.descriptors import Copy, Descriptor, Fill, Reduce
from primitive_cache.ir.tensors import Tensor

Axes = int | Sequence[int] | None


@rule("reduce", "input")
def _reduce(output: Output, src: Tensor, kind: str, dim: Any, keepdim: Any) -> Descriptor:
    given = (
        []
        if dim is None
        else [checks.axis("dim", d, src.ndim) for d in checks.integers("dim", dim)]
    )
    if len(set(given)) < len(given):
        raise InputError(f"dim={dim} names an axis twice")
    axes = [axis for axis in range(src.ndim) if axis in given or not given]
    if checks.flag("keepdim", keepdim):
        dst = output(tuple(1 if axis in axes else n for axis, n in enumerate(src.shape)))
    else:
        dst = output(tuple(n for axis, n in enumerate(src.shape) if axis not in axes))
        for axis in axes:
            dst = dst.insert(axis)
    if any(not src.shape[axis] for axis in axes):
        if kind == "max":
            raise InputError(f"input of shape {src.shape} has no maximum over the empty dim={dim}")
        return Fill(dst, 0.0 if kind == "sum" else math.nan)
    return Copy(dst, ((src, dst),)) if src.shape == dst.shape else Reduce(dst, kind, src)


def sum(input: Array, dim: Axes = None, keepdim: bool = False, *, out: Array = None) -> Array:
    """Sum over the axes `dim`, by default all."""
    return run("reduce", ("sum", dim, keepdim), (input,), out)


def mean(input: Array, dim: Axes = None, keepdim: bool = False, *, out: Array = None) -> Array:
    """Average over the axes `dim`, by default all."""
    return run("reduce", ("mean", dim, keepdim), (input,), out)


def max(input: Array, dim: Axes = None, keepdim: bool = False, *, out: Array = None) -> Array:
    """Return the largest values over the axes `dim`, without indices, like `torch.amax`."""
    return nan.run_maxima("reduce", ("max", dim, keepdim), input, out)
