"""Run a call of any size on the plans of a few tiles, which all its family shares."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.plan import Allocating, OneDnnPlan, address, aligned_bytes
from primitive_cache.backends.onednn.program import WeightLayout
from primitive_cache.backends.protocol import Packings, Supply
from primitive_cache.ir.descriptors import Convolution, Descriptor
from primitive_cache.ir.tensors import OUTPUT, WEIGHT_SLOT, Dims, Tensor
from primitive_cache.ir.tiles import Family, Tile

_PLAN_BYTES, _TILE_BYTES = 2048, 400
_FEWEST_CALLS, _MOST_CALLS = 8, 32

Compile = Callable[[Descriptor, Tensor], OneDnnPlan]


def compile_tile(compile: Compile, family: Family, form: Dims) -> OneDnnPlan:
    tile = family.describe(form)
    return compile(tile, tile.dst)


class Tiling:
    """What the plans of a family have in common. It holds no primitive."""

    def __init__(self, family: Family, d: Descriptor, compile: Compile) -> None:
        self.family = family
        self._compile_tile = partial(compile_tile, compile, family)
        #: The slots that move, with the bytes of a row.
        self.reads = [(row.slot, row.nbytes) for row in family.reads]
        self.writes = [(row.slot, row.nbytes) for row in family.writes]
        #: Whether the weights come unpacked, as a function's do, and are packed at each call.
        self.packs = isinstance(d, Convolution) and not d.packed
        self._packings: dict[tuple[str, ...], Packings] = {}

    def plan(self, tiles: list[Tile], size: int, result: Tensor, supply: Supply) -> Tiled:
        runs, name, layouts = [], self.family.name, {}
        for form, read, written in tiles:
            part = supply.part((name, form), partial(self._compile_tile, form))
            runs.append((part, read, written))
            if part.packing:
                layouts[part.packing.name] = cast(WeightLayout, part.packing)
        packings = None
        if layouts and not (packings := self._packings.get(names := tuple(layouts))):
            packings = self._packings[names] = Packings([*layouts.values()])
        packers = []
        if self.packs:
            packers = [supply.part((w.weight, name), w.reorder) for name, w in layouts.items()]
        return Tiled(self, runs, packings, packers, size, result, supply.promoter())


class Tiled(Allocating):
    """The plan of one size. Its tiles may want the weights in different layouts."""

    def __init__(
        self,
        tiling: Tiling,
        runs: list[tuple[OneDnnPlan, int, int]],
        packings: Packings | None,
        packers: list[OneDnnPlan],
        size: int,
        result: Tensor,
        promote: Callable[[], object],
    ) -> None:
        super().__init__(result, _PLAN_BYTES + _TILE_BYTES * len(runs))
        self.packing = None if packers else packings
        self._tiling = tiling
        self._runs = runs
        self._packings = packings
        self._packers = packers
        self._size = size
        self._promote: Callable[[], object] | None = promote
        self._calls = 0

    @property
    def implementation(self) -> str:
        return " ".join(dict.fromkeys(f"tile:{part.implementation}" for part, *_ in self._runs))

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        if out is None:
            out = self._allocate()
        if self._runs[0][0].check is None:
            self._run([*arrays, out])
        else:
            self._run_on_views([*arrays, out])
        self._calls += 1
        if self._calls >= _FEWEST_CALLS and (promote := self._promote) and self._has_earned():
            self._promote = None
            promote()
        return out

    def _has_earned(self) -> bool:
        """Whether the time lost to tiles has reached that of a creation."""
        family, count = self._tiling.family, len(self._runs)
        row = next(row for row in family.writes if row.slot == OUTPUT)
        extra = sum([part.dst.size for part, *_ in self._runs]) // row.size - self._size
        if family.products:
            extra += costs.ROWS_PER_PASS * (count - 1)
            creation, cost = costs.CREATION, costs.of_products(family.products)
        else:
            creation, cost = costs.LIGHT_CREATION, costs.of_bytes(2 * row.nbytes)
        return self._calls >= min(creation / (costs.STEP * count + extra * cost), _MOST_CALLS)

    def _run(self, arrays: list[Any]) -> None:
        tiling, packings, packed = self._tiling, self._packings, {}
        if packings:
            packed, arrays[WEIGHT_SLOT] = arrays[WEIGHT_SLOT], None
            if self._packers:
                given, packed = packed, {w.name: aligned_bytes(w.nbytes) for w in packings.each}
                for packer, memory in zip(self._packers, packed.values(), strict=True):
                    packer.run([address(given)], address(memory))
        addresses = [0 if array is None else address(array) for array in arrays]
        calls = []
        for part, read, written in self._runs:
            shifted = addresses.copy()
            if part.packing:
                shifted[WEIGHT_SLOT] = address(packed[part.packing.name])
            for slot, nbytes in tiling.reads:
                shifted[slot] += read * nbytes
            for slot, nbytes in tiling.writes:
                shifted[slot] += written * nbytes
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
        for part, start, _ in self._runs:
            views, (rows, columns) = arrays.copy(), part.dst.shape
            for slot, _ in self._tiling.writes:
                views[slot] = arrays[slot].ravel("K").reshape(-1, columns)[start : start + rows]
            part(views, views.pop())
