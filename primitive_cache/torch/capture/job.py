"""One capture by Dynamo.

It is whole or fails, and it ends where the graph would start. The code that Dynamo makes has
`forward`'s other effects only after the graph, so a capture has none at all.
"""

from __future__ import annotations

import builtins
import itertools
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from primitive_cache.errors import RefusalError
from primitive_cache.torch import eligibility, lowering
from primitive_cache.torch.capture import (
    assumptions,
    batch_of_one,
    corrections,
    guards,
    other_strides,
    private_api,
    recovery,
    settings,
    shape_guards,
    signals,
)
from primitive_cache.torch.capture.budget import Budget, OverrunError
from primitive_cache.torch.capture.captured import GRAPH_NAME, Capture, Captured, scope_of
from primitive_cache.torch.capture.symbols import Symbols
from primitive_cache.torch.lowering import nodes
from primitive_cache.torch.report import Report


class FailureError(Exception):
    """A module cannot be captured. Unless `is_lasting`, that says nothing of its other calls."""

    def __init__(self, reason: str, is_lasting: bool = True, cause: Any = None) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting
        #: Dynamo raises `Unsupported` for what a model does. Other errors may be about PyTorch.
        self.is_doubtful = cause is not None and type(cause).__name__ != "Unsupported"


class _Reached(signals.Abort):
    """A capture has come to its graph."""


class _Current(threading.local):
    job: Job | None = None


_current = _Current()


def is_capturing() -> bool:
    """Whether this thread is within a capture, as a signal handler or a finalizer may be."""
    return _current.job is not None


def _call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return type(module).forward(module, *args, **kwargs)
    return _note_skip()


def _note_skip() -> None:
    assert _current.job is not None
    _current.job.was_skipped = True


def _reach(*inputs: Any) -> None:
    raise _Reached


