"""A plan for a range of sizes, and its binding to those of one request."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from primitive_cache.backends.assembly import ALIGNMENT
from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.schedule import Schedule, Slots, run_pieces
from primitive_cache.backends.protocol import Packing, Supply
from primitive_cache.graph.planner import memory
from primitive_cache.graph.planner.assembly import ABSENT
from primitive_cache.graph.planner.binder import Binder, Call
from primitive_cache.graph.planner.buckets import Bucket, Buckets
from primitive_cache.graph.planner.sizes import Trace, sizes_in
from primitive_cache.graph.planner.walk import Walk
from primitive_cache.graph.weights import Wanted
from primitive_cache.ir.tensors import Dims, Tensor

_MOST_ARRANGEMENTS, _ACTION_BYTES = 64, 600

#: By the number of a kernel, the layouts in which it wants its weights.
_Packings = dict[int, dict[tuple[int, str], Packing]]


class Bound(NamedTuple):
    """A template's steps with their primitives. All requests in one bucket share this."""

    schedule: Schedule
    wanted: Wanted
    #: The convolutions that run by Winograd's method.
    patched: int
    #: The count of its shared parts, and the estimates of `Binder`.
    parts: int
    work: float
    loss: float
    nbytes: int


class Plan(NamedTuple):
    """That with what belongs to one request's true sizes."""

    bound: Bound
    actions: Sequence[tuple[Any, ...]]
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    #: The microseconds that a call loses beside an exact plan.
    loss: float
    #: The bytes that it shares with no other.
    nbytes: int
    #: The offsets of the temporaries that are no part of the schedule, and their end.
    further: tuple[Dims, int]


def _act(number: int, addresses: Sequence[int], call: Call) -> Any:
    function, *arguments = call.actions[number]
    return function(*arguments, addresses, call)


def _names(packings: _Packings) -> tuple[Any, ...]:
    return tuple([(at, *each) for at, each in packings.items()])


class _Arrangement(NamedTuple):
    """The slots of all steps, given the layouts in which their kernels want the weights."""

    steps: list[tuple[int, Dims]]
    slots: Slots
    wanted: Wanted


def _of_true_sizes(a: Walk, trace: Trace | None) -> tuple[set[int], set[int]] | None:
    """Return the kernels and temporaries that have sizes of their own within a bucket.

    That is None if there are no buckets, or if those kernels have most of the steps.
    """
    if trace is None or not a.steady:
        return None

    def is_true(value: Any) -> bool:
        return not trace.are_rounded(sizes_in(value), a.steady)

    bound = {at: k for k, at in a.kernels.items() if k[0] not in a.actions}
    kernels = {at for at, kernel in bound.items() if is_true(kernel)}
    steps = Counter(at in kernels for at, _ in a.steps if at in bound)
    slots = {slot for slot, life in a.lives.items() if is_true((life.nbytes, *life.reaches))}
    return (kernels, slots) if steps[True] <= steps[False] else None


