"""Measure an optimized model's error and speed beside the original's, on the user's own inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from primitive_cache.torch.api import reports_in
from primitive_cache.torch.runtime.padding import cleared


class Comparison(NamedTuple):
    """docs/precision.md describes the fields."""

    requests: int
    largest_error: float
    mean_cosine: float
    least_cosine: float
    original_seconds: float
    optimized_seconds: float

    @property
    def speedup(self) -> float:
        return self.original_seconds / self.optimized_seconds

    def __str__(self) -> str:
        return (
            f"{self.speedup:.2f} times as fast on {self.requests:,} requests "
            f"({self.optimized_seconds:.3g} s against {self.original_seconds:.3g} s)\n"
            f"largest error {self.largest_error:.1e} of a result's largest value\n"
            f"cosine to the original's rows: mean {self.mean_cosine:.5f}, "
            f"least {self.least_cosine:.5f}"
        )


def _call(model: nn.Module, request: Any) -> Any:
    if isinstance(request, Mapping):
        return model(**request)
    return model(*request) if isinstance(request, tuple | list) else model(request)


def _floats(result: Any) -> Iterator[Tensor]:
    """Yield copies, since a model may write its next result to the same memory."""
    if isinstance(result, np.ndarray) and result.dtype.kind == "f":
        yield torch.tensor(result, dtype=torch.float64)
    elif isinstance(result, Tensor) and result.is_floating_point():
        yield result.to(torch.float64, copy=True)
    elif isinstance(result, Mapping | tuple | list):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _floats(item)


def _padding_in(ours: Tensor, masks: list[Any]) -> Tensor:
    """Find the zeros that `skip_padding` wrote. If `run` has reshaped them, they are whole rows."""
    if same := [mask for mask in masks if mask.shape == ours.shape]:
        return torch.from_numpy(np.logical_or.reduce(same)) & (ours == 0)
    is_padded = any(mask.any() and mask.shape[-1:] == ours.shape[-1:] for mask in masks)
    return (ours == 0).all(-1, keepdim=True) & (is_padded and bool(ours.any()))


def _errors(theirs: Tensor, ours: Tensor, masks: list[Any]) -> tuple[float, Tensor]:
    """Return the relative error, and each row's cosine."""
    is_special = ~theirs.isfinite() & ((theirs == ours) | (theirs.isnan() & ours.isnan()))
    is_left_out = is_special | _padding_in(ours, masks)
    theirs, ours = (x.masked_fill(is_left_out, 0).reshape(x.shape or 1) for x in (theirs, ours))
    difference = (ours - theirs).abs().max()
    lengths = theirs.norm(dim=-1), ours.norm(dim=-1)
    cosines = (theirs * ours).sum(-1) / (lengths[0] * lengths[1]).clamp_min(1e-300)
    error = float(difference / theirs.abs().max()) if difference else 0.0
    return error, cosines[lengths[0] + lengths[1] != 0]


def compare(
    original: nn.Module,
    optimized: nn.Module,
    requests: Iterable[Any],
    run: Callable[[Any, Any], Any] = _call,
) -> Comparison:
    """Answer each request with both models, once for the error and then once for the time.

    A request is a tensor, a tuple of arguments or a dict of keywords, unless `run(model, request)`
    says how to answer it. The error covers all floating-point tensors and arrays in the results.
    """
    for name, model in (("original", original), ("optimized", optimized)):
        if not isinstance(model, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, not {type(model).__name__}")
    if original is optimized:
        raise ValueError("both models are the same one: optimize it without inplace=True")
    if not reports_in(optimized):
        raise ValueError("the second model did not come from optimize(): pass the original first")
    if isinstance(requests, Tensor | Mapping | str) or not (requests := list(requests)):
        raise ValueError("requests must be a list of one request or more")
    errors, cosines, seconds = [], [], [0.0, 0.0]
    with torch.inference_mode():
        for request in requests:
            theirs, token = list(_floats(run(original, request))), cleared.set(masks := list[Any]())
            try:
                ours = list(_floats(run(optimized, request)))
            finally:
                cleared.reset(token)
            if original.training or optimized.training:
                raise ValueError("a model is in training mode: call its eval() first")
            if (shapes := [x.shape for x in theirs]) != (others := [x.shape for x in ours]):
                raise ValueError(f"the results differ in their shapes: {shapes} and {others}")
            for pair in (pair for pair in zip(theirs, ours, strict=True) if pair[0].numel()):
                error, rows = _errors(*pair, masks)
                errors.append(error)
                cosines.append(rows)
        if not errors:
            raise ValueError(
                "the results hold no floating-point tensor: pass a `run` that gives one"
            )
        for turn in np.array_split(range(len(requests)), min(len(requests), 8)):
            for at, model in enumerate((original, optimized)):
                start = perf_counter()
                for index in turn:
                    run(model, requests[index])
                seconds[at] += perf_counter() - start
    every = torch.cat(cosines)
    mean, least = (float(every.mean()), float(every.min())) if len(every) else (math.nan,) * 2
    return Comparison(len(requests), float(np.max(errors)), mean, least, *seconds)
