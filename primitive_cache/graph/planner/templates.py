"""A graph's templates. They learn from requests which numbers vary, and which go together."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.protocol import Supply
from primitive_cache.errors import InputError, UnsupportedError
from primitive_cache.graph.ir import Graph, analysis
from primitive_cache.graph.planner.sizes import Trace, hint_of
from primitive_cache.graph.planner.template import Plan, Template
from primitive_cache.graph.planner.walk import Walk
from primitive_cache.graph.serialize import graph_of
from primitive_cache.ir.tensors import Dims, Tensor

_MOST_TEMPLATES, _MOST_SAMPLES = 12, 8
_BYTES, _NODE_BYTES = 8192, 2048

Forms = Sequence[Tensor | None]
#: The forms of the inputs, and the sizes that the graph names.
Request = tuple[Forms, Dims]


class Templates:
    """One part of the cache. Threads need no lock for it, since at worst they plan twice."""

    def __init__(self, graph: Graph, has_buckets: bool, like: Dims | None) -> None:
        self._graph, self._has_buckets = graph, has_buckets
        #: The work on buckets over the time to create one, for each element of the largest input.
        self._weight = 0.0
        self.nbytes = _BYTES + _NODE_BYTES * len(graph.nodes)
        self.templates: tuple[Template, ...] = ()
        #: The numbers of the first request, and of the latest that no template served.
        self._samples: tuple[Dims, ...] = (like,) if like else ()
        #: The microseconds of work that each family of tiles has got.
        self._spent: dict[Any, float] = {}

    def plan(self, forms: Forms, sizes: Dims, supply: Supply, is_exact: bool) -> Plan:
        numbers = _numbers(forms, sizes)
        bits = self._has_buckets and costs.bits_of_buckets(self._weight * _largest(forms))
        for template in self.templates:
            if computed := template.compute((*numbers, bits)):
                break
        else:
            template = self._traced(forms, sizes, numbers, supply, bits)
            computed = template.compute((*numbers, bits))
        with suppress(UnsupportedError):  # A kernel that the template chose may lack this size.
            return template.plan(computed, supply, is_exact, self._spent)
        template = Template(self._walked(forms, sizes, supply, bits), None)
        return template.plan(template.compute(()), supply, is_exact, self._spent)

    def _walked(self, forms: Forms, sizes: Dims, supply: Supply, bits: Any) -> Walk:
        (walk := Walk(self._graph, supply, bits)).plan(forms, sizes)
        return walk

    def _traced(
        self, forms: Forms, sizes: Dims, numbers: Dims, supply: Supply, bits: int
    ) -> Template:
        samples = (*self._samples[:1], *self._samples[1:][2 - _MOST_SAMPLES :], numbers)
        if len(set(samples)) == 1:
            template = Template(self._walked(forms, sizes, supply, bits), None)
        else:
            trace = Trace()
            given = _symbolic(trace, forms, len(sizes), samples)
            walk = self._walked(*given, supply, bits and trace.atom("n[-1]", bits))
            template = Template(walk, trace)
            self.templates = template, *self.templates[: _MOST_TEMPLATES - 1]
            if walk.filters and not self._weight:
                self._weight = walk.map_work / sum(walk.filters.values()) / _largest(forms)
        self._samples = samples
        return template


def _largest(forms: Forms) -> int:
    return max([form.size for form in forms if form], default=1)


@analysis
def _has_maps(graph: Graph) -> bool:
    return any(node.options.geometry.spatial > 1 for node in graph.with_op("convolution"))


def _numbers(forms: Forms, sizes: Dims) -> Dims:
    return sum([form.shape + form.strides for form in forms if form], sizes)


def _symbolic(
    trace: Trace, forms: Forms, count: int, samples: Sequence[Dims]
) -> tuple[Forms, Dims]:
    """Return the forms and sizes, with a symbol for each number that differs between samples."""
    columns, symbols = list(zip(*samples, strict=True)), dict[Dims, Any]()

    def number(at: int, formula: Any = None) -> Any:
        given, column = trace.atom(f"n[{at}]", columns[at][-1]), columns[at]
        if formula is None:
            is_fixed = len(set(column)) == 1 or column[-1] in (0, 1)
            formula = column[-1] if is_fixed else symbols.setdefault(column, given)
        trace.decide(given, "==", formula)
        return formula

    sizes, found = tuple(map(number, range(count))), list[Tensor | None]()
    for form in forms:
        if form is not None:
            axes = range(form.ndim)
            shape, strides = [number(count + axis) for axis in axes], [None] * form.ndim
            # The stride that would follow without a gap, and its value in each sample.
            step, steps = 1, (1,) * len(samples)
            for axis in reversed(form.order):
                at = count + form.ndim + axis
                follows = step if columns[at] == steps else None
                if form.shape[axis] == 1:  # Its stride means nothing.
                    strides[axis] = step  # type: ignore[call-overload]
                    continue
                strides[axis] = number(at, follows)
                if hint_of(strides[axis]):
                    step = strides[axis] * shape[axis]
                    steps = tuple(s[at] * s[count + axis] for s in samples)
            count, form = count + 2 * form.ndim, form.view(shape, strides)  # type: ignore[arg-type]
        found.append(form)
    return found, sizes


def plan_for(
    text: str,
    forms: Forms,
    sizes: Dims,
    supply: Supply,
    is_exact: bool,
    other: Request | None = None,
) -> Plan:
    """Unless `is_exact`, the plan avoids primitives that serve one size alone.

    If the caller knows which sizes can vary, it gives an `other` request, in which they do. The
    first plan then serves them all.
    """
    graph = graph_of(text)
    if len(forms) != len(graph.inputs):
        raise InputError(f"a graph of {len(graph.inputs)} inputs got {len(forms)}")
    has_buckets = not is_exact and _has_maps(graph)
    kinds = [form and (len(form.shape), form.dtype) for form in forms]
    key = text, has_buckets, len(sizes), *kinds

    def create() -> Templates:
        like = None
        if other:
            alike = [form and own for form, own in zip(forms, other[0], strict=True)]
            like = _numbers(alike, other[1])
        return Templates(graph, has_buckets, like)

    return supply.part(key, create).plan(forms, sizes, supply, is_exact)
