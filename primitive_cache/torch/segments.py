"""Run one stretch of a captured graph as a plan, or else as it was."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from primitive_cache.errors import LargeInputError, RefusalError
from primitive_cache.graph import entries
from primitive_cache.torch.report import Report
from primitive_cache.torch.sources import Context

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_empty = torch.empty_strided
_CPU = torch.device("cpu")


class Segment:
    __name__ = "plan"

    def __init__(
        self,
        number: int,
        texts: tuple[str, str],
        dtypes: Sequence[str],
        original: fx.Graph,
        report: Report,
    ) -> None:
        """The second text does without Winograd's method.

        `original` takes the context's symbols and tensors, then the inputs.
        """
        self._number = number
        self._text, self._direct = texts
        self._dtypes = [(name, _DTYPES.get(name)) for name in dtypes]
        self._graph = original
        self._report = report

    @functools.cached_property
    def _original(self) -> Callable[..., Any]:
        return fx.GraphModule(nn.Module(), self._graph).forward

    def __call__(self, context: Context, sizes: tuple[int, ...], *inputs: Tensor | None) -> Any:
        options: list[Any] = [self._text, sizes]
        addresses, is_as_captured = [], True
        for x, (name, dtype) in zip(inputs, self._dtypes, strict=True):
            if x is None:
                options.append(None)
            else:
                options.append((tuple(x.shape), x.stride(), name))
                addresses.append(x.data_ptr())
                is_as_captured &= x.dtype is dtype
        try:
            if context.state is None:
                raise RefusalError(
                    "its weights were made in inference mode, or are not as captured"
                )
            if not is_as_captured:  # Dynamo takes `random.random()` for a float32.
                raise RefusalError("an input has another dtype than Dynamo foretold")
            if not all(addresses):
                raise RefusalError("an input is empty")
            entry = entries.find(tuple(options))
            results = [
                _empty(shape, strides, dtype=_DTYPES[dtype], device=_CPU)
                for shape, strides, dtype, _, _ in entry.results
            ]
            addresses += map(Tensor.data_ptr, results)
            entry.run(addresses, context.state.weights[self._number], context.read)
        except LargeInputError:
            self._text = self._direct
            return self(context, sizes, *inputs)
        except RefusalError as refusal:
            self._report.refused(str(refusal))
        else:
            self._report.plans += 1
            return results
        return self._original(context.symbols, context.tensors, *inputs)