class Template:
    """It holds no primitive.

    The requests of a bucket share a schedule. Each finds the primitives for the few kernels that
    see its true sizes, and runs those as actions.
    """

    def __init__(self, a: Walk, trace: Trace | None) -> None:
        apart = _of_true_sizes(a, trace)
        own, further = apart or (set(), set())
        kernels, acts = list(a.kernels), [at for k, at in a.kernels.items() if k[0] in a.actions]
        self._own, self._shared = sorted(own), sorted({*range(len(kernels))} - own - {*acts})
        lives = [
            {s: v for s, v in a.lives.items() if (s in further) is side} for side in (False, True)
        ]
        shared, true = (
            (tuple(map(kernels.__getitem__, numbers)), memory.arranged(each))
            for numbers, each in zip((self._shared, self._own), lives, strict=True)
        )
        bucket = apart and tuple({n.name: n for n in sizes_in(shared)}.values())
        actions = tuple(map(kernels.__getitem__, acts))
        maps = None
        if trace and apart and a.filters:
            sides: Any = tuple(trace.sides.values())
            maps = Bucket(tuple(a.steady), sides, a.rounding[0])
        ends = tuple(a.inputs), tuple(a.outputs)
        numbers = maps, shared, true, bucket, a.rounding, actions, *ends
        self._compute = trace.compiled(numbers) if trace else lambda *given: numbers
        self._buckets = Buckets()
        #: The pieces of each kernel that runs as an action.
        self._acts = {at: [partial(_act, n)] for n, at in enumerate((*acts, *self._own))}
        self._steps, self._weights = a.steps, a.weights
        self._slots, self._given, self._lives = a.slots, a.given, list(map(list, lives))
        uses, counts = Counter(k for k, _ in a.steps), {k: len(slots) for k, slots in a.steps}
        self._uses = [(uses[kernel], counts[kernel]) for kernel in range(len(kernels))]
        self._name = object()  # The keys of its parts must not keep it alive.
        self._arrangements: dict[tuple[Any, ...], _Arrangement] = {}

    def compute(self, given: Dims) -> Any:
        """From a request's numbers to what `plan` takes, or None if this does not serve it."""
        numbers = self._compute(given)
        sides = numbers and numbers[0] and self._buckets.lent(numbers[0])
        return (sides and self._compute(given, sides)) or numbers

    def plan(self, numbers: Any, supply: Supply, is_exact: bool, spent: dict[Any, float]) -> Plan:
        maps, shared, (kernels, further), bucket, (rounded, true), actions, *ends = numbers
        is_shared = bucket is not None and not is_exact
        own, b = Binder(supply, is_exact, spent), Binder(supply, is_exact, spent, is_shared)
        pieces, packings = self._found(self._own, kernels, own)
        b.reserve(own.workspace_bytes)
        bind = partial(self._bound, shared, packings, b)
        actions += tuple([(run_pieces, each) for each in pieces.values()])
        nbytes = _ACTION_BYTES * len(actions) + own.held_bytes
        if is_shared:
            bound = supply.part((self._name, bucket, _names(packings), b.workspace_bytes), bind)
            if maps:
                price = costs.CREATION * supply.created + costs.BINDING * bound.parts
                self._buckets.add(maps, bound.schedule, bound.work, price)
        else:
            nbytes += (bound := bind()).nbytes
        loss = own.loss + bound.loss + bound.work * (1 - true / rounded)
        loss += costs.STEP * len(actions) * (rounded > 1)
        return Plan(bound, actions, ends[0], ends[1], loss, nbytes, further)

    def _found(
        self, numbers: list[int], kernels: Any, b: Binder
    ) -> tuple[dict[int, Any], _Packings]:
        """Let kernels find their pieces."""
        pieces, packings = {}, {}
        for at, (kernel, *arguments) in zip(numbers, kernels, strict=True):
            b.begin(*self._uses[at])
            pieces[at] = kernel(b, *arguments)
            if b.packings:
                packings[at] = b.packings
        return pieces, packings

    def _bound(self, shared: Any, others: _Packings, b: Binder) -> Bound:
        kernels, (offsets, end) = shared
        pieces, packings = self._found(self._shared, kernels, b)
        pieces, packings = pieces | self._acts, packings | others
        if (found := self._arrangements.get(names := _names(packings))) is None:
            if len(self._arrangements) >= _MOST_ARRANGEMENTS:
                self._arrangements = {}
            found = self._arrangements[names] = self._arranged(packings)
        arena_bytes = end + b.workspace_bytes + -b.workspace_bytes % ALIGNMENT
        places = found.slots, (*offsets, end), arena_bytes
        schedule = Schedule(found.steps, pieces, *places, b.work, b.is_shared)
        estimates = len(b.parts), b.work, b.loss, schedule.nbytes + b.held_bytes
        return Bound(schedule, found.wanted, b.patched, *estimates)

    def _arranged(self, packings: _Packings) -> _Arrangement:
        workspace, steps = self._slots, []
        layouts: dict[tuple[int, str | None], tuple[int, Packing | None]] = {}
        count = workspace + 1
        for kernel, slots in self._steps:
            packed, further = packings.get(kernel, {}), []
            for (position, name), packing in packed.items():
                if (key := (slots[position], name)) not in layouts:
                    layouts[key], count = (count, packing), count + 1
                further.append(layouts[key][0])
            taken = {position for position, _ in packed}
            for position, slot in enumerate(slots):
                if slot in self._weights and position not in taken:
                    layouts.setdefault((slot, None), (slot, None))
            steps.append((kernel, (*slots, *further, ABSENT, workspace)))
        index = {slot: at for at, slot in enumerate(self._weights)}
        each = [(index[slot], p, self._weights[slot]) for (slot, _), (_, p) in layouts.items()]
        name = sys.intern(repr([(at, packing and packing.name) for at, packing, _ in each]))
        weights = [slot for slot, _ in layouts.values()]
        slots_of = Slots(count, self._given, weights, [*self._lives[0], workspace], self._lives[1])
        return _Arrangement(steps, slots_of, Wanted(name, each))
