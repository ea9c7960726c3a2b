"""The graphs of one module: finding the one that fits a call, and adding another."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from primitive_cache import forking
from primitive_cache.backends.onednn import arena
from primitive_cache.torch.capture import shape_guards, signals
from primitive_cache.torch.capture.captured import Captured
from primitive_cache.torch.capture.job import FailureError, Job
from primitive_cache.torch.capture.kept import Shelf
from primitive_cache.torch.report import Report

MISS = object()
_NEW_STRIDES = "an argument has new strides"


class _Thread(threading.local):
    def __init__(self) -> None:
        # Dynamo checks guards under a lock of its own, which a forked child would find closed.
        self.running = forking.new_lock(forking.Rank.GRAPH)


_thread = _Thread()


class Graphs:
    """It holds no module. A call is a module, its positional arguments and its keywords."""

    def __init__(self, report: Report, name: str) -> None:
        """`name` is that of the module within its model."""
        self._report, self._name = report, name
        #: The newest comes first.
        self.each: tuple[Captured, ...] = ()
        self._last: tuple[Captured, ...] = ()

    def __del__(self, free_arenas: Callable[[], None] = arena.free_idle) -> None:
        """Dynamo's objects refer to each other, so they would wait for a garbage collection."""
        for graph in getattr(self, "each", ()):
            if graph.loader:
                graph.loader.clear()
                free_arenas()

    def find(self, *call: Any) -> Captured | None:
        with _thread.running:
            for graph in (last := self._last):
                if graph.fits(*call):
                    return graph
            for graph in self.each:
                if graph not in last and graph.fits(*call):
                    self._last = (graph,)
                    return graph
        return None

    def run(self, *call: Any, start: Callable[[], object] = tuple) -> Any:
        """Return `MISS` if no graph fits. `start` is called between the guards and the graph."""
        if (graph := self.find(*call)) is None:
            return MISS
        start()
        with _thread.running:
            return graph.run(*call)

    def run_copies(self, module: Any, args: Any, kwargs: Any, eager: Callable[[], Any]) -> Any:
        """The same for a call that a graph would fit if its arguments had other strides."""
        for graph in self.each:
            layouts = graph.other_strides
            if not layouts or not shape_guards.is_of_layout(graph.wrong_size(module, args, kwargs)):
                continue
            if found := layouts.conformed(args, kwargs):
                kind, *copies = found
                with _thread.running:
                    if not graph.fits(module, *copies):
                        continue
                    if layouts.is_known(kind):
                        return layouts.lay_out(kind, graph.run(module, *copies))
                result = layouts.learn(kind, (*args, *kwargs.values()), eager)
                self._report.fell_back(_NEW_STRIDES)
                return result
        return MISS

    def misfit(self, *call: Any) -> str:
        """Return a guard that a call fails. One on sizes is best, since all others have held."""
        with _thread.running:
            wrong = [(graph.wrong_value(*call), graph) for graph in (*self._last, *self.each)]
        sizes = [graph.wrong_size(*call) for value, graph in wrong if not value]
        guard = next(filter(None, (*sizes, *(value for value, _ in wrong))), "")
        return re.sub(r"\bL\['(\w+)'\]", r"\1", guard)[:160]

    def count_pinned(self, *call: Any) -> int:
        """Return how many graphs have fixed a size that this call has otherwise."""
        return sum(shape_guards.pins_a_size(graph.wrong_size(*call)) for graph in self.each)

    def load(self, shelf: Shelf | None) -> Captured | None:
        """Add a graph of an earlier process, if one fits."""
        if graph := shelf and shelf.load():
            self._report.loaded += 1
            return self._added(graph)
        return None

    def capture(self, shelf: Shelf | None, held: signals.Held, *call: Any) -> Captured:
        """Add a graph for a call, or raise `FailureError`."""
        # A batch of one is traced as a larger one, if an earlier graph has served both.
        for batches in {name for graph in self.each for name in graph.batches}, ():
            start, job = perf_counter(), Job(self._report, self._name, held, batches, *call)
            try:
                capture, graph = job.run()
            except FailureError:
                if not job.symbols.has_widened:
                    raise
            else:
                with _thread.running:
                    if not job.symbols.has_widened or graph.fits(*call):
                        break
        if shelf:
            shelf.store(graph, capture, job.state, job.entries, perf_counter() - start)
        return self._added(graph)

    def _added(self, graph: Captured) -> Captured:
        self.each, self._last = (graph, *self.each), (graph,)
        return graph
