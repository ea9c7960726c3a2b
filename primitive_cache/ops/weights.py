"""A layer's weights, with their packed copies."""

from __future__ import annotations

import copy
import weakref
from typing import Any

from primitive_cache import accounting
from primitive_cache.backends import Packed, Packing, Plan
from primitive_cache.ops import arrays
from primitive_cache.ops.arrays import Array
from primitive_cache.ops.dispatch import signature
from primitive_cache.ops.rules import Key


class Weights:
    """Never changes, but for gaining packed copies. A layer swaps the whole object.

    `weight` must be dense, in any order of axes, since packing reads it as it lies.
    """

    def __init__(
        self, name: str, options: tuple[Any, ...], weight: Array, bias: Array, owned: bool
    ) -> None:
        self.name = name
        self.options = options
        self.weight = weight
        self.bias = bias
        self.weight_signature = signature(weight)
        self.bias_signature = signature(bias)
        self.on_cpu = not arrays.is_cupy(weight)
        self.packed: dict[str, Packed] = {}
        nbytes = sum(array.nbytes for array in (weight, bias) if array is not None and owned)
        self._charge = accounting.Charge(
            accounting.WEIGHTS if self.on_cpu else accounting.DEVICE, nbytes
        )
        self._identity = name, options, self.weight_signature, self.bias_signature
        if owned:  # Borrowed memory may be read only right after its owner was checked.
            _alive[self] = None
        for packing, identity in _warmed.copy().items():
            if self.on_cpu and identity == self._identity:
                self.pack(packing)

    def with_options(self, options: tuple[Any, ...]) -> Weights:
        """Return the same weights, and the same packed copies, for another kind of call."""
        other = copy.copy(self)
        other.options = options
        return other

    def pack(self, packing: Packing) -> Packed:
        packed = self.packed.get(packing.name)
        return packed or self.packed.setdefault(packing.name, packing.pack(self.weight))

    def supply(self, plan: Plan, inputs: list[Array]) -> None:
        if plan.packing is not None:
            inputs[1] = self.pack(plan.packing).array


_alive: weakref.WeakKeyDictionary[Weights, None] = weakref.WeakKeyDictionary()
_warmed: weakref.WeakKeyDictionary[Packing, tuple[Any, ...]] = weakref.WeakKeyDictionary()


def prepack(key: Key, plan: Plan) -> None:
    """Pack for `plan` the weights of every layer that could use it, now or when it is made."""
    if plan.packing is not None and isinstance(key[2], int):
        identity = _warmed[plan.packing] = (*key[:2], *key[4:6])
        for reference in _alive.keyrefs():
            weights = reference()
            if weights is not None and weights.on_cpu and weights._identity == identity:
                weights.pack(plan.packing)
