"""Run a program on CuPy arrays, on the current stream, without waiting for it."""

from __future__ import annotations

import functools
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from primitive_cache import accounting
from primitive_cache.backends.cuda import cublas, resources
from primitive_cache.backends.cuda.program import Program
from primitive_cache.backends.cuda.resources import cupy
from primitive_cache.backends.cuda.steps import Gemm, Launch, Runner, place
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.tensors import CONSTANTS, OUTPUT, Dims, Tensor

_HOST_BYTES_PER_STEP = 2048  # An estimate of the Python objects.
_MOST_STREAMS = 16
_NOWHERE = CONSTANTS - 1  # A slot whose address is 0.
# A call borrows larger scratch memory from CuPy's allocator, which orders its reuse by stream. If
# plans kept that too, a few would fill the cache's byte limit, and some would never fit.
_LARGEST_KEPT = 8 << 20
_NO_LOCK = nullcontext()


def _uncaptured_stream() -> Any:
    stream = cupy().cuda.get_current_stream()
    if stream.is_capturing():
        raise UnsupportedError(
            "CUDA graph capture is not supported: a graph would outlive the kernels and workspaces "
            "that eviction frees. Call the operators outside begin_capture() and end_capture()"
        )
    return stream


def _launcher(step: Launch, module: resources.Module) -> Runner:
    places = [(_NOWHERE, 0) if tensor is None else place(tensor) for tensor in step.tensors]
    dtype, pack = _argument(len(places), len(step.words))
    grid, block, words = (step.blocks,), (step.block,), np.array(step.words, np.int64).tobytes()

    def launch(addresses: Sequence[int]) -> None:
        pointers = pack(*[addresses[slot] + offset for slot, offset in places])
        module.kernel.function(grid, block, (np.frombuffer(pointers + words, dtype),))

    return launch


@functools.cache
def _argument(pointers: int, words: int) -> tuple[np.dtype[Any], Callable[..., bytes]]:
    """CuPy passes a NumPy array of one element by value, whatever the element's size."""
    return np.dtype([("at", np.int64, pointers + words)]), struct.Struct(f"{pointers}q").pack


class _Lane:
    """A plan's use of one stream. It keeps what the launches need until they are done."""

    def __init__(self, stream: Any, scratch_bytes: int, needed: object) -> None:
        self._held = stream, needed
        self.workspace = resources.workspace(stream, scratch_bytes) if scratch_bytes else None
        self.event = cupy().cuda.Event(disable_timing=True)

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if hasattr(self, "event") and not _exiting():
            self.event.synchronize()


class _Packed:
    def __init__(self, array: Any) -> None:
        self.array = array
        self._charge = accounting.Charge(accounting.DEVICE, array.nbytes)


class _Packing:
    def __init__(self, weight: Tensor, order: Dims) -> None:
        self.name = repr(order)
        self.nbytes = weight.nbytes
        self._src = weight._replace(slot=0)
        self._dst = weight._replace(slot=OUTPUT).like(weight.shape, order)

    def pack(self, weight: Any) -> _Packed:
        program = Program()
        program.copy(self._src, self._dst)
        # This plan waits for its work as it goes, so any stream may read the result.
        return _Packed(CudaPlan(program, self._dst)([weight]))


class CudaPlan:
    """The kernels for one descriptor, on the device that was current when it was made."""

    def __init__(self, program: Program, dst: Tensor) -> None:
        stream = _uncaptured_stream()
        self.packing = None if program.packing is None else _Packing(*program.packing)
        self.implementation = " ".join(getattr(step, "kernel", "cublas") for step in program.steps)
        self._runners: list[Runner] = []
        modules = set()
        for step in program.steps:
            if isinstance(step, Gemm):
                self._runners.append(cublas.multiplier(step))
            else:
                modules.add(module := resources.module(step.source))
                self._runners.append(_launcher(step, module))
        self._constants = None
        if program.constants:
            self._constants = cupy().asarray(np.frombuffer(bytes(program.constants), np.uint8))
            stream.synchronize()
        strides = tuple(stride * dst.itemsize for stride in dst.strides)
        self._result = dst.shape, np.dtype(dst.dtype), dst.nbytes, strides
        is_kept = program.scratch_bytes <= _LARGEST_KEPT
        self._kept_bytes = resources.workspace_size(program.scratch_bytes) if is_kept else 0
        self._borrowed_bytes = 0 if is_kept else program.scratch_bytes
        self._lanes: dict[object, _Lane] = {}
        self._lanes_lock = threading.RLock()
        self._charges = (
            accounting.Charge(accounting.PRIMITIVES, _HOST_BYTES_PER_STEP * len(program.steps)),
            accounting.Charge(accounting.DEVICE, len(program.constants)),
        )
        # What is shared counts in full, since this plan alone may come to keep it.
        charges = *self._charges, *(module.charge for module in modules)
        self.nbytes = sum(charge.nbytes for charge in charges) + self._kept_bytes

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        cp, stream = cupy(), _uncaptured_stream()
        if out is None:
            shape, dtype, nbytes, strides = self._result
            out = (
                cp.ndarray(shape, dtype, cp.cuda.alloc(nbytes), strides)
                if nbytes
                else cp.ndarray(shape, dtype)
            )
        lane = self._lanes.get(resources.stream_key(stream)) or self._open_lane(stream)
        workspace = lane.workspace
        slots = *arrays, None, self._constants
        addresses = [0 if array is None else array.data.ptr for array in slots]
        scratch = workspace.memory if workspace else None
        if self._borrowed_bytes:
            scratch = cp.cuda.alloc(self._borrowed_bytes)
        addresses += (0 if scratch is None else scratch.ptr, out.data.ptr)
        with workspace.lock if workspace else _NO_LOCK:
            try:
                for runner in self._runners:
                    runner(addresses)
            finally:
                lane.event.record(stream)
        return out

    def _open_lane(self, stream: Any) -> _Lane:
        lane = _Lane(stream, self._kept_bytes, (self._runners, self._constants))
        with self._lanes_lock:
            if len(self._lanes) >= _MOST_STREAMS:
                del self._lanes[next(iter(self._lanes))]
            return self._lanes.setdefault(resources.stream_key(stream), lane)
