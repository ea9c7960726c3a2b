"""Run one subgraph as a plan, or else as PyTorch's nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from primitive_cache.backends.onednn.extremes import magnitude
from primitive_cache.backends.onednn.plan import address
from primitive_cache.errors import LargeInputError, RefusalError
from primitive_cache.graph import entries, serialize
from primitive_cache.graph.analysis import nan_checks, winograd
from primitive_cache.graph.ops import FLOATS, INTEGERS
from primitive_cache.graph.planner import Request
from primitive_cache.graph.weights import Recipe, Wanted
from primitive_cache.ir.tensors import Dims
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime.host import Host
from primitive_cache.torch.runtime.loader import Context, State

_DTYPES = {name: getattr(torch, name) for name in (*FLOATS, *INTEGERS)}
_empty = torch.empty_strided
_CPU = torch.device("cpu")


class Calls(NamedTuple):
    """PyTorch's nodes within a plan. They keep values by number, starting with the extra inputs."""

    functions: Sequence[Callable[..., Any]]
    #: The numbers of the values that follow the plan's own results.
    results: Sequence[int]


class Subgraph:
    __name__ = "plan"

    def __init__(
        self,
        text: str,
        recipes: Sequence[Recipe],
        dtypes: Sequence[str],
        other: Request | None,
        calls: Calls,
        original: fx.Graph,
        report: Report,
        may_use_winograd: bool,
    ) -> None:
        """`original` takes the context's symbols and tensors, the extra inputs and the inputs."""
        self._text, self._recipes, self._other = text, recipes, other
        self._dtypes = [(name, _DTYPES.get(name)) for name in dtypes]
        self._calls, self._graph = calls, original
        self._report = report
        self._may_use_winograd = may_use_winograd

    @functools.cached_property
    def _original(self) -> Callable[..., Any]:
        return fx.GraphModule(nn.Module(), self._graph).forward

    def __call__(
        self, context: Context, sizes: Dims, extras: tuple[Any, ...], *inputs: Tensor | None
    ) -> Any:
        try:
            return self._run(context, sizes, extras, inputs)
        except LargeInputError:
            self._may_use_winograd = False
            return self(context, sizes, extras, *inputs)
        except RefusalError as refusal:
            self._report.refused(str(refusal))
        return self._original(context.symbols, context.tensors, *extras, *inputs)

    def _run(self, context: Context, sizes: Dims, extras: Any, inputs: Any) -> list[Tensor]:
        if (state := context.state) is None:
            raise RefusalError("its weights are not as they were captured")
        if (noted := state.notes.get(key := (self, self._may_use_winograd))) is None:
            noted = state.notes[key] = self._text_for(state, context.tensors), dict[str, Any]()
        text, weights = noted
        options, addresses = [text, sizes], []
        for x, (name, dtype) in zip(inputs, self._dtypes, strict=True):
            if x is None:
                options.append(None)
            elif x.dtype is dtype:
                options.append((tuple(x.shape), x.stride(), name))
                addresses.append(x.const_data_ptr())
            else:
                raise RefusalError("an input has another dtype than Dynamo foretold")
        if not all(addresses):
            raise RefusalError("an input is empty")
        entry = entries.find(tuple(options), self._other)
        wanted = entry.plan.bound.wanted
        if wanted.name not in weights:
            weights[wanted.name] = self._addresses(wanted, state, context.tensors)
        if (packed := weights[wanted.name]) is None:
            raise RefusalError("a weight is NaN, infinite or huge")
        results = [
            _empty(shape, strides, dtype=_DTYPES[dtype], device=_CPU)
            for shape, strides, dtype, _, _ in entry.plan.outputs
        ]
        addresses += map(Tensor.data_ptr, results)
        values = dict(enumerate(extras))
        entry.run(addresses, packed, Host(self._calls.functions, values), context.lease)
        results += map(values.__getitem__, self._calls.results)
        self._report.plans += 1
        if entry.plan.bound.patched:
            self._report.winograd_plans += 1
        return results

    def _text_for(self, state: State, tensors: Sequence[Tensor]) -> str:
        """Rule Winograd's method out for each filter whose bias would not hide its rounding."""
        graph = serialize.graph_of(self._text)
        recipes = dict(zip(graph.with_op("weight"), self._recipes, strict=True))
        direct = [node.inputs[1] for node in graph.with_op("convolution")]
        if self._may_use_winograd:
            direct = []
            for node in winograd.patches_of(graph):
                weight, bias = map(recipes.get, node.inputs[1:3])
                if not state.make(Recipe(winograd.hides_rounding, (weight, bias)), None, tensors):
                    direct.append(node.inputs[1])
        return serialize.with_direct(graph, direct) if direct else self._text

    def _addresses(
        self, wanted: Wanted, state: State, tensors: Sequence[Tensor]
    ) -> tuple[int, ...] | None:
        """Return None if a weight is out of bounds."""
        found = []
        for index, packing, check in wanted.each:
            recipe = self._recipes[index]
            if check:
                measure = Recipe(nan_checks.gain if check.is_summed else magnitude, (recipe,))
                if not state.make(measure, None, tensors) < check.most:
                    return None
            found.append(address(state.make(recipe, packing, tensors)))
        return tuple(found)
