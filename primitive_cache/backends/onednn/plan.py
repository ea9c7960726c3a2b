"""Run compiled primitives on arrays, from any number of threads."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from struct import Struct
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from primitive_cache import accounting, forking
from primitive_cache.backends.assembly import ALIGNMENT
from primitive_cache.backends.onednn.binding.constants import Setting
from primitive_cache.backends.onednn.binding.library import Handle, Library, check
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.protocol import Packing
from primitive_cache.ir.dtypes import numpy_dtype
from primitive_cache.ir.tensors import CONSTANTS, SCRATCH, Tensor

_ALIGNED_FROM = 16 << 10  # A smaller output gains less from alignment than aligning it costs.
# Between calls, a thread keeps a small workspace, and a larger one waits for any thread.
_KEPT_BY_A_THREAD, _KEPT = 256 << 10, 16 << 20
FRAMES_KEPT = max(4, os.cpu_count() or 1)
ARGUMENT = Struct("iP")  # dnnl_exec_arg_t

# `array.ctypes.data` takes longer than a small kernel. The data pointer is the first field after
# the object header, which `PyArray_DATA` compiles into every C extension, so it cannot move.
_DATA = object.__basicsize__
_word_at = c_size_t.from_address


def address(array: NDArray[Any]) -> int:
    return _word_at(id(array) + _DATA).value


def aligned_bytes(nbytes: int) -> NDArray[np.uint8]:
    block = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -address(block) % ALIGNMENT
    return block[start : start + nbytes]


#: For each run of a step, the bytes by which its leading arguments are shifted.
Sweep = Sequence[tuple[int, ...]]


class Buffer(NamedTuple):
    """Data in some layout, `offset` bytes into a slot."""

    layout: MemoryDesc
    slot: int
    offset: int = 0


class Step(NamedTuple):
    """One primitive and its arguments. With a `sweep`, it runs several times."""

    primitive: Handle
    arguments: dict[int, Buffer]
    sweep: Sweep | None = None
    #: Whether it ends sooner on one thread, and takes the size of its team only when it runs.
    is_light: bool = False


#: Python code between two steps. It gets the scratch memory, and what `run` got as `out`.
Interlude = Callable[[NDArray[np.uint8], Any], None]


class Check(Protocol):
    """Finds the rare results that oneDNN gets wrong, and mends them."""

    def doubts(self, out: NDArray[Any], scratch: NDArray[np.uint8]) -> Any:
        """Return None for a sound result. Every call pays for this."""

    def mend(self, plan: OneDnnPlan, arrays: Sequence[Any], out: NDArray[Any], doubts: Any) -> None:
        """Make `out` right, given what `doubts` returned."""


def passed(handle: Handle) -> Any:
    """Return the object that ctypes would otherwise make of a handle at each call."""
    return c_void_p.from_param(handle._as_parameter_.value)


class _Frame:
    """A plan's memory objects. One call uses a frame at a time, since each holds a pointer."""

    __slots__ = ("addresses", "bindings", "calls")

    def __init__(self, lib: Library, steps: Sequence[Step | Interlude]) -> None:
        #: What each slot's memory objects point to.
        self.addresses: Sequence[int] | None = None
        self.bindings: list[tuple[c_void_p, int, int, Handle]] = []
        self.calls: list[tuple[Any, int, Any, Any]] = []
        for step in steps:
            if not isinstance(step, Step):
                self.calls.append((None, 0, None, step))
                continue
            first, arguments = len(self.bindings), b""
            for number, buffer in step.arguments.items():
                memory = lib.new("memory", "memory_create", buffer.layout, lib.engine, None)
                arguments += ARGUMENT.pack(number, memory._as_parameter_.value)
                self.bindings.append((memory._as_parameter_, buffer.slot, buffer.offset, memory))
            sweep = None if step.sweep is None else (self.bindings[first:], step.sweep)
            self.calls.append((passed(step.primitive), len(step.arguments), arguments, sweep))


class _Workspace:
    """A stream and scratch memory, used by one call at a time."""

    __slots__ = ("address", "block", "charge", "handle", "nbytes", "stream")

    def __init__(self, lib: Library, nbytes: int) -> None:
        self.handle = lib.new("stream", "stream_create", lib.engine, Setting.stream_default_flags)
        self.stream = passed(self.handle)
        self.nbytes = nbytes
        self.block = aligned_bytes(nbytes)
        self.address = address(self.block)
        self.charge = accounting.Charge(accounting.SCRATCH, nbytes)


class _Workspaces(threading.local):
    """Each thread's idle workspace. It goes with the thread, or with the last plan."""

    idle: _Workspace | None = None

    def __init__(self, large: deque[_Workspace]) -> None:
        #: All threads get the same.
        self.large = large


_shared: weakref.WeakValueDictionary[None, _Workspaces] = weakref.WeakValueDictionary()


