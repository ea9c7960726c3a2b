"""Run a program on CuPy arrays, on the current stream, without waiting for it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from primitive_cache import accounting
from primitive_cache.backends.cuda import resources
from primitive_cache.backends.cuda.program import Program
from primitive_cache.backends.cuda.resources import cupy
from primitive_cache.backends.cuda.steps import Gemm, Launch
from primitive_cache.ir.tensors import OUTPUT, Dims, Tensor

_HOST_BYTES_PER_STEP = 2048  # An estimate of the Python objects.
_MOST_STREAMS = 16

# From cublas_api.h and library_types.h. Products accumulate in float32, without TF32.
_AS_IS, _TRANSPOSED, _COMPUTE_32F, _DEFAULT_ALGORITHM = 0, 1, 68, -1
_DATA_TYPES = {"float32": 0, "float16": 2}
_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)

Runner = Callable[[Sequence[int]], None]


def _place(tensor: Tensor) -> tuple[int, int]:
    return tensor.slot, tensor.offset * tensor.itemsize


def _launcher(step: Launch, module: resources.Module) -> Runner:
    places = [None if tensor is None else _place(tensor) for tensor in step.tensors]
    struct = np.dtype([("at", np.int64, len(places) + len(step.words))])
    grid, block, words = (step.blocks,), (step.block,), step.words

    def launch(addresses: Sequence[int]) -> None:
        pointers = [0 if place is None else addresses[place[0]] + place[1] for place in places]
        # CuPy passes a NumPy array of one element by value.
        module.function(grid, block, (np.array([*pointers, *words], np.int64).view(struct),))

    return launch


def _multiplier(step: Gemm) -> Runner:
    """cuBLAS is column-major, so it computes the transpose: `dst.T = right.T @ left.T`."""
    gemm, handle = cupy().cuda.cublas.gemmStridedBatchedEx, cupy().cuda.device.get_cublas_handle
    batch, rows, columns = step.dst.shape
    sizes = columns, rows, step.left.shape[2]
    one, zero, data_type = _ONE.ctypes.data, _ZERO.ctypes.data, _DATA_TYPES[step.dst.dtype]
    forms, places, layouts = [], [], []
    for tensor in (step.right, step.left, step.dst):
        by_rows = tensor.strides[2] == 1
        forms.append(_AS_IS if by_rows else _TRANSPOSED)
        places.append(_place(tensor))
        # A matrix of one row or column has any stride there, but cuBLAS checks it all the same.
        outer, inner = (1, 2) if by_rows else (2, 1)
        leading = max(tensor.strides[outer], tensor.shape[inner])
        layouts.append((data_type, leading, tensor.strides[0]))

    def multiply(addresses: Sequence[int]) -> None:
        a, b, c = [
            (addresses[slot] + offset, *rest)
            for (slot, offset), rest in zip(places, layouts, strict=True)
        ]
        gemm(
            handle(),
            *forms[:2],
            *sizes,
            one,
            *a,
            *b,
            zero,
            *c,
            batch,
            _COMPUTE_32F,
            _DEFAULT_ALGORITHM,
        )

    return multiply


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
        self.packing = None if program.packing is None else _Packing(*program.packing)
        self.implementation = " ".join(getattr(step, "kernel", "cublas") for step in program.steps)
        self._runners: list[Runner] = []
        modules = set()
        for step in program.steps:
            if isinstance(step, Gemm):
                self._runners.append(_multiplier(step))
            else:
                modules.add(module := resources.module(step.source))
                self._runners.append(_launcher(step, module))
        self._constants = None
        if program.constants:
            self._constants = cupy().asarray(np.frombuffer(bytes(program.constants), np.uint8))
            cupy().cuda.get_current_stream().synchronize()
        self._dst = dst
        self._strides = tuple(stride * dst.itemsize for stride in dst.strides)
        self._scratch_bytes = program.scratch_bytes
        self._lanes: dict[object, _Lane] = {}
        self._lanes_lock = threading.RLock()
        self._charges = (
            accounting.Charge(accounting.PRIMITIVES, _HOST_BYTES_PER_STEP * len(program.steps)),
            accounting.Charge(accounting.DEVICE, len(program.constants)),
        )
        self.nbytes = sum(c.nbytes for c in (*self._charges, *(m.charge for m in modules)))

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        cp, dst = cupy(), self._dst
        if out is None:
            out = (
                cp.ndarray(dst.shape, dst.dtype, cp.cuda.alloc(dst.nbytes), self._strides)
                if dst.size
                else cp.ndarray(dst.shape, dst.dtype)
            )
        stream = cp.cuda.get_current_stream()
        lane = self._lanes.get(resources.stream_key(stream)) or self._open_lane(stream)
        workspace = lane.workspace
        addresses = [0 if array is None else array.data.ptr for array in (*arrays, self._constants)]
        addresses += (workspace.memory.ptr if workspace else 0, out.data.ptr)
        with workspace.lock if workspace else nullcontext():
            try:
                for runner in self._runners:
                    runner(addresses)
            finally:
                lane.event.record(stream)
        return out

    def _open_lane(self, stream: Any) -> _Lane:
        lane = _Lane(stream, self._scratch_bytes, (self._runners, self._constants))
        with self._lanes_lock:
            if len(self._lanes) >= _MOST_STREAMS:
                del self._lanes[next(iter(self._lanes))]
            return self._lanes.setdefault(resources.stream_key(stream), lane)
