"""A plan for a range of sizes, and its binding to those of one request."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from primitive_cache.backends.assembly import ALIGNMENT
from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.schedule import Schedule, Slots
from primitive_cache.backends.protocol import Packing, Supply
from primitive_cache.graph.planner import memory
from primitive_cache.graph.planner.assembly import ABSENT
from primitive_cache.graph.planner.binder import Binder, Call
from primitive_cache.graph.planner.sizes import Trace, sizes_in
from primitive_cache.graph.planner.walk import Walk
from primitive_cache.graph.weights import Wanted
from primitive_cache.ir.tensors import Dims, Tensor

_MOST_ARRANGEMENTS, _ACTION_BYTES = 64, 600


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


def _act(number: int, addresses: Sequence[int], call: Call) -> Any:
    function, *arguments = call.actions[number]
    return function(*arguments, addresses, call)


class _Arrangement(NamedTuple):
    """The slots of all steps, given the layouts in which their kernels want the weights."""

    steps: list[tuple[int, Dims]]
    slots: Slots
    wanted: Wanted


class Template:
    """It holds no primitive."""

    def __init__(self, a: Walk, trace: Trace | None) -> None:
        offsets, end = memory.arranged(a.lives)
        actions = tuple(k for k in a.kernels if k[0] in a.actions)
        shared = tuple(k for k in a.kernels if k[0] not in a.actions), offsets, end
        # If kernels see only buckets and batches, these numbers say who can share a schedule.
        sizes = tuple({n.name: n for n in sizes_in(shared)}.values())
        bucket = sizes if trace and a.filters and trace.are_rounded(sizes, a.batches) else None
        numbers = shared, bucket, a.rounding, actions, tuple(a.inputs), tuple(a.outputs)
        #: From a request's numbers to what `plan` takes, or None if this does not serve it.
        self.compute = trace.compiled(numbers) if trace else lambda given: numbers
        counter = itertools.count()
        #: The pieces of each kernel that is an action.
        self._acts = [k[0] in a.actions and [partial(_act, next(counter))] for k in a.kernels]
        self._steps, self._weights = a.steps, a.weights
        self._slots, self._given, self._temporaries = a.slots, a.given, list(a.lives)
        uses, counts = Counter(k for k, _ in a.steps), {k: len(slots) for k, slots in a.steps}
        self._uses = [(uses[kernel], counts[kernel]) for kernel in range(len(a.kernels))]
        self._name = object()  # The keys of its parts must not keep it alive.
        self._arrangements: dict[tuple[Any, ...], _Arrangement] = {}

    def plan(self, numbers: Any, supply: Supply, is_exact: bool, spent: dict[Any, float]) -> Plan:
        shared, bucket, (rounded, true), actions, inputs, outputs = numbers
        bind = partial(self._bound, shared, Binder(supply, is_exact, spent))
        nbytes = _ACTION_BYTES * len(actions)
        if bucket is None:
            nbytes += (bound := bind()).nbytes
        else:
            bound = supply.part((self._name, bucket), bind)
        loss = bound.loss + bound.work * (1 - true / rounded)
        loss += costs.STEP * len(actions) * (rounded > 1)
        return Plan(bound, actions, inputs, outputs, loss, nbytes)

    def _bound(self, shared: Any, b: Binder) -> Bound:
        kernels, offsets, end = shared
        pieces, packings, rest = list[Any](), list[Any](), iter(kernels)
        for acts, counts in zip(self._acts, self._uses, strict=True):
            if acts:
                pieces.append(acts)
                packings.append(())
            else:
                kernel, *arguments = next(rest)
                b.begin(*counts)
                pieces.append(kernel(b, *arguments))
                packings.append(b.packings)
        if (found := self._arrangements.get(names := tuple(map(tuple, packings)))) is None:
            if len(self._arrangements) >= _MOST_ARRANGEMENTS:
                self._arrangements = {}
            found = self._arrangements[names] = self._arranged(packings)
        steps = [(pieces[kernel], slots) for kernel, slots in found.steps]
        arena_bytes = end + b.workspace_bytes + -b.workspace_bytes % ALIGNMENT
        uses = [(each, count) for each, (count, _) in zip(pieces, self._uses, strict=True)]
        schedule = Schedule(steps, uses, found.slots, (*offsets, end), arena_bytes, b.work)
        estimates = len(b.parts), b.work, b.loss, schedule.nbytes + b.held_bytes
        return Bound(schedule, found.wanted, b.patched, *estimates)

    def _arranged(self, packings: list[dict[tuple[int, str], Packing]]) -> _Arrangement:
        workspace, steps = self._slots, []
        layouts: dict[tuple[int, str | None], tuple[int, Packing | None]] = {}
        count = workspace + 1
        for kernel, slots in self._steps:
            packed, further = dict(packings[kernel]), []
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
        in_arena = [*self._temporaries, workspace]
        return _Arrangement(steps, Slots(count, self._given, weights, in_arena), Wanted(name, each))
