"""A mixture's experts: one product for each group of rows, whose sizes depend on the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from primitive_cache.errors import RefusalError
from primitive_cache.ir.tiles import round_up
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime.loader import Context
from primitive_cache.torch.runtime.subgraph import Plans

_BITS = 4


class Experts:
    __name__ = "experts"

    def __init__(self, each: Sequence[Plans], original: Callable[..., Any], report: Report) -> None:
        self._each, self._original, self._report = each, original, report

    def __call__(self, context: Context, x: Tensor, weights: Tensor, offsets: Tensor) -> Any:
        """`offsets` has the end of each expert's rows."""
        ends = [0, *offsets.tolist()]
        if ends == sorted(ends) and 0 < ends[-1] == len(x):
            try:
                return self._run(context, x, ends)
            except RefusalError as refusal:
                self._report.refused(str(refusal))
        else:
            self._report.refused("its experts' groups are not all of its rows")
        return self._original(x, weights, offs=offsets)

    def _run(self, context: Context, x: Tensor, ends: list[int]) -> Tensor:
        if context.state and self not in context.state.notes:
            for (
                plans
            ) in self._each:  # Otherwise a later request would wait for a rare one's packing.
                plans.run(context, (), None, (), (x[:1],))
            context.state.notes[self] = True
        parts = []
        for plans, (start, end) in zip(self._each, pairwise(ends), strict=True):
            if start < end:  # It takes some of its neighbours' rows too, so that few sizes occur.
                rows = min(round_up(end - start, _BITS), len(x))
                first = min(start, len(x) - rows)
                (result,) = plans.run(context, (), None, (), (x[first : first + rows],))
                parts.append(result if rows == end - start else result[start - first : end - first])
        return torch.cat(parts)
