"""Create and run a stream's keys on real hardware. The data is all ones: only the time counts."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from primitive_cache.backends.onednn.plan import address, aligned_bytes
from primitive_cache.bench import calls, rebuild
from primitive_cache.bench.problems import Problem
from primitive_cache.descriptors import UnsupportedError
from primitive_cache.observe import keys
from primitive_cache.ops import dispatch, rules


class Built(NamedTuple):
    plan: Any
    inputs: int
    #: How large the memory must be that the inputs share, and the output's.
    nbytes: int


class Cpu:
    def __init__(self) -> None:
        self.place: int | str = dispatch.team_size()
        self._nbytes = -1

    def build(self, name: str) -> Built:
        """Raises `UnsupportedError`, with the reason, for a key that cannot be rebuilt."""
        if key := keys.decode(name):
            return self._build_call((*key[:2], self.place, *key[3:]))
        if problem := Problem.parse(name):
            return self._build_logged(problem)
        raise UnsupportedError("its key describes no primitive")

    def _build_logged(self, problem: Problem) -> Built:
        plan, nbytes = rebuild.rebuild(problem)
        return Built(plan, 1, nbytes)

    def _build_call(self, key: rules.Key) -> Built:
        try:
            described = rules.describe(key)
        except (ValueError, TypeError, LookupError) as error:
            raise UnsupportedError(str(error)) from None
        if described.irregular:
            raise UnsupportedError("it has strides that no call produces")
        plan = rules.create(key, described)
        tensors = [rules.tensor_of("", operand, 0, self.place) for operand in key[3:] if operand]
        nbytes = max(tensor.span * tensor.itemsize for tensor in (*tensors, described.result))
        return Built(plan, len(key) - 4, max(nbytes, plan.packing.nbytes if plan.packing else 0))

    def prepare(self, built: Built) -> None:
        if built.nbytes > self._nbytes:
            self._nbytes = built.nbytes + built.nbytes // 4 + 64 & -64
            self._src = self._dst = None
            self._src, self._dst = self._ones(), self._ones()

    def _ones(self) -> Any:
        block = aligned_bytes(self._nbytes).view(np.float32)
        block.fill(1)
        return block

    def run(self, built: Built) -> None:
        built.plan.run([address(self._src)] * built.inputs, address(self._dst))  # type: ignore[arg-type]


class Cuda(Cpu):
    def __init__(self) -> None:
        import cupy

        self._cupy = cupy
        self.place = f"cuda:{cupy.cuda.Device().id}"
        self._nbytes = -1

    def _build_logged(self, problem: Problem) -> Built:
        return self._build_call(calls.as_call(problem, str(self.place)))

    def _ones(self) -> Any:
        return self._cupy.full((self._nbytes // 4,), 1, np.float32)

    def run(self, built: Built) -> None:
        built.plan([self._src] * built.inputs, self._dst)
        self._cupy.cuda.get_current_stream().synchronize()


class Idle(Cpu):
    """Creates oneDNN's primitives, and runs none."""

    def prepare(self, built: Built) -> None: ...

    def run(self, built: Built) -> None: ...


DEVICES = {"cpu": Cpu, "cuda": Cuda, "idle": Idle}