class Job:
    """Dynamo calls back for each node, for the graph, and for its guards."""

    def __init__(
        self, report: Report, name: str, held: signals.Held, batches: Collection[str], *call: Any
    ) -> None:
        """`name` is that of the module within its model, and `batches` are for its `Symbols`."""
        self._report, self._name, self._held, self._call = report, name, held, call
        self._dynamo, self._budget = private_api.load(), Budget(report.overruns)
        # Dynamo keeps its graphs with the code, and adds to the globals. These are the job's own.
        self._names: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(builtins)}
        self._names |= {f.__name__: f for f in (is_dynamo_compiling, _note_skip)}
        #: Whether Dynamo left the call to Python without a look at the model.
        self.was_skipped = False
        self._examples = corrections.Examples()
        self.symbols = Symbols(self._dynamo.size_source, batches)
        self._error: Exception | None = None
        self._output: Any = None
        #: Those of a `Capture`, as they become known.
        self._fields: dict[str, Any] = {}
        #: Dynamo's guards with their values, and what `guards.listed` makes of them.
        self.entries: Sequence[Any] = ()
        self.state: Any = None

    def run(self) -> tuple[Capture, Captured]:
        """Raise `FailureError` if the call cannot be captured."""
        function = FunctionType(_call.__code__.replace(), self._names)
        options: dict[str, Any] = {"options": {"guard_filter_fn": _filter}}
        try:
            _current.job = self
            compiled = torch.compile(
                function, backend=_backend, fullgraph=True, dynamic=True, **options
            )
            with settings.for_capture(
                self._dynamo,
                (self._dynamo.compute_example, self._compute_example),
                (self._dynamo.make_sizes, self.symbols.sizes),
                (self._dynamo.draw_example, self._refuse_draw),
                (self._dynamo.search_list, self._examples.searched),
            ):
                compiled(*self._call)
            raise FailureError("torch.compile is turned off", is_lasting=False)
        except _Reached as reached:
            frames = (frame for frame, _ in traceback.walk_tb(reached.__traceback__))
            code = next(frame.f_code for frame in frames if frame.f_globals is self._names)
        except signals.Abort:
            if self._error is None:
                raise
        except FailureError:
            raise
        except Exception as error:
            if self.was_skipped:  # From Python 3.12, Dynamo skips all that a trace function calls.
                reason = "Dynamo skipped the call, as it does at a debugger's prompt"
                raise FailureError(reason, is_lasting=False) from None
            self._error = self._error or self._failure(error, error)
        finally:
            _current.job = self._output = None
        if self._error:
            raise self._error
        return self._finished(code)

    def _finished(self, code: CodeType) -> tuple[Capture, Captured]:
        names = {k: v for k, v in self._names.items() if not k.startswith(GRAPH_NAME)}
        capture, scope = (
            Capture(code.replace(), names, **self._fields),
            scope_of(names, *self._call),
        )
        needed = itertools.compress(self.state.guards, guards.are_needed(self.entries))
        checks = guards.Guards(self._dynamo, guards.only(self.state, needed), capture.traced, scope)
        assumed = assumptions.Assumptions(self.entries, capture.traced, capture.functions, scope)
        return capture, Captured(self._dynamo, capture, checks, assumed)

    def _failure(self, error: Exception, cause: BaseException | None) -> FailureError:
        kind = type(self._call[0]).__name__
        gist = str(error).strip().partition("\n")[0][:100] or type(error).__name__
        return FailureError(f"Dynamo cannot capture {kind} ({gist})", cause=cause)

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """Keep our errors from Dynamo, which would take them for the model's."""
        self._held.deliver()
        try:
            yield
        except Exception as error:
            self._report.overruns += isinstance(error, OverrunError)
            is_refusal = isinstance(error, RefusalError)
            self._error = self._failure(error, error.__cause__) if is_refusal else error
            raise signals.Abort from None

    def _compute_example(
        self, compute: Callable[..., Any], node: fx.Node, *args: Any, **kwargs: Any
    ) -> Any:
        with self._apart():
            with self._budget.spent_on(node):
                value = self._examples.computed(partial(compute, node, *args, **kwargs), node)
            self._examples.correct(node, value)
            return value

    def _refuse_draw(self, *arguments: Any) -> None:
        with self._apart():
            raise RefusalError(corrections.DRAWS)

    def lower(self, module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        with self._apart():
            graph, root, self._output = module.graph, self._call[0], self._dynamo.tracer().output
            # Before 2.16, Dynamo would put a wrapper of its own around such a graph.
            if getattr(self._output, "torch_function_subclass_inlined", False):
                raise RefusalError("a tensor's class has its own __torch_function__")
            corrections.require_exact(graph)
            functions = nodes.definitions(graph)
            lowering.require_stock(functions)  # The graph's code would apply a patch once more.
            traced = list(dict.fromkeys(self._output.tracing_context.traced_code))
            self._unrepeatable = corrections.unrepeatable_places(graph)
            self._fields = {"traced": traced, "functions": functions}
            sources = {
                n: n.meta["grapharg"].source.name for n in graph.find_nodes(op="placeholder")
            }
            appends = not any(map(other_strides.reads_strides, traced))
            self._loosen(graph, sources, appends and other_strides.is_indifferent(graph))
            may_catch = any(map(assumptions.handlers, traced))
            self._fields["recovery"] = recovery.Recovery(graph, may_catch)
            held = itertools.chain(
                root.named_parameters(self._name), root.named_buffers(self._name)
            )
            names = {id(tensor): name for name, tensor in held}
            inputs = [
                lowering.Input(value, names.get(id(value)), private_api.is_marked_static(value))
                for value in examples
            ]
            self._fields["lowered"] = lowering.lower(
                module, inputs, self._report, self._name, appends
            )
            self._loose = [name for node, name in sources.items() if node.meta.get("is_loose")]
            return _reach

    def _loosen(self, graph: fx.Graph, sources: dict[fx.Node, str], is_indifferent: bool) -> None:
        """Find which other calls the graph can serve: a batch of one, and other strides."""
        firsts = {
            name: nodes.example(node).shape[0]
            for node, name in sources.items()
            if any(given in name for given in guards.GIVEN)  # It may lie in a call of `dict`'s.
            and nodes.dtype_of(node)
            and nodes.shape_of(node)
        }
        firsts = {k: n for k, n in firsts.items() if getattr(nodes.size_of(n), "is_Symbol", False)}
        hints = list(map(nodes.hint_of, firsts.values()))
        batches = {k: nodes.size_of(n) for k, n in firsts.items() if nodes.hint_of(n) == hints[0]}
        serves_one = (
            is_indifferent
            and batches
            and batch_of_one.holds_for_one(graph, self._examples.numbers, [*batches.values()])
        )
        self._fields["batches"] = list(batches) if serves_one else []
        given = dict(enumerate(self._call[1])) | self._call[2] if is_indifferent else {}
        tensors = {key: x for key, x in given.items() if eligibility.is_strided(x)}
        orders = {key: other_strides.dense_order(x) for key, x in tensors.items()}
        self._fields["orders"] = {key: order for key, order in orders.items() if order}
        self._fields["is_large"] = len(graph.nodes) >= batch_of_one.FEWEST_NODES

    def filter(self, entries: Sequence[Any]) -> list[bool]:
        """Dynamo need not build any guard again."""
        with self._apart():
            if not self._fields:
                raise FailureError("the call has no operation for our backend", is_lasting=False)
            corrections.require_pythons_functions((e.value for e in entries), self._unrepeatable)
            state, self.entries = self._output.dump_guards_state(), guards.without_apart(entries)
            self.state = guards.listed(state, self.entries, self._loose)
            (shapes,) = (e.orig_guard for e in entries if e.guard_type == "SHAPE_ENV")
            forms = state.input_source_to_sizes_strides
            lines = shape_guards.conditions(
                shapes.code_list or (), forms, self._fields["batches"], self._loose
            )
            self._fields["sizes"] = shape_guards.program(lines)
            return [False] * len(entries)


def _backend(module: fx.GraphModule, examples: list[Any], **options: Any) -> Callable[..., Any]:
    """Dynamo keeps each backend and filter for good, so these two hold no model."""
    assert _current.job is not None
    return _current.job.lower(module, examples)


def _filter(entries: Sequence[Any]) -> list[bool]:
    assert _current.job is not None
    return _current.job.filter(entries)
