"""Run many plans as one list of primitives, whose pointers are bound once."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_void_p
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np

from primitive_cache import accounting, forking
from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.arena import Lease, shared_pool
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.binding.constants import Setting
from primitive_cache.backends.onednn.binding.library import check
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.checks import FlatRows, is_sound
from primitive_cache.backends.onednn.plan import (
    ARGUMENT,
    FRAMES_KEPT,
    OneDnnPlan,
    Step,
    address,
    passed,
)
from primitive_cache.errors import RefusalError
from primitive_cache.ir.tensors import CONSTANTS, SCRATCH, Tensor

_STEP_BYTES, _BOUND_STEP_BYTES = 500, 2500
# Most shapes never return. Binding a frame costs what it saves in this many calls.
_UNBOUND_CALLS, _MOST_CALLS = 3, 32
_LONG_STEP = 50  # Microseconds. Longer steps gain less from binding, so it is put off for them.
_FEW_ROWS = 400  # Up to here, a loop is faster than NumPy, whose code a product has just evicted.
_UNREAD = np.empty(0)  # Stands in for a result that no check reads.
FLAT = "a normalized row is nearly constant, NaN or huge"

#: The position of an operand among its step's slots, and an offset in bytes.
Place = tuple[int, int]


class Run(NamedTuple):
    plan: OneDnnPlan
    #: Those of the plan's inputs, then that of its output.
    places: Sequence[Place]


#: Python code between two runs. It gets the addresses of its step's slots, and the call's context.
#: It may return new addresses for the first of those slots.
Action = Callable[[Sequence[int], Any], Sequence[int] | None]
Piece = Run | Action
#: The number of each step's kernel, and its slots.
Steps = Sequence[tuple[int, Sequence[int]]]


class Slots(NamedTuple):
    """A slot is `given` at each call, or holds `weights`, or lies in the request's arena.

    Any other gets its address from an action.
    """

    total: int
    given: Sequence[int]
    weights: Sequence[int]
    in_arena: Sequence[int]
    #: These lie behind those, at offsets that come with each call.
    further: Sequence[int]


def run_pieces(pieces: Sequence[Piece], addresses: Sequence[int], context: Any) -> Any:
    """Run one step, whose plans bind their own pointers. Return what its last action does."""
    moved = None
    for piece in pieces:
        if type(piece) is not Run:
            moved = piece(addresses, context)  # type: ignore[operator]
            continue
        plan, places = piece
        *inputs, output = [addresses[at] + offset for at, offset in places]
        out = _UNREAD
        if plan.check and type(plan.check) is not FlatRows:
            out = array_at([output], plan.dst._replace(slot=0))
        if (doubts := plan.run(inputs, output, out)) is not None:
            _mend(plan, out, doubts)
    return moved


class Frame:
    """Where a schedule's slots lie. One call uses a frame at a time."""

    def __init__(self, schedule: Schedule) -> None:
        #: By slot. After the schedule's own come its scratch memory, and the address 0.
        self.addresses = [0] * (schedule.slots.total + 2)
        #: What the caller passes to the actions.
        self.context: Any = None
        self.weights: Sequence[int] | None = None
        self.arena: int | None = None

    def point(self, slots: Sequence[int], addresses: Sequence[int]) -> None:
        for slot, at in zip(slots, addresses, strict=True):
            self.addresses[slot] = at

    def run(self, schedule: Schedule) -> None:
        address_of, pieces = self.addresses.__getitem__, schedule.pieces
        for kernel, slots in schedule.steps:
            if moved := run_pieces(pieces[kernel], [*map(address_of, slots)], self.context):
                self.point(slots[: len(moved)], moved)


