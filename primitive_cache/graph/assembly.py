"""A schedule under construction: its slots, its steps, and where its results lie in the arena."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from primitive_cache.backends.assembly import ALIGNMENT
from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.backend import OneDnn, compile_exact
from primitive_cache.backends.onednn.plan import OneDnnPlan
from primitive_cache.backends.onednn.schedule import Action, Frame, Run, Schedule
from primitive_cache.backends.onednn.tiled import compile_tile
from primitive_cache.backends.protocol import Packing, Shared, Supply
from primitive_cache.errors import InputError
from primitive_cache.graph.bounds import Check
from primitive_cache.graph.weights import Wanted
from primitive_cache.ir import tiles
from primitive_cache.ir.descriptors import BlockedConvolution, Convolution, Copy, Descriptor, Linear
from primitive_cache.ir.tensors import OUTPUT, WEIGHT_SLOT, Dims, Tensor, dense_strides

# Estimates, in microseconds, which decide when a shape has lost what an exact plan would cost.
CREATION, PRODUCTS_PER_MICROSECOND = 400, 70_000
_STEP, _ROWS_PER_PASS = 5, 8
_LONGEST_SINGLE = 512
# From these counts of rows and weights on, padding rows soon costs more than creating a finer tile.
_FINE_FROM, _HEAVY = 128, 1 << 17
# A copy of so many bytes repays a reorder's creation. For long rows NumPy stays ahead for longer.
_LARGE_COPY, _LARGE_COPY_OF_ROWS, _LONG_ROW = 256 << 10, 2 << 20, 64

#: A plan, and the bytes by which each of its slots is shifted.
Piece = tuple[OneDnnPlan, dict[int, int]]


def single_tile(rows: int, weight: Tensor) -> int | None:
    """Return the rows of one tile that runs a product sooner than two that fit exactly.

    A second one reads all weights again.
    """
    if tiles.OWN_TILE < rows <= _LONGEST_SINGLE:
        is_fine = rows > _FINE_FROM and weight.size >= _HEAVY
        return tiles.round_up(rows, 3 + (rows > 2 * tiles.OWN_TILE) + is_fine)
    return None


def is_light_copy(src: Tensor, dst: Tensor) -> bool:
    """Whether a copy is done sooner than a primitive for it would be created."""
    axes = zip(dst.shape, dst.strides, src.strides, strict=True)
    has_rows = any(size >= _LONG_ROW and a == b == 1 for size, a, b in axes)
    large = _LARGE_COPY_OF_ROWS if has_rows else _LARGE_COPY
    return dst.nbytes < large and src.dtype == dst.dtype


def in_slots(tensors: Iterable[Tensor | None]) -> tuple[Any, ...]:
    """Return the tensors as a descriptor has them, so that equal calls share one plan."""
    return tuple([t and Tensor(t.shape, t.strides, t.dtype, at) for at, t in enumerate(tensors)])


class Mark(NamedTuple):
    """How far an assembly has come."""

    slots: int
    steps: int
    work: float
    loss: float
    patched: int


class Assembly:
    """Unless `is_exact`, it avoids primitives that serve one size alone."""

    def __init__(self, supply: Supply, is_exact: bool) -> None:
        self.is_exact = is_exact
        #: The microseconds that a call's products take, and that it loses beside an exact plan.
        self.work = self.loss = 0.0
        self.parts: set[object] = set()
        #: The convolutions that run by Winograd's method.
        self.patched = 0
        #: The bytes of the primitives that this plan owns, and shares with no other.
        self.held_bytes = 0
        self._private: dict[Descriptor, OneDnnPlan] = {}
        self._supply = supply
        self._steps: list[Run | Action] = []
        self._slots = 0
        self._given: list[int] = []
        #: For each slot in the arena: its bytes, and the first and last step that uses it.
        self._lives: dict[int, list[int]] = {}
        self._weights: dict[int, tuple[int, Check | None]] = {}
        self._layouts: dict[tuple[int, str | None], tuple[int, Packing | None]] = {}

    def part(self, key: Hashable, create: Callable[[], Shared]) -> Shared:
        self.parts.add(part := self._supply.part(key, create))
        return part

    def _exact(self, d: Descriptor) -> OneDnnPlan:
        """Return a plan for exactly `d`. Where sizes vary, only a convolution's is shared."""
        if isinstance(d, Convolution) and d.src.ndim == 3:
            d = replace(d, asked=None)  # With a tile's kernel, it needs no second copy of weights.
        if self.is_exact or isinstance(d, Convolution | BlockedConvolution):
            return self.part(d, partial(compile_exact, d, d.dst))
        if d not in self._private:
            self._private[d] = plan = compile_exact(d, d.dst)
            self.held_bytes += plan.nbytes
        return self._private[d]

    def _new(self, shape: Dims, strides: Dims, dtype: str) -> Tensor:
        self._slots += 1
        return Tensor(shape, strides, dtype, self._slots - 1)

    def given(self, like: Tensor) -> Tensor:
        """Return a tensor whose address comes with each call, in the order of these requests."""
        _limited(like.span * like.itemsize)
        self._given.append((tensor := self._new(*like[:3])).slot)
        return tensor

    def weight(self, shape: Dims, dtype: str, check: Check | None) -> Tensor:
        tensor = self._new(shape, _weight_strides(shape, dtype), dtype)
        self._weights[tensor.slot] = len(self._weights), check
        return tensor

    def temporary(self, like: Tensor, order: Iterable[int] | None = None) -> Tensor:
        return self.like(like.like(like.shape, order))

    def like(self, dense: Tensor) -> Tensor:
        """Return a temporary with the same strides."""
        tensor = self._new(*dense[:3])
        self._lives[tensor.slot] = [_limited(tensor.nbytes), len(self._steps), len(self._steps)]
        return tensor

    def lengthened(self, matrix: Tensor, rows: int) -> Tensor:
        """Return a dense part of a temporary with more rows, which may hold anything."""
        longer, life = matrix.like((rows, matrix.shape[-1])), self._lives[matrix.slot]
        life[0] = max(life[0], longer.offset * longer.itemsize + _limited(longer.nbytes))
        return longer

    def is_temporary(self, tensor: Tensor) -> bool:
        return tensor.slot in self._lives

    def is_weight(self, tensor: Tensor) -> bool:
        return tensor.slot in self._weights

    def is_own(self, tensor: Tensor) -> bool:
        """Whether this is the whole of a temporary."""
        return self._lives.get(tensor.slot, [0])[0] == tensor.nbytes and not tensor.offset

    def give(self, tensor: Tensor) -> None:
        """Let a temporary lie in memory that comes with each call."""
        del self._lives[tensor.slot]
        self._given.append(tensor.slot)

    def _use(self, tensor: Tensor, packing: Packing | None = None) -> int:
        slot = tensor.slot
        if life := self._lives.get(slot):
            life[2] = len(self._steps)
        elif slot in self._weights:
            key = slot, packing.name if packing else None
            if key not in self._layouts:
                self._layouts[key] = self._new((), (), "").slot if packing else slot, packing
            return self._layouts[key][0]
        return slot

    def act(self, action: Action, *tensors: Tensor | None) -> None:
        """Add Python code that reads or writes these tensors."""
        for tensor in filter(None, tensors):
            self._use(tensor)
        self._steps.append(action)

    def pieces(self, d: Descriptor) -> tuple[list[Piece], float]:
        """Return the plans that compute `d`, and the microseconds that they lose."""
        family = tiles.family_of(d, is_sparing=True)
        sizes, cut = family.cut(family.sizes(d)) if family else ((), [])
        if cut and isinstance(d, Linear) and single_tile(rows := prod(sizes), d.weight) == rows:
            cut = [((rows,), 0, 0)]
        if not family or not cut or (self.is_exact and len(cut) > 1):
            return [(self._exact(d), {})], 0.0
        pieces = []
        for form, read, written in cut:
            shifts = {row.slot: read * row.nbytes for row in family.reads}
            shifts |= {row.slot: written * row.nbytes for row in family.writes}
            create = partial(compile_tile, compile_exact, family, form)
            pieces.append((self.part((family.name, form), create), shifts))
        extra = sum(form[0] for form, *_ in cut) - prod(sizes) + _ROWS_PER_PASS * (len(cut) - 1)
        return pieces, _STEP * (len(cut) - 1) + extra * family.products / PRODUCTS_PER_MICROSECOND

    def run(self, pieces: Sequence[Piece], inputs: Sequence[Tensor | None], dst: Tensor) -> None:
        tensors: tuple[Any, ...] = *inputs, dst
        weight = tensors[WEIGHT_SLOT]
        is_packed, places = pieces[0][0].packing is not None, list[Any]()
        for at, t in enumerate(tensors):
            is_plain = t is not None and not (is_packed and at == WEIGHT_SLOT)
            places.append((self._use(t), t.offset and t.offset * t.itemsize) if is_plain else None)
        if is_packed:
            if not self.is_weight(weight) or weight.offset:
                raise InputError("a product's weight must be one of the graph's weights")
            self.work += weight.size * (dst.size // weight.shape[0]) / PRODUCTS_PER_MICROSECOND
        for plan, shifts in pieces:
            own = places.copy()
            if is_packed:
                own[WEIGHT_SLOT] = self._use(weight, plan.packing), 0
            for at, shift in shifts.items():
                if shift:
                    own[at] = places[at][0], places[at][1] + shift
            self._steps.append(Run(plan, _shared(tuple(own))))
        for tensor in tensors if len(pieces) > 1 else ():
            if tensor and (life := self._lives.get(tensor.slot)):
                life[2] = len(self._steps) - 1

    def write(
        self, dst: Tensor, describe: Callable[..., Descriptor], *inputs: Tensor | None
    ) -> None:
        """Add `describe(dst, *inputs)`, in tiles where it has them."""
        pieces, loss = self.pieces(describe(Tensor(*dst[:3], OUTPUT), *in_slots(inputs)))
        self.run(pieces, inputs, dst)
        self.loss += loss

    def overwrite(
        self, matrix: Tensor, describe: Callable[..., Descriptor], *others: Tensor | None
    ) -> None:
        """Add `describe(dst, src, *others)` in place. The rest of the temporary is spoiled."""
        rows, start = matrix.shape[0], 0
        lengths = [rows] if self.is_exact else tiles.lengths_apart(rows)
        matrix = self.lengthened(matrix, sum(lengths))
        for length in lengths:
            part = matrix.narrow(0, start, length)
            self.write(part, describe, part, *others)
            start += length
        self.loss += _STEP * (len(lengths) - 1)

    def add(self, d: Descriptor, inputs: Sequence[Tensor | None], dst: Tensor) -> None:
        """Add a step that other plans of these sizes share."""
        self.run([(self.part(d, partial(compile_exact, d, d.dst, self._supply)), {})], inputs, dst)

    def copy(self, src: Tensor, dst: Tensor) -> None:
        if (not self.is_exact and is_light_copy(src, dst)) or not src.unbroadcast().is_regular:
            self.act(partial(_copy, src, dst), src, dst)
            self.loss += _STEP
            return
        target = Tensor(*dst[:3], OUTPUT)
        self.run([(self._exact(Copy(target, ((Tensor(*src[:3]), target),))), {})], [src], dst)

    def dense(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """Return `tensor` without gaps in `order`, copying it only if need be."""
        if tensor.is_dense(order):
            return tensor.like(tensor.shape, order)
        self.copy(tensor, dense := self.temporary(tensor, order))
        return dense

    def mark(self) -> Mark:
        return Mark(self._slots, len(self._steps), self.work, self.loss, self.patched)

    def form_of(self, tensor: Tensor) -> object:
        """Return all that steps on a tensor depend on, but for its slot."""
        return tensor._replace(slot=0), self._lives.get(tensor.slot, [None])[0]

    def repeat(self, since: Mark, src: Tensor, dst: Tensor, times: int) -> Tensor:
        """Add the steps from `src` to `dst` again, each time on the last result and new weights."""
        steps, fresh = self._steps[since.steps :], range(since.slots, self._slots)
        work, loss, result = self.work - since.work, self.loss - since.loss, dst.slot
        lives = [(slot, *life) for slot, life in self._lives.items() if life[2] >= since.steps]
        weights = [(slot, check) for slot, (_, check) in self._weights.items() if slot in fresh]
        layouts = [(*key, *layout) for key, layout in self._layouts.items()]
        self.patched += times * (self.patched - since.patched)
        for _ in range(times):
            moved = [*range(since.slots), *range(self._slots, self._slots + len(fresh))]
            moved[src.slot], later = result, len(self._steps) - since.steps
            self._slots += len(fresh)
            for slot, check in weights:
                self._weights[moved[slot]] = len(self._weights), check
            for original, name, slot, packing in layouts:
                if original in fresh:
                    self._layouts[moved[original], name] = moved[slot], packing
                else:  # All layers share this weight.
                    moved[slot] = slot
            for slot, nbytes, first, last in lives:
                birth = self._lives.get(moved[slot], [0, first + later])[1]
                self._lives[moved[slot]] = [nbytes, birth, last + later]
            self._steps += [_moved(step, moved) for step in steps]
            self.work, self.loss, result = self.work + work, self.loss + loss, moved[dst.slot]
        return dst._replace(slot=result)

    def finish(self) -> tuple[Schedule, Wanted]:
        offsets, arena_bytes = _arranged(self._lives)
        each, slots = [], []
        for (original, _), (slot, packing) in self._layouts.items():
            index, check = self._weights[original]
            each.append((index, packing, check) if packing else _shared((index, None, check)))
            slots.append(slot)
        name = sys.intern(repr([(index, p and p.name) for index, p, _ in each]))
        schedule = Schedule(
            self._steps, self._slots, self._given, slots, offsets, arena_bytes, self.work
        )
        return schedule, Wanted(name, each)


def _limited(nbytes: int) -> int:
    if not 0 < nbytes <= OneDnn.max_bytes:
        raise InputError("a tensor is empty, or takes 2 GiB or more")
    return nbytes


@lru_cache(1024)
def _weight_strides(shape: Dims, dtype: str) -> Dims:
    if not all(type(size) is int and size > 0 for size in shape):
        raise InputError(f"no weight has the shape {shape}")
    _limited(Tensor(shape, (), dtype).nbytes)
    return dense_strides(shape)


@lru_cache(4096)
def _shared(numbers: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return an equal tuple that earlier plans hold. Such tuples are most of a plan's bytes."""
    return numbers


def _copy(src: Tensor, dst: Tensor, frame: Frame) -> None:
    np.copyto(array_at(frame.addresses, dst), array_at(frame.addresses, src), "unsafe")


def _moved(step: Run | Action, slots: list[int]) -> Run | Action:
    if isinstance(step, Run):
        return Run(step.plan, _shared(tuple([at and (slots[at[0]], at[1]) for at in step.places])))
    return partial(_act_on, slots, step)


def _act_on(slots: list[int], action: Action, frame: Frame) -> None:
    addresses = frame.addresses
    frame.addresses = [addresses[slot] for slot in slots]
    action(frame)  # An exception drops the frame.
    frame.addresses = addresses


def _arranged(lives: dict[int, list[int]]) -> tuple[dict[int, int], int]:
    """Give each slot the lowest offset that is free while it lives. Slots come by first use."""
    offsets, end = {}, 0
    alive: list[tuple[int, int, int]] = []
    for slot, (nbytes, first, last) in lives.items():
        alive = sorted([span for span in alive if span[2] >= first])
        size, at = nbytes + -nbytes % ALIGNMENT, 0
        for start, stop, _ in alive:
            if at + size <= start:
                break
            at = stop
        alive.append((at, at + size, last))
        offsets[slot], end = at, max(end, at + size)
    return offsets, end
