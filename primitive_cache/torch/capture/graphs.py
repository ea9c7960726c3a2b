"""The graphs of one module: capturing one more, and running the one that fits a call.

A capture is whole or fails, and it ends where the graph would start. The code that Dynamo makes
has `forward`'s other effects only after the graph, so a capture has none at all.
"""

from __future__ import annotations

import itertools
import re
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from primitive_cache import forking
from primitive_cache.backends.onednn import arena
from primitive_cache.errors import RefusalError
from primitive_cache.torch import lowering
from primitive_cache.torch.capture import (
    assumptions,
    corrections,
    guards,
    private_api,
    recovery,
    settings,
    signals,
)
from primitive_cache.torch.lowering import nodes
from primitive_cache.torch.report import Report
from primitive_cache.torch.runtime.loader import Loader

MISS = object()
_MOST_ENTRIES = 64  # Far more than `forward.py` allows, so that Dynamo's own limit never applies.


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
    #: The call that this thread runs, as guards name its parts. It is None in a capture.
    scope: dict[str, Any] | None = None
    job: _Job | None = None

    def __init__(self) -> None:
        # Dynamo checks guards under a lock of its own, which a forked child would find closed.
        self.running = forking.new_lock(forking.Rank.GRAPH)


_current = _Current()


def is_capturing() -> bool:
    """Whether this thread is within a capture, as a signal handler or a finalizer may be."""
    return _current.job is not None


def _call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return type(module).forward(module, *args, **kwargs)
    if _current.scope is None and _current.job is not None:
        _current.job.was_skipped = True
    return MISS


class _Graph:
    """What Dynamo's code calls in place of a graph."""

    assumptions: assumptions.Assumptions

    def __init__(self, function: Callable[..., Any], recover: recovery.Recovery) -> None:
        self._function, self._recovery = function, recover

    def run(self, *inputs: Any) -> Any:
        if (scope := _current.scope) is None:
            raise _Reached
        scope["start"]()
        self.assumptions.verify(scope)
        return self._recovery.run(self._function, inputs)