class _BoundFrame(Frame):
    """Has memory objects of its own for all steps, so a call binds only what has moved.

    It holds them as tuples of numbers, which the garbage collector does not track. Thousands of
    other objects would bring on a full collection.
    """

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        self._lib = lib = library.load()
        self._handles: list[int] = []
        weakref.finalize(self, _destroy, lib, self._handles).atexit = False
        self._functions: list[Callable[..., Any]] = []
        self._arguments: list[tuple[Any, ...]] = []
        self._team = self._threads = lib.team_size()
        self._set_threads = lib.openmp.set_threads if lib.openmp and lib.openmp.may_toggle else None
        self._scratch = schedule.slots.total
        known: dict[tuple[object, int, int], int] = {}
        self._stream = lib.new("stream", "stream_create", lib.engine, Setting.stream_default_flags)
        self._passed_stream = passed(self._stream)
        pieces = [(piece, slots) for at, slots in schedule.steps for piece in schedule.pieces[at]]
        checks = [piece.plan.check for piece, _ in pieces if isinstance(piece, Run)]
        flat = [c for c in checks if isinstance(c, FlatRows)]
        counts = [c.rows for c in flat]
        self._statistics = np.zeros((2, sum(counts)), np.float32)
        limits = [[c.eps for c in flat], [c.most_deviations**2 for c in flat]]
        self._limits = np.repeat(np.array(limits, np.float32), counts, axis=1)
        self._columns = [row.data for row in (*self._statistics, *self._limits)]
        self._rows = 0
        for piece, slots in pieces:
            if isinstance(piece, Run):
                self._add(Run(piece.plan, [(slots[at], n) for at, n in piece.places]), known)
            else:
                self._append(partial(_act, piece, slots))
        if flat:
            self._append(_BoundFrame._refuse_flat_rows)
        self._use_threads(self._team)
        in_slots: list[list[tuple[int, int]]] = [[] for _ in self.addresses]
        for (_, slot, offset), memory in known.items():
            in_slots[slot].append((memory, offset))
        #: By slot, each memory object with its offset.
        self._memories = list(map(tuple, in_slots))

    def _append(
        self, function: Callable[..., Any], *arguments: Any, is_light: bool = False
    ) -> None:
        self._use_threads(1 if is_light else self._team)
        self._functions.append(function)
        self._arguments.append(arguments)

    def _use_threads(self, count: int) -> None:
        """Waking another thread takes longer than a light step."""
        if count != self._threads and self._set_threads:
            self._threads = count
            self._functions.append(self._set_threads)
            self._arguments.append((count,))

    def _add(self, run: Run, known: dict[tuple[object, int, int], int]) -> None:
        """The places of `run` name the schedule's own slots."""
        plan, scratch, absolute = run.plan, self._scratch, self._scratch + 1
        diverted = {}
        if isinstance(flat := plan.check, FlatRows):  # One check at the end reads all of these.
            means = address(self._statistics) + 4 * self._rows
            variances = means + self._statistics.strides[0]
            diverted = {flat.offset: means, flat.offset + 4 * flat.rows: variances}
            self._rows += flat.rows
        execute = self._lib.dll.dnnl_primitive_execute
        for step in cast(Sequence[Step], plan.steps):
            for shifts in step.sweep or ((),):
                arguments = b""
                for at, (number, (layout, slot, offset)) in enumerate(step.arguments.items()):
                    if at < len(shifts):
                        offset += shifts[at]
                    if slot == CONSTANTS:
                        slot, offset = absolute, plan.constants_at + offset
                    elif slot != SCRATCH:
                        slot, start = run.places[slot]
                        offset += start
                    elif offset in diverted:
                        slot, offset = absolute, diverted[offset]
                    else:
                        slot = scratch
                    if not (memory := known.get(key := (layout, slot, offset))):
                        memory = known[key] = self._new(*key)
                    arguments += ARGUMENT.pack(number, memory)
                call = passed(step.primitive), self._passed_stream, len(step.arguments), arguments
                self._append(execute, *call, is_light=step.is_light)
        if plan.check is not None and not diverted:
            self._append(partial(_check, run))

    def _new(self, layout: MemoryDesc, slot: int, offset: int) -> int:
        pointer, quick = c_void_p(), self._lib.quick
        at = c_void_p(offset) if slot > self._scratch else None
        if status := quick.dnnl_memory_create(byref(pointer), layout, self._lib.engine, at):
            check(status, "memory_create")
        self._handles.append(memory := cast(int, pointer.value))
        return memory

    def point(self, slots: Sequence[int], addresses: Sequence[int]) -> None:
        bind, bound, memories = (
            self._lib.quick.dnnl_memory_set_data_handle,
            self.addresses,
            self._memories,
        )
        for slot, at in zip(slots, addresses, strict=True):
            if bound[slot] != at:
                bound[slot] = at
                for memory, offset in memories[slot]:
                    bind(memory, at + offset)

    def run(self, schedule: Schedule) -> None:
        try:
            for function, arguments in zip(self._functions, self._arguments, strict=True):
                if not arguments:
                    function(self)
                elif status := function(*arguments):
                    check(status, "primitive_execute")
        except BaseException:
            if self._set_threads:
                self._set_threads(self._team)
            raise

    def _refuse_flat_rows(self) -> None:
        if self._rows <= _FEW_ROWS:
            are_sound = all(map(is_sound, *self._columns))
        else:
            with np.errstate(all="ignore"):
                are_sound = is_sound(*self._statistics, *self._limits).all()
        if not are_sound:
            raise RefusalError(FLAT)


