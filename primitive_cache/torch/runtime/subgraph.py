"""Run one subgraph as a plan, or else as PyTorch's nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from primitive_cache.accounting import memory
from primitive_cache.backends.onednn import pages
from primitive_cache.backends.onednn.extremes import magnitude
from primitive_cache.backends.onednn.plan import address
from primitive_cache.errors import LargeInputError, RefusalError
from primitive_cache.graph import entries, serialize
from primitive_cache.graph.analysis import nan_checks, winograd
from primitive_cache.graph.ir import Graph
from primitive_cache.graph.ops import FLOATS, INTEGERS
from primitive_cache.graph.passes.unpadding import Options, unpadded
from primitive_cache.graph.planner import Request
from primitive_cache.graph.weights import Recipe, Wanted
from primitive_cache.ir import tensors
from primitive_cache.ir.tensors import Dims, dense_strides
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime.host import Host
from primitive_cache.torch.runtime.loader import Context, State
from primitive_cache.torch.runtime.padding import Padding

_MUCH_PACKING = 16 << 20
_DTYPES = {name: getattr(torch, name) for name in (*FLOATS, *INTEGERS)}
_empty = torch.empty_strided
_INDICES, _UNLIKELY = [("int64", torch.int64)] * 3, 99_991
_CPU = torch.device("cpu")


class Calls(NamedTuple):
    """PyTorch's nodes within a plan. They keep values by number, starting with the extra inputs."""

    functions: Sequence[Callable[..., Any]]
    #: The numbers of the values that follow the plan's own results.
    results: Sequence[int]


class Unpadded:
    """The versions of a graph that leave padding out. Each is made when a call first needs it."""

    def __init__(
        self, graph: Graph, batch: Any, sizes: int, other: Request | None, is_asked: bool
    ) -> None:
        """`batch` names its size and length. The count of kept positions follows the `sizes`."""
        self._graph, self._options = graph, Options(f"#{sizes}", batch[1], (), not is_asked)
        self._texts: dict[tuple[int, ...], str] = {}
        self.other = other
        if other:
            size, length = (other[1][int(n[1:])] if type(n) is str else n for n in batch)
            shapes = (_UNLIKELY,), (size, length), (size, 2)
            forms = [tensors.Tensor(shape, dense_strides(shape), "") for shape in shapes]
            self.other = [*other[0], *forms], (*other[1], _UNLIKELY)

    def text(self, plain: tuple[int, ...]) -> str:
        if plain not in self._texts:
            graph = unpadded(self._graph, self._options._replace(plain=plain))
            self._texts[plain] = serialize.text_of(graph.nodes)
        return self._texts[plain]


class Plans:
    """Those of one graph, for any sizes."""

    def __init__(
        self,
        text: str,
        recipes: Sequence[Recipe],
        dtypes: Sequence[str],
        other: Request | None,
        unpadded: Unpadded | None,
        calls: Calls,
        report: Report,
        may_use_winograd: bool = False,
    ) -> None:
        self._text, self._recipes, self._other = text, recipes, other
        self._dtypes = [(name, _DTYPES.get(name)) for name in dtypes]
        self._unpadded, self._calls, self._report = unpadded, calls, report
        self.may_use_winograd = may_use_winograd

    def run(
        self, context: Context, sizes: Dims, padding: Any, extras: Any, inputs: Any
    ) -> list[Tensor]:
        if (state := context.state) is None:
            raise RefusalError("its weights are not as they were captured")
        text, dtypes, other = self._text, self._dtypes, self._other
        if is_unpadded := padding is not None and bool(padding.indices):
            assert self._unpadded is not None
            text, other = self._unpadded.text(padding.plain), self._unpadded.other
            inputs, dtypes = (*inputs, *padding.indices), dtypes + _INDICES
            sizes = (*sizes, padding.indices[0].numel())
        if (noted := state.notes.get(key := (self, text, self.may_use_winograd))) is None:
            noted = state.notes[key] = self._settled(text, state, context.tensors), dict[str, Any]()
        text, weights = noted
        options, addresses = [text, sizes], []
        for x, (name, dtype) in zip(inputs, dtypes, strict=True):
            if x is None:
                options.append(None)
            elif x.dtype is dtype:
                options.append((tuple(x.shape), x.stride(), name))
                addresses.append(x.const_data_ptr())
            else:
                raise RefusalError("an input has another dtype than Dynamo foretold")
        if not all(addresses):
            raise RefusalError("an input is empty")
        entry = entries.find(request := tuple(options), other)
        if context.note_plan:
            context.note_plan(request, other)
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
        self._report.unpadded_plans += is_unpadded
        if entry.plan.bound.patched:
            self._report.winograd_plans += 1
        return results

    def _settled(self, text: str, state: State, tensors: Sequence[Tensor]) -> str:
        """Rule Winograd's method out for each filter whose bias would not hide its rounding."""
        graph = serialize.graph_of(text)
        recipes = dict(zip(graph.with_op("weight"), self._recipes, strict=True))
        direct = [node.inputs[1] for node in graph.with_op("convolution")]
        if self.may_use_winograd:
            direct = []
            for node in winograd.patches_of(graph):
                weight, bias = map(recipes.get, node.inputs[1:3])
                if not state.make(Recipe(winograd.hides_rounding, (weight, bias)), None, tensors):
                    direct.append(node.inputs[1])
        return serialize.with_direct(graph, direct) if direct else text

    def _addresses(
        self, wanted: Wanted, state: State, tensors: Sequence[Tensor]
    ) -> tuple[int, ...] | None:
        """Return None if a weight is out of bounds."""
        found, before = [], memory().weights.current
        for index, packing, check in wanted.each:
            recipe = self._recipes[index]
            if check:
                measure = Recipe(nan_checks.gain if check.is_summed else magnitude, (recipe,))
                if not state.make(measure, None, tensors) < check.most:
                    return None
            found.append(address(state.make(recipe, packing, tensors)))
        if memory().weights.current > before + _MUCH_PACKING:
            pages.trim_heap()  # Joined and folded weights have passed through it.
        return tuple(found)


class Subgraph:
    __name__ = "plan"

    def __init__(self, plans: Plans, original: fx.Graph, report: Report) -> None:
        """`original` takes the context's symbols and tensors, the extra inputs and the inputs."""
        self._plans, self._graph, self._report = plans, original, report

    @functools.cached_property
    def _original(self) -> Callable[..., Any]:
        return fx.GraphModule(nn.Module(), self._graph).forward

    def __call__(
        self,
        context: Context,
        sizes: Dims,
        padding: Padding | None,
        extras: tuple[Any, ...],
        *inputs: Tensor | None,
    ) -> Any:
        try:
            return self._plans.run(context, sizes, padding, extras, inputs)
        except LargeInputError:
            self._plans.may_use_winograd = False
            return self(context, sizes, padding, extras, *inputs)
        except RefusalError as refusal:
            self._report.refused(str(refusal))
        return self._original(context.symbols, context.tensors, *extras, *inputs)
