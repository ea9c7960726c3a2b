"""Run a call of any size on the plans of a few tiles, which all its family shares."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from primitive_cache.backends.onednn.plan import Allocating, OneDnnPlan, address, aligned_bytes
from primitive_cache.backends.onednn.program import WeightLayout
from primitive_cache.backends.protocol import Packings, Supply
from primitive_cache.ir.descriptors import Convolution, Descriptor
from primitive_cache.ir.tensors import OUTPUT, Tensor
from primitive_cache.ir.tiles import Cut

_PLAN_BYTES, _TILE_BYTES = 2048, 400
# Estimates, in microseconds, which decide when a shape has lost what its own plan would cost.
_CREATION, _CREATION_WITH_WEIGHTS, _RUN = 120, 500, 5
_PRODUCTS_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 50_000, 10_000
_ROWS_PER_PASS = 8  # Reading the weights once more takes as long as this many rows.
_FEWEST_CALLS, _MOST_CALLS = 8, 32

Compile = Callable[[Descriptor, Tensor], OneDnnPlan]


class _Run(NamedTuple):
    part: OneDnnPlan
    #: The bytes by which it shifts each slot that moves.
    shifts: list[tuple[int, int]]
    #: Which of the packed weights it takes.
    layout: int


def _compile_tile(compile: Compile, cut: Cut, form: tuple[int, ...]) -> OneDnnPlan:
    tile = cut.describe(form)
    return compile(tile, tile.dst)


def _patience(cut: Cut) -> int:
    """Return after how many calls the time lost to tiles equals that of a creation."""
    extra = sum([tile.form[0] for tile in cut.tiles]) - cut.size
    if cut.products:
        extra += _ROWS_PER_PASS * (len(cut.tiles) - 1)
        creation, row = _CREATION_WITH_WEIGHTS, cut.products / _PRODUCTS_PER_MICROSECOND
    else:
        creation, row = _CREATION, 2 * cut.writes[0].nbytes / _BYTES_PER_MICROSECOND
    calls = int(creation / (_RUN * len(cut.tiles) + extra * row))
    return min(max(calls, _FEWEST_CALLS), _MOST_CALLS)


class Tiled(Allocating):
    """Its tiles may want the weights in different layouts. A function's are packed at each call."""

    def __init__(
        self, d: Descriptor, result: Tensor, cut: Cut, supply: Supply, compile: Compile
    ) -> None:
        parts = {
            form: supply.part((cut.family, form), partial(_compile_tile, compile, cut, form))
            for form in dict.fromkeys([tile.form for tile in cut.tiles])
        }
        named = {p.packing.name: cast(WeightLayout, p.packing) for p in parts.values() if p.packing}
        names = sorted(named)
        layouts = [named[name] for name in names]
        self._weight_slot = layouts[0].weight.slot if layouts else None
        self.packing: Packings | None = None
        self._packers: list[tuple[OneDnnPlan, int]] = []
        if isinstance(d, Convolution) and not d.packed:
            self._packers = [
                (supply.part((w.weight, w.name), w.reorder), w.nbytes) for w in layouts
            ]
        elif layouts:
            self.packing = Packings(layouts)
        reads, writes = ([(t.slot, t.nbytes) for t in rows] for rows in (cut.reads, cut.writes))
        self._runs = [
            _Run(
                part := parts[form],
                [(s, n * read) for s, n in reads] + [(s, n * written) for s, n in writes],
                names.index(part.packing.name) if part.packing else 0,
            )
            for form, read, written in cut.tiles
        ]
        super().__init__(result, _PLAN_BYTES + _TILE_BYTES * len(cut.tiles))
        self._is_checked = self._runs[0].part.check is not None
        self._patience, self._promote = _patience(cut), supply.promoter()

    @property
    def implementation(self) -> str:
        return " ".join(dict.fromkeys(f"tile:{run.part.implementation}" for run in self._runs))

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        if out is None:
            out = self._allocate()
        if self._is_checked:
            self._run_on_views([*arrays, out])
        else:
            self._run([*arrays, out])
        self._patience -= 1
        if self._patience <= 0:
            self._patience = 1 << 62
            self._promote()
        return out

    def _run(self, arrays: list[Any]) -> None:
        packed: Sequence[Any] = ()
        if (weight := self._weight_slot) is not None:
            given, arrays[weight] = arrays[weight], None
            packed = given if self.packing else [aligned_bytes(n) for _, n in self._packers]
            for (packer, _), memory in zip(self._packers, packed, strict=False):
                packer.run([address(given)], address(memory))
        addresses = [0 if array is None else address(array) for array in arrays]
        calls = []
        for part, shifts, layout in self._runs:
            shifted = addresses.copy()
            if weight is not None:
                shifted[weight] = address(packed[layout])
            for slot, shift in shifts:
                shifted[slot] += shift
            calls.append((part, shifted, shifted.pop()))
        if len(calls) == 2 and addresses.count(addresses[OUTPUT]) > 1:
            # In place, the rows that both tiles have must be read before either writes them.
            (head, head_inputs, head_output), (tail, inputs, output) = calls
            tail.run(inputs, address(spare := aligned_bytes(tail.dst.nbytes)))
            head.run(head_inputs, head_output)
            ctypes.memmove(output, address(spare), spare.size)
            return
        for part, inputs, output in calls:
            part.run(inputs, output)

    def _run_on_views(self, arrays: list[Any]) -> None:
        """A check needs arrays. All that move are dense matrices of the result's shape."""
        for part, shifts, _ in self._runs:
            views = arrays.copy()
            for slot, shift in shifts:
                flat = arrays[slot].ravel("K")[shift // self._dtype.itemsize :]
                views[slot] = flat[: part.dst.size].reshape(part.dst.shape)
            part(views, views.pop())
