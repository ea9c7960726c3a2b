"""What a kernel works with while it finds the primitives for one request's sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.backend import OneDnn, compile_exact
from primitive_cache.backends.onednn.plan import OneDnnPlan
from primitive_cache.backends.onednn.schedule import Piece, Run
from primitive_cache.backends.protocol import Packing, Shared, Supply
from primitive_cache.dispatch.rules import OPERATORS, Output
from primitive_cache.errors import InputError
from primitive_cache.graph.host import Host
from primitive_cache.ir.descriptors import Descriptor
from primitive_cache.ir.tensors import OUTPUT, WEIGHT_SLOT, Tensor
from primitive_cache.ir.tiles import COARSE_BITS

#: Each step has these two beside its operands: the address 0, and memory for one step's own use.
NOWHERE, WORKSPACE = -2, -1
_NOTHING = NOWHERE, 0

#: It takes a binder and its arguments, in which a tensor's slot is its place among the operands.
Kernel = Callable[..., list[Piece]]
#: It takes options, then a result and the inputs.
Describe = Callable[..., Descriptor]


class Call(NamedTuple):
    """What actions know of the call that runs them."""

    host: Host
    #: Each action's function, with its arguments at this call's true sizes.
    actions: Sequence[tuple[Any, ...]]


class Binder(Supply):
    """Unless `is_exact`, kernels avoid primitives that serve one size alone."""

    def __init__(
        self, supply: Supply, is_exact: bool, spent: dict[Any, float], is_shared: bool = False
    ) -> None:
        """A schedule that `is_shared` by a bucket is bound only once, and so takes fine tiles."""
        self.supply, self.is_exact, self.is_shared = supply, is_exact, is_shared
        #: The microseconds that a call's products take, and that it loses beside an exact plan.
        self.work = self.loss = 0.0
        #: The convolutions that run by Winograd's method.
        self.patched = 0
        self.parts: set[object] = set()
        #: The bytes of the primitives that this plan owns, and shares with no other.
        self.held_bytes = self.workspace_bytes = 0
        self._spent = spent
        self._private: dict[Hashable, OneDnnPlan] = {}
        self.begin(1, 0)

    def begin(self, uses: int, operands: int) -> None:
        """Turn to a kernel, which so many steps use."""
        self.uses, self._operands = uses, operands
        #: The kernel's weights in each layout that it wants. They follow its operands.
        self.packings: dict[tuple[int, str], Packing] = {}

    def part(self, key: Hashable, create: Callable[[], Shared]) -> Shared:
        self.parts.add(part := self.supply.part(key, create))
        return part

    def spend(self, microseconds: float) -> None:
        self.work += self.uses * microseconds

    def lose(self, microseconds: float) -> None:
        self.loss += self.uses * microseconds

    def reserve(self, nbytes: int) -> None:
        self.workspace_bytes = max(self.workspace_bytes, nbytes)

    def fineness(self, family: Hashable, microseconds: float) -> int:
        """Count a call's work towards a family of tiles, and return the bits of their sizes."""
        spent = self._spent[family] = self._spent.get(family, 0.0) + self.uses * microseconds
        return max(costs.bits_for(spent), COARSE_BITS if self.is_shared else 0)

    def exact(
        self, describe: Describe, options: Any, tensors: Sequence[Any], is_shared: bool = False
    ) -> Run:
        """Return a piece for exactly these tensors. Where sizes vary, it goes with its entry."""
        key = describe, options, *[t and t[:3] for t in tensors]
        create = partial(compiled, describe, options, tensors)
        if self.is_exact or is_shared:
            return self.piece(self.part(key, create), tensors)
        if (plan := self._private.get(key)) is None:
            plan = self._private[key] = create()
            self.held_bytes += plan.nbytes
        return self.piece(plan, tensors)

    def piece(self, plan: OneDnnPlan, tensors: Sequence[Any], shifts: Sequence[int] = ()) -> Run:
        """`tensors` are the plan's inputs and then its result. `shifts` are in bytes."""
        places = [(t.slot, t.offset and t.offset * t.itemsize) if t else _NOTHING for t in tensors]
        for at, shift in enumerate(shifts):
            if shift:
                places[at] = places[at][0], places[at][1] + shift
        if plan.packing:
            places[WEIGHT_SLOT] = self.packed(tensors[WEIGHT_SLOT], plan.packing), 0
        return Run(plan, tuple(places))

    def packed(self, weight: Tensor, packing: Packing) -> int:
        """Return where among a step's addresses that of a packed weight will be."""
        if weight.offset:
            raise InputError("a product's weight must be the whole of one of the graph's")
        self.packings[key := (weight.slot, packing.name)] = packing
        return self._operands + list(self.packings).index(key)

    def by_host(self, name: str, options: Any, tensors: Sequence[Any]) -> list[Piece]:
        """Return a kernel of the host's, in place of a primitive that would serve one size."""
        self.lose(costs.STEP)
        return [partial(compute, name, options, *tensors)]


def bare(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Return a result and then the inputs that come before it, as a descriptor has them."""
    *inputs, result = tensors
    assert result is not None
    return Tensor(*result[:3], OUTPUT), *[t and Tensor(*t[:3], at) for at, t in enumerate(inputs)]


def compiled(
    describe: Describe, options: Any, tensors: Sequence[Tensor | None], supply: Supply | None = None
) -> OneDnnPlan:
    given = bare(tensors)
    return compile_exact(describe(options, *given), given[0], supply)


def by_rule(options: tuple[Any, ...], result: Tensor, *inputs: Tensor | None) -> Descriptor:
    """Describe a call of the operator that the first option names."""
    output = Output(result.dtype, result, OneDnn.max_bytes)
    return OPERATORS[options[0]].rule(output, *inputs, *options[1:])


def exactly(b: Binder, options: Any, is_shared: bool, *tensors: Tensor | None) -> list[Piece]:
    """The kernel for an operator that has no tiles."""
    return [b.exact(by_rule, options, tensors, is_shared)]


def once_exact(b: Binder, options: Any, *tensors: Tensor | None) -> list[Piece]:
    """The same for one that the host computes, until its size has earned a primitive."""
    if b.is_exact:
        return [b.exact(by_rule, options, tensors)]
    return b.by_host(options[0], options[1:], tensors)


def compute(name: str, options: Any, *arguments: Any) -> None:
    """The action for a kernel of the host's."""
    *tensors, addresses, call = arguments
    call.host.compute(name, options, *[t and array_at(addresses, t) for t in tensors])
