"""End a capture that takes too long."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import thread_time

from torch import SymInt, Tensor, fx

from primitive_cache.errors import RefusalError
from primitive_cache.torch.lowering.nodes import example

#: These are seconds of the thread's own CPU time.
MOST_SECONDS, SPARE_SECONDS = 90.0, 2.0
_FOR_A_NODE = 0.1  # An operation usually takes a fifteenth of this.
_LEAST_SPARE = 0.5
_LONG_FORMULA = 40  # Characters.


class OverrunError(RefusalError):
    """A capture has used up its time."""


def _has_long_formula(node: fx.Node) -> bool:
    values = map(example, node.all_input_nodes)
    sizes = (n for x in values for n in (x.shape if isinstance(x, Tensor) else [x]))
    return any(isinstance(n, SymInt) and len(str(n)) > _LONG_FORMULA for n in sizes)


class Budget:
    """A large model may take long. Sizes that grow into huge formulas make single nodes slow."""

    def __init__(self, overruns: int) -> None:
        """After a model's earlier `overruns`, its parts get less."""
        self._spare = self._most_spare = max(SPARE_SECONDS / 2**overruns, _LEAST_SPARE)
        self._end = thread_time() + MOST_SECONDS

    @contextmanager
    def spent_on(self, node: fx.Node) -> Iterator[None]:
        """Count the time of a node's example. An import or a whole layer may be slow too."""
        start = thread_time()
        yield
        seconds = thread_time() - start
        seconds *= seconds < _FOR_A_NODE or _has_long_formula(node)
        self._spare = min(self._spare + _FOR_A_NODE, self._most_spare) - seconds
        if self._spare < 0:
            raise OverrunError("its sizes are formulas that take too long to compute with")
        if thread_time() > self._end:
            raise OverrunError(f"that takes more than {MOST_SECONDS:.0f} s")
