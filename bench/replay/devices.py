"""Create and run a stream's keys on real hardware. The data is all ones: only the time counts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np

from primitive_cache import limits
from primitive_cache.backends.lookup import BACKENDS
from primitive_cache.backends.onednn.arena import Lease
from primitive_cache.backends.onednn.plan import address, aligned_bytes
from primitive_cache.backends.protocol import Supply
from primitive_cache.bench.replay import as_operator, rebuild
from primitive_cache.bench.streams.log_line import LogLine
from primitive_cache.dispatch import plans
from primitive_cache.errors import RefusalError, UnsupportedError
from primitive_cache.graph import entries
from primitive_cache.graph.ir import OPERATOR
from primitive_cache.graph.ops import INTEGERS
from primitive_cache.graph.planner import Call
from primitive_cache.graph.serialize import graph_of
from primitive_cache.ir.dtypes import DTYPES, numpy_dtype
from primitive_cache.ir.key import CPU, Key
from primitive_cache.ir.tensors import Tensor
from primitive_cache.recordings import keys

_MOST_SLACK = 16 << 20


class Built(NamedTuple):
    plan: Any
    inputs: int
    #: How large the memory must be that the inputs share, and the output's.
    nbytes: int


class _AbsentHost:
    """A replay has no framework. Its nodes are left out, and give ones."""

    def __init__(self) -> None:
        self._shelves: dict[int, list[Any]] = {}

    def compute(self, name: str, options: Any, *arrays: Any) -> None:
        arrays[-1][...] = 1

    def call(self, operands: Any, results: Sequence[Tensor], shelf: int) -> list[int]:
        self._shelves[shelf] = arrays = list(map(_stand_in, results))
        return list(map(address, arrays))


def _stand_in(tensor: Tensor) -> Any:
    """Return memory for a tensor. Indices are 0, which every table has."""
    return np.full(tensor.span, DTYPES[tensor.dtype].is_float, numpy_dtype(tensor.dtype))


class _Graph:
    """A model's plan, whose weights lie where its inputs do."""

    def __init__(self, key: Key) -> None:
        self._entry = entries.rebuilt(key, Supply())
        plan = self._entry.plan
        self._inputs = inputs = list(filter(None, plan.inputs))
        self.inputs = 1 + len(inputs)
        weights = [node.options for node in graph_of(key.options[0]).with_op("weight")]
        self.nbytes = max(
            *(t.span * t.itemsize for t in (*inputs, *plan.outputs)),
            *(packing.nbytes for _, packing, _ in plan.bound.wanted.each if packing),
            *(4 * prod(shape) for shape, *_ in weights),
        )

    def run(self, inputs: list[int], output: int) -> None:
        plan, given = self._entry.plan, [*inputs[1:], *[output] * len(self._entry.plan.outputs)]
        indices = {at: _stand_in(t) for at, t in enumerate(self._inputs) if t.dtype in INTEGERS}
        for at, array in indices.items():
            given[at] = address(array)
        lease, weights = Lease(), inputs[:1] * len(plan.bound.wanted.each)
        with suppress(RefusalError):  # Ones may grow huge, or make flat rows.
            call = Call(_AbsentHost(), plan.actions)
            plan.bound.schedule.run(given, weights, plan.further, call, lease)
        lease.end()


class Cpu:
    """Each step raises one of `plans.REFUSALS` for a key that it cannot replay."""

    backend = CPU

    def __init__(self) -> None:
        self._place = BACKENDS[self.backend].place()
        self._src: Any = None
        self._dst: Any = None
        self._nbytes = -1

    def decode(self, name: str) -> Callable[[], Built]:
        """Read a key's text, which is no part of its creation, and return what creates it."""
        if key := keys.decode(name):
            build = self._build_graph if key.operator == OPERATOR else self._build_call
            return functools.partial(build, key._replace(place=self._place))
        if logged := LogLine.parse(name):
            logged.require_sizes()
            return self._decode_logged(logged)
        raise UnsupportedError("its key describes no primitive")

    def _decode_logged(self, logged: LogLine) -> Callable[[], Built]:
        create = rebuild.decode(logged)

        def build() -> Built:
            plan, nbytes = create()
            return Built(plan, 1, nbytes)

        return build

    def _build_call(self, key: Key) -> Built:
        described = plans.describe(key)
        plan = plans.create(key, described, Supply())
        nbytes = max(t.span * t.itemsize for t in (*described.tensors, described.result))
        return Built(
            plan, len(key.operands), max(nbytes, plan.packing.nbytes if plan.packing else 0)
        )

    def _build_graph(self, key: Key) -> Built:
        if self.backend != CPU:
            raise UnsupportedError("a model's plan runs on the CPU only")
        graph = _Graph(key)
        return Built(graph, graph.inputs, graph.nbytes)

    def prepare(self, built: Built) -> None:
        if built.nbytes > self._nbytes:
            nbytes = built.nbytes + min(built.nbytes // 4, _MOST_SLACK) + 64 & -64
            self._src, self._dst, self._nbytes = None, None, -1
            self._src, self._dst = self._two_of_ones(nbytes)
            self._nbytes = nbytes

    def _two_of_ones(self, nbytes: int) -> Any:
        limits.require(2 * nbytes, "its data")
        blocks = aligned_bytes(2 * nbytes).view(np.float32).reshape(2, -1)
        blocks.fill(1)
        return blocks

    def run(self, built: Built) -> None:
        built.plan.run([address(self._src)] * built.inputs, address(self._dst))


class Cuda(Cpu):
    backend = "cuda"

    def _decode_logged(self, logged: LogLine) -> Callable[[], Built]:
        return functools.partial(self._build_call, as_operator.key_of(logged, self._place))

    def _two_of_ones(self, nbytes: int) -> Any:
        return [BACKENDS[self.backend].xp.full((nbytes // 4,), 1, np.float32) for _ in range(2)]

    def run(self, built: Built) -> None:
        built.plan([self._src] * built.inputs, self._dst)
        BACKENDS[self.backend].xp.cuda.get_current_stream().synchronize()


class Idle(Cpu):
    """Creates oneDNN's primitives, and runs none."""

    def prepare(self, built: Built) -> None: ...

    def run(self, built: Built) -> None: ...


DEVICES = {"cpu": Cpu, "cuda": Cuda, "idle": Idle}