class Graphs:
    """It holds no module."""

    def __init__(self, report: Report, name: str) -> None:
        """`name` is that of the module within its model."""
        self.report, self.name = report, name
        self.loaders: list[Loader] = []
        # Dynamo keeps its graphs with the code and the globals. These go with this object.
        self.function = types.FunctionType(_call.__code__.replace(), globals().copy())
        self._run: Callable[..., Any] | None = None

    def __del__(self, free_arenas: Callable[[], None] = arena.free_idle) -> None:
        """Dynamo's objects refer to each other, so they would wait for a garbage collection."""
        for loader in getattr(self, "loaders", ()):
            loader.clear()
            free_arenas()

    def scope_of(self, module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
        given = {"module": module, "args": args, "kwargs": kwargs}
        return {"L": given, "G": self.function.__globals__}

    def run(
        self, module: nn.Module, args: Any, kwargs: Any, start: Callable[[], object] = tuple
    ) -> Any:
        """Return `MISS` if no graph fits. `StaleError` and `RerunError` leave no effect either.

        `start` is called between a graph's guards and the graph.
        """
        if self._run is None:
            return MISS
        outer = _current.scope
        try:
            _current.scope = self.scope_of(module, args, kwargs) | {"start": start}
            with _current.running:
                return self._run(module, args, kwargs)
        finally:
            _current.scope = outer

    def capture(self, module: nn.Module, args: Any, kwargs: Any, held: signals.Held) -> _Job:
        """Make a graph for this call, unless one fits it already, or raise `FailureError`."""
        dynamo, outer = private_api.load(), _current.scope
        job = _Job(self, self.scope_of(module, args, kwargs), dynamo, held)
        options: dict[str, Any] = {"options": {"guard_filter_fn": _filter}}
        options |= {"fullgraph": True, "dynamic": True, "recompile_limit": _MOST_ENTRIES}
        try:
            _current.scope, _current.job = None, job
            compiled = torch.compile(self.function, backend=_backend, **options)
            with settings.for_capture(
                dynamo,
                (dynamo.compute_example, job.compute_example),
                (dynamo.draw_example, job.refuse_draw),
            ):
                compiled(module, args, kwargs)
            raise FailureError("torch.compile is turned off", is_lasting=False)
        except _Reached:
            self._run = self._run or dynamo.run_only(self.function)
        except signals.Abort:
            if job.error is None:
                raise
        except FailureError:
            raise
        except Exception as error:
            if job.was_skipped:  # From Python 3.12, Dynamo skips all that a trace function calls.
                reason = "Dynamo skipped the call, as it does at a debugger's prompt"
                raise FailureError(reason, is_lasting=False) from None
            job.error = job.error or job.failure(error, error)
        finally:
            _current.scope, _current.job = outer, None
            job.reason = _reason(dynamo.guard_failures.pop(self.function.__code__, ()))
            job.scope.clear()
        if job.error:
            raise job.error
        return job


class _Job:
    """One capture. Dynamo calls back for each node, for the graph, and for its guards."""

    def __init__(
        self, graphs: Graphs, scope: dict[str, Any], dynamo: private_api.Dynamo, held: signals.Held
    ) -> None:
        self.scope = scope
        #: None if no graph was made, since one fits already.
        self.graph: _Graph | None = None
        self.nodes = 0
        #: Why the earlier graphs did not fit.
        self.reason = ""
        self.error: Exception | None = None
        #: Whether Dynamo left the call to Python without a look at the model.
        self.was_skipped = False
        self._graphs, self._dynamo, self._held = graphs, dynamo, held
        self._kind = type(scope["L"]["module"]).__name__
        self._examples = corrections.Examples()
        self._functions: list[tuple[Any, str]] = []
        self._code: list[types.CodeType] = []
        self._unrepeatable: set[str] = set()

    def failure(self, error: Exception, cause: BaseException | None) -> FailureError:
        return FailureError(f"Dynamo cannot capture {self._kind} ({_gist(error)})", cause=cause)

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """Keep our errors from Dynamo, which would take them for the model's."""
        self._held.deliver()
        try:
            yield
        except Exception as error:
            self.error = (
                self.failure(error, error.__cause__) if isinstance(error, RefusalError) else error
            )
            raise signals.Abort from None

    def compute_example(
        self, compute: Callable[..., Any], node: fx.Node, *args: Any, **kwargs: Any
    ) -> Any:
        with self._apart():
            return self._examples.corrected(lambda: compute(node, *args, **kwargs), node)

    def refuse_draw(self, *arguments: Any) -> None:
        with self._apart():
            raise RefusalError(corrections.DRAWS)

    def lower(self, module: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        with self._apart():
            graphs, graph, root = self._graphs, module.graph, self.scope["L"]["module"]
            corrections.require_exact(graph)
            lowering.require_stock(graph)  # The graph's code would apply a patch once more.
            self.nodes, self._functions = len(graph.nodes), nodes.definitions(graph)
            self._unrepeatable = corrections.unrepeatable_places(graph)
            self._code = list(dict.fromkeys(self._dynamo.traced_code()))
            recover = recovery.Recovery(graph, any(map(assumptions.handlers, self._code)))
            held = itertools.chain(
                root.named_parameters(graphs.name), root.named_buffers(graphs.name)
            )
            names = {id(tensor): name for name, tensor in held}
            inputs = [
                lowering.Input(value, names.get(id(value)), private_api.is_marked_static(value))
                for value in examples
            ]
            function, loader = lowering.lower(module, inputs, graphs.report, graphs.name)
            graphs.loaders += [loader] if loader else []
            self.graph = _Graph(function, recover)
            return self.graph.run

    def filter(self, entries: Sequence[Any]) -> list[bool]:
        with self._apart():
            if self.graph is None:
                raise FailureError("the call has no operation for our backend", is_lasting=False)
            corrections.require_pythons_functions((e.value for e in entries), self._unrepeatable)
            self.graph.assumptions = assumptions.Assumptions(
                entries, self._code, self._functions, self.scope
            )
            return guards.are_needed(entries)


def _backend(module: fx.GraphModule, examples: list[Any], **options: Any) -> Callable[..., Any]:
    """Dynamo keeps each backend and filter for good, so these two hold no model."""
    assert _current.job is not None
    return _current.job.lower(module, examples)


def _filter(entries: Sequence[Any]) -> list[bool]:
    assert _current.job is not None
    return _current.job.filter(entries)


def _gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:100] or type(error).__name__


def _reason(failures: Sequence[Any]) -> str:
    """Return the guard that the latest graph failed, without its number and Dynamo's comment."""
    guard = re.sub(r"^\d+/\d+: ", "", str(failures[0])) if failures else ""
    return re.split(r"\s+#|\n", guard)[0].strip()[:160]
