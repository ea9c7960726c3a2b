"""A layer's weights, with their packed copies."""

from __future__ import annotations

import copy
import weakref
from typing import Any, NamedTuple

from primitive_cache import accounting
from primitive_cache.backends.protocol import Packed, Packing, Packings, Plan
from primitive_cache.dispatch import arrays
from primitive_cache.dispatch.arrays import Array
from primitive_cache.ir.key import (
    CPU,
    ConvolutionOptions,
    Key,
    LinearOptions,
    Operand,
    RecurrenceOptions,
)
from primitive_cache.ir.tensors import BIAS_SLOT, WEIGHT_SLOT

LayerOptions = ConvolutionOptions | LinearOptions
_OPERATORS = {
    ConvolutionOptions: "convolution",
    LinearOptions: "linear",
    RecurrenceOptions: "recurrence",
}


class _Several(NamedTuple):
    array: dict[str, Array]


class Weights:
    """Never changes, but for gaining packed copies. A layer swaps the whole object.

    `options` is a named tuple from `ir/key.py`. `weight` must be dense, in any order of axes, since
    packing reads it as it lies.
    """

    def __init__(self, options: Any, weight: Array, bias: Array, owned: bool) -> None:
        self.operator = _OPERATORS[type(options)]
        self.options = options
        self.weight = weight
        self.bias = bias
        self.weight_form = Operand.of(weight)
        self.bias_form = Operand.of(bias)
        self.on_cpu = arrays.device_of(weight) == CPU
        self.packed: dict[str, Packed] = {}
        self._dropped: set[str] = set()
        nbytes = sum(array.nbytes for array in (weight, bias) if array is not None and owned)
        self._charge = accounting.Charge(arrays.backend_of(weight).weights_kind, nbytes)
        self._identity = self.operator, options, self.weight_form, self.bias_form
        if owned:  # Borrowed memory may be read only right after its owner was checked.
            _alive[self] = None
        for packing, identity in _warmed.copy().items():
            if self.on_cpu and identity == self._identity:
                self.pack(packing)

    def with_options(self, **options: Any) -> Weights:
        """Return the same weights, and the same packed copies, for another kind of call."""
        other = copy.copy(self)
        other.options = self.options._replace(**options)
        return other

    def for_call(self, packing: Packing | Packings) -> Packed:
        """Return the weights that a plan wants.

        A filter's first sizes may get a kernel of their own. So the first copy goes when a second
        layout is wanted, and is made again only if both are in use.
        """
        if packed := self.packed.get(packing.name):
            return packed
        wanted = {one.name for one in getattr(packing, "each", (packing,))}
        if len(held := self.packed.copy().keys()) == 1 and not self._dropped and not held & wanted:
            self._dropped.update(held)
            self.packed.clear()
        return self.pack(packing)

    def pack(self, packing: Packing | Packings) -> Packed:
        if packed := self.packed.get(packing.name):
            return packed
        if isinstance(packing, Packings):
            packed = _Several({one.name: self.pack(one).array for one in packing.each})
        else:
            packed = self.make(packing)
        return self.packed.setdefault(packing.name, packed)

    def make(self, packing: Packing) -> Packed:
        return packing.pack(self.weight)


_alive: weakref.WeakKeyDictionary[Weights, None] = weakref.WeakKeyDictionary()
_warmed: weakref.WeakKeyDictionary[Packing | Packings, tuple[Any, ...]] = (
    weakref.WeakKeyDictionary()
)


def prepack(key: Key, plan: Plan) -> None:
    """Pack for `plan` the weights of every layer that could use it, now or when it is made."""
    if plan.packing is not None and key.device == CPU:
        forms = key.operands[WEIGHT_SLOT], key.operands[BIAS_SLOT]
        identity = _warmed[plan.packing] = (key.operator, key.options, *forms)
        for reference in _alive.keyrefs():
            weights = reference()
            if weights is not None and weights.on_cpu and weights._identity == identity:
                weights.pack(plan.packing)
