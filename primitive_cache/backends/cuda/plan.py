"""Run a program on CuPy arrays, on the current stream, without waiting for it."""

from __future__ import annotations

import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from primitive_cache import accounting
from primitive_cache.backends.cuda import cublas, resources
from primitive_cache.backends.cuda.program import Program
from primitive_cache.backends.cuda.resources import cupy
from primitive_cache.backends.cuda.steps import Gemm, Launch, Runner, place
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.tensors import CONSTANTS, OUTPUT, SCRATCH, Dims, Tensor

_HOST_BYTES_PER_STEP = 2048  # An estimate of the Python objects.
_MOST_STREAMS = 16
_NOWHERE = CONSTANTS - 1  # A slot whose address is 0.
# A call borrows larger scratch memory from CuPy's allocator, which orders its reuse by stream. If
# plans kept that too, a few would fill the cache's byte limit, and some would never fit.
_LARGEST_KEPT = 8 << 20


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
    grid, block, words = (
        (step.blocks,),
        (step.block,),
        struct.pack(f"{len(step.words)}q", *step.words),
    )

    def launch(addresses: Sequence[int]) -> None:
        pointers = pack(*[addresses[slot] + offset for slot, offset in places])
        module.lease.held(grid, block, (np.frombuffer(pointers + words, dtype),))

    return launch


@functools.cache
def _argument(pointers: int, words: int) -> tuple[np.dtype[Any], Callable[..., bytes]]:
    """CuPy passes a NumPy array of one element by value, whatever the element's size."""
    return np.dtype([("at", np.int64, pointers + words)]), struct.Struct(f"{pointers}q").pack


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
        packed = _Packed(CudaPlan(program, self._dst)([weight]))
        cupy().cuda.get_current_stream().synchronize()  # Any stream may read the result.
        return packed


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
        self._constants_address = 0
        if program.constants:
            constants = cupy().asarray(np.frombuffer(bytes(program.constants), np.uint8))
            self._constants, self._constants_address = (
                resources.Lease(constants),
                constants.data.ptr,
            )
            stream.synchronize()
        strides = tuple(stride * dst.itemsize for stride in dst.strides)
        self._result = dst.shape, np.dtype(dst.dtype), dst.nbytes, strides
        is_kept = program.scratch_bytes <= _LARGEST_KEPT
        self._kept_bytes = resources.workspace_size(program.scratch_bytes) if is_kept else 0
        self._borrowed_bytes = 0 if is_kept else program.scratch_bytes
        self._workspaces: dict[object, resources.Workspace] = {}
        self._workspaces_lock = threading.RLock()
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
        addresses = [0 if array is None else array.data.ptr for array in arrays]
        addresses += 0, self._constants_address, 0, out.data.ptr
        if self._kept_bytes:
            workspace = self._workspaces.get(resources.stream_key(stream)) or self._join(stream)
            addresses[SCRATCH] = workspace.address
            with workspace.lock:
                for runner in self._runners:
                    runner(addresses)
            return out
        if self._borrowed_bytes:
            borrowed = cp.cuda.alloc(self._borrowed_bytes)
            addresses[SCRATCH] = borrowed.ptr
        for runner in self._runners:
            runner(addresses)
        return out

    def _join(self, stream: Any) -> resources.Workspace:
        workspace = resources.workspace(stream, self._kept_bytes)
        with self._workspaces_lock:
            if len(self._workspaces) >= _MOST_STREAMS:
                del self._workspaces[next(iter(self._workspaces))]
            return self._workspaces.setdefault(resources.stream_key(stream), workspace)
