"""An LSTM or a GRU of any length, as a chain of primitives that hand their states on.

A primitive fixes its number of steps. Those for all powers of two are created at once, so that no
length creates another. Batches are rounded up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.plan import Allocating, address
from primitive_cache.backends.onednn.tiled import Compile
from primitive_cache.backends.protocol import Packing, Packings, Supply
from primitive_cache.ir import tiles
from primitive_cache.ir.descriptors import Recurrence, RecurrentSteps
from primitive_cache.ir.tensors import OUTPUT, Tensor, dense_strides

_MOST_STEPS, _MOST_ROWS = 256, 2048
_BITS = 4  # Each batch up to 16 has its own primitives.
_PLAN_BYTES = 2048


class _Links:
    """The primitives for one batch."""

    nbytes = _PLAN_BYTES

    def __init__(self, key: Any, compile: Compile, supply: Supply) -> None:
        kind, batch, inputs, weight, (states, hidden) = key

        def tensor(slot: int, *shape: int) -> Tensor:
            return Tensor(shape, dense_strides(shape), "float32", slot)

        self.most = min(_MOST_STEPS, tiles.round_down(max(_MOST_ROWS // batch, 1), 1))
        self.plans = {}
        for length in (1 << bit for bit in range(self.most.bit_length())):
            src, dst = tensor(0, length, batch, inputs), tensor(OUTPUT, length, batch, hidden)
            before, after = (tensor(slot, states, batch, hidden) for slot in (2, 3))
            d = RecurrentSteps(dst, src, tensor(1, *weight), before, after, kind)
            self.plans[length] = supply.part(d, partial(compile, d, d.dst))
        layouts = {plan.packing.name: plan.packing for plan in self.plans.values() if plan.packing}
        self.packings = Packings(list[Packing](layouts.values()))


class ChainedRecurrence(Allocating):
    def __init__(self, d: Recurrence, result: Tensor, compile: Compile, supply: Supply) -> None:
        super().__init__(result, _PLAN_BYTES)
        self._rows = tiles.round_up(d.src.shape[1], _BITS)
        key = d.kind, self._rows, d.src.shape[2], d.weight.shape, d.states.shape[::2]
        self._links = supply.part(key, partial(_Links, key, compile, supply))
        self._tensors, self._is_reversed = (d.src, d.states, d.dst), d.is_reversed
        self.packing = self._links.packings
        self.implementation = self._links.plans[1].implementation

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        src, packed, _, states = arrays
        if out is None:
            out = self._allocate()
        self.chain(src, {name: address(array) for name, array in packed.items()}, states, out)
        return out

    def run(self, inputs: Sequence[int], output: int) -> None:
        """Run on addresses. All layouts of the weights lie at one, as in a replay."""
        src, states, dst = (array_at([*inputs, output], tensor) for tensor in self._tensors)
        self.chain(src, {packing.name: inputs[1] for packing in self.packing.each}, states, dst)

    def chain(
        self, src: NDArray[Any], weights: Mapping[str, int], states: NDArray[Any], dst: NDArray[Any]
    ) -> None:
        """`weights` has the address of each layout."""
        (length, batch, _), links = src.shape, self._links
        if self._is_reversed:
            src, dst = src[::-1], dst[::-1]
        steps = min(length, links.most)
        make = np.empty if batch == self._rows else np.zeros
        given, found = (make((steps, self._rows, x.shape[2]), np.float32) for x in (src, dst))
        before, after = make((2, len(states), self._rows, states.shape[2]), np.float32)
        before[:, :batch] = states
        for start, count in tiles.spans(length, 1, most=links.most):
            plan: Any = links.plans[count]
            given[:count, :batch] = src[start : start + count]
            inputs = address(given), weights[plan.packing.name], address(before), address(after)
            plan.run(inputs, address(found))
            dst[start : start + count] = found[:count, :batch]
            before, after = after, before
        states[...] = before[:, :batch]