def _destroy(lib: library.Library, memories: list[int]) -> None:
    for memory in memories:
        lib.quick.dnnl_memory_destroy(c_void_p(memory))


def _act(action: Action, slots: Sequence[int], frame: Frame) -> None:
    if moved := action([*map(frame.addresses.__getitem__, slots)], frame.context):
        frame.point(slots[: len(moved)], moved)


def _check(run: Run, frame: Frame) -> None:
    plan, (slot, offset) = run.plan, run.places[-1]
    out = array_at([frame.addresses[slot] + offset], plan.dst._replace(slot=0))
    scratch: Any = array_at(frame.addresses, Tensor((plan.scratch_bytes,), (1,), "bool", -2))
    if plan.check and (doubts := plan.check.doubts(out, scratch)) is not None:
        _mend(plan, out, doubts)


def _mend(plan: OneDnnPlan, out: Any, doubts: Any) -> None:
    """Mend a result in place. A check that needs the inputs refuses, since they may be gone."""
    if plan.check is None or isinstance(plan.check, FlatRows):
        raise RefusalError(FLAT)
    plan.check.mend(plan, (), out, doubts)


class Schedule:
    """It holds no weights, and no memory for results. Any number of threads may run it at once."""

    def __init__(
        self,
        steps: Steps,
        pieces: Mapping[int, Sequence[Piece]],
        slots: Slots,
        offsets: Sequence[int],
        arena_bytes: int,
        work: float,
        is_shared: bool,
    ) -> None:
        """`pieces` has those of each kernel.

        `offsets` are those of the slots in the arena. `work` estimates a call's microseconds.
        A schedule that `is_shared` by many shapes will run again, so its first call binds it.
        """
        self.steps, self.pieces, self.slots = steps, pieces, slots
        self._pool = shared_pool()
        self._offsets = *offsets, arena_bytes
        scratch = count = primitives = 0
        for kernel, uses in Counter(map(itemgetter(0), steps)).items():
            count += uses * len(pieces[kernel])
            for piece in pieces[kernel]:
                if type(piece) is Run:
                    scratch = max(scratch, piece.plan.scratch_bytes)
                    primitives += uses * len(piece.plan.steps)
        self._arena_bytes = arena_bytes + scratch
        self._frames: deque[Frame] = deque(maxlen=FRAMES_KEPT)
        calls = _UNBOUND_CALLS + min(work / (_LONG_STEP * count + 1), _MOST_CALLS)
        self._unbound_calls = 0 if is_shared else calls
        self.nbytes = _STEP_BYTES * count + _BOUND_STEP_BYTES * primitives
        self._charge = accounting.Charge(accounting.PRIMITIVES, self.nbytes)

    def run(
        self,
        given: Sequence[int],
        weights: Sequence[int],
        further: tuple[Sequence[int], int],
        context: Any,
        lease: Lease,
        frame: Frame | None = None,
    ) -> None:
        """Run on addresses whose memory the caller keeps alive. Equal `weights` are one object."""
        try:
            frame = frame or self._frames.pop()
        except IndexError:
            self._unbound_calls -= 1
        if frame is None:
            kind = _BoundFrame if self._unbound_calls < 0 else Frame
            with forking.native_code():  # A first run may set up oneDNN's statics.
                return self.run(given, weights, further, context, lease, kind(self))
        start = lease.reserve(self._pool, self._arena_bytes + further[1])
        if further[0]:
            frame.point(self.slots.further, [start + self._arena_bytes + n for n in further[0]])
        if frame.arena != start:
            frame.arena, slots = start, [*self.slots.in_arena, self.slots.total]
            frame.point(slots, [start + offset for offset in self._offsets])
        if frame.weights is not weights:
            frame.weights = weights
            frame.point(self.slots.weights, weights)
        frame.point(self.slots.given, given)
        frame.context = context
        frame.run(self)
        frame.context = None
        if type(frame) is _BoundFrame:
            self._frames.append(frame)  # An exception has dropped it.
        return None