class Allocating:
    """What every plan does: make its result, and count its bytes."""

    def __init__(self, dst: Tensor, nbytes: int) -> None:
        self.dst = dst
        self.nbytes = nbytes
        self._dtype = dtype = numpy_dtype(dst.dtype)
        self._shape = dst.shape
        self._strides = tuple([stride * dtype.itemsize for stride in dst.strides])
        self._dst_bytes = dst.size * dtype.itemsize
        self._charge = accounting.Charge(accounting.PRIMITIVES, nbytes)

    def _allocate(self) -> NDArray[Any]:
        if self._dst_bytes < _ALIGNED_FROM:
            return np.ndarray(self._shape, self._dtype, None, 0, self._strides)
        block = np.empty(self._dst_bytes + ALIGNMENT, np.uint8)
        start = -_word_at(id(block) + _DATA).value % ALIGNMENT
        return np.ndarray(self._shape, self._dtype, block, start, self._strides)


class OneDnnPlan(Allocating):
    """The primitives for one descriptor, reorders included."""

    def __init__(
        self,
        lib: Library,
        steps: Sequence[Step | Interlude],
        *,
        dst: Tensor,
        scratch_bytes: int,
        constants: bytes,
        packing: Packing | None,
        implementation: str,
        nbytes: int,
        check: Check | None,
    ) -> None:
        super().__init__(dst, nbytes)
        self.packing = packing
        self.implementation = implementation
        self._lib = lib
        self.steps = steps
        self.check = check
        self.scratch_bytes = scratch_bytes
        self._constants = np.frombuffer(constants, np.uint8)
        self.constants_at = address(self._constants)
        self._is_plain = dst.is_dense() and dst.nbytes < _ALIGNED_FROM
        self._frames: deque[_Frame] = deque(maxlen=FRAMES_KEPT)
        self._workspaces = _shared.get(None) or _shared.setdefault(
            None, _Workspaces(deque(maxlen=FRAMES_KEPT))
        )
        self._bind = lib.quick.dnnl_memory_set_data_handle
        self._execute = lib.dll.dnnl_primitive_execute

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        if out is None:
            out = np.empty(self._shape, self._dtype) if self._is_plain else self._allocate()
        addresses = []
        for array in arrays:  # A comprehension would cost a call on Python 3.11.
            addresses.append(0 if array is None else _word_at(id(array) + _DATA).value)  # noqa: PERF401
        doubts = self.run(addresses, _word_at(id(out) + _DATA).value, out)
        if doubts is not None and self.check is not None:
            self.check.mend(self, arrays, out, doubts)
        return out

    def run(
        self,
        inputs: Sequence[int],
        output: int,
        out: Any = None,
        again: Sequence[Sequence[int]] = (),
        frame: _Frame | None = None,
    ) -> Any:
        """Run on raw addresses, whose memory the caller keeps alive.

        Given the array `out` that lies at `output`, return the check's doubts about it. A plan
        without sweeps runs `again` for each further list of its inputs and its output.
        """
        if frame is None:
            try:
                frame = self._frames.pop()
            except IndexError:
                with forking.native_code():  # A first run may set up oneDNN's statics.
                    return self.run(inputs, output, out, again, _Frame(self._lib, self.steps))
        # The workspace is taken, not borrowed: a signal handler may run an operator meanwhile.
        workspaces = self._workspaces
        if self.scratch_bytes <= _KEPT_BY_A_THREAD:
            space, workspaces.idle = workspaces.idle, None
        else:
            try:
                space = workspaces.large.pop()
            except IndexError:
                space = None
        if space is None or space.nbytes < self.scratch_bytes:
            del space  # Free the old block before the new one is allocated.
            space = _Workspace(self._lib, self.scratch_bytes)
        addresses = (*inputs, self.constants_at, space.address, output)
        bind, execute, stream = self._bind, self._execute, space.stream
        bound, frame.addresses = frame.addresses, addresses  # An exception drops the frame.
        if bound != addresses:
            for memory, slot, offset, _ in frame.bindings:
                if bound is None or bound[slot] != addresses[slot]:
                    bind(memory, addresses[slot] + offset)
        for primitive, count, arguments, sweep in frame.calls:
            if sweep is None:
                if status := execute(primitive, stream, count, arguments):
                    check(status, "primitive_execute")
                continue
            if primitive is None:
                sweep(space.block, out)
                continue
            moving, rows = sweep
            for row in rows:
                for (memory, slot, offset, _), shift in zip(moving, row, strict=False):
                    bind(memory, addresses[slot] + offset + shift)
                check(execute(primitive, stream, count, arguments), "primitive_execute")
        if again:
            frame.addresses = (*again[-1][:-1], *addresses[-3:-1], again[-1][-1])
            given = [each[:3] for each in frame.bindings if each[1] not in (CONSTANTS, SCRATCH)]
            for row in again:
                for memory, slot, offset in given:
                    bind(memory, row[slot] + offset)
                for primitive, count, arguments, _ in frame.calls:
                    if status := execute(primitive, stream, count, arguments):
                        check(status, "primitive_execute")
        doubts = None if self.check is None or out is None else self.check.doubts(out, space.block)
        if space.nbytes <= _KEPT_BY_A_THREAD:
            workspaces.idle = space
        elif space.nbytes <= _KEPT:
            workspaces.large.append(space)
        self._frames.append(frame)
        return doubts
