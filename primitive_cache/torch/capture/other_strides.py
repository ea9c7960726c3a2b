"""Let a graph serve arguments with other strides than it was captured with.

They are copied to the graph's layout. Eager answers the first call of each kind, which shows how
the results of later ones must lie.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from torch import Tensor, fx

from primitive_cache.ir.tensors import Dims
from primitive_cache.torch import eligibility, internals
from primitive_cache.torch.capture.arguments import CONSTANTS
from primitive_cache.torch.lowering import effects, nodes
from primitive_cache.torch.runtime.host import in_order

#: Whether these copy depends on the strides.
MAYBE_VIEWS = {"reshape", "reshape_as", "flatten", "unflatten", "ravel", "contiguous", "to"}
_READERS = {"is_contiguous", "storage_offset", "dim_order", "data_ptr", "untyped_storage"}
_READERS |= {"as_strided", "is_set_to"}
_MOST_KINDS = 16


@functools.lru_cache(4096)
def reads_strides(code: CodeType) -> bool:
    """A convolution has a `stride` too, but does not call it. `x.contiguous() is x` reads them."""
    may_copy = not {"contiguous", "to"}.isdisjoint(code.co_names)
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        is_call = step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr
        is_test = step.opname == "IS_OP" and before.opname.startswith(("LOAD_FAST", "CALL"))
        if (is_call and step.argval == "stride") or (is_test and may_copy):
            return True
    return not _READERS.isdisjoint(code.co_names)


def is_indifferent(graph: fx.Graph) -> bool:
    """Whether no value depends on strides, as it may through a write or a random draw."""
    shared: set[int | None] = set()
    for node in graph.nodes:
        if node.op == "placeholder" or nodes.name_of(node) in MAYBE_VIEWS:
            shared.update(map(nodes.storage, (node, *node.all_input_nodes)))
        elif effects.may_draw(node) or effects.written_storages([node]) & shared:
            return False
    return True


def _order(x: Tensor) -> Dims:
    return tuple(sorted(range(x.ndim), key=lambda axis: -x.stride()[axis]))


def dense_order(x: Tensor) -> Dims | None:
    return order if x.permute(order := _order(x)).is_contiguous() else None


def _kind(x: Tensor) -> tuple[Any, ...]:
    """Return what decides how results lie, and which views can be made."""
    y = x.permute(order := _order(x))
    follows = [size * step for size, step in zip(y.shape[1:], y.stride()[1:], strict=True)] + [1]
    axes = zip(y.shape, y.stride(), follows, strict=False)
    return order, *[(size == 1, not step, step == dense) for size, step, dense in axes]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif type(value) not in CONSTANTS:
        yield value


def _holders(x: Tensor) -> tuple[float, float]:
    return sys.getrefcount(x), internals.count_tensors(x.untyped_storage())


class OtherStrides:
    def __init__(self, orders: dict[int | str, Dims]) -> None:
        """`orders` are those of the arguments that a graph was captured with."""
        self._orders = orders
        #: How the results lie for each kind of call, or None if that needs its own graph.
        self._results: dict[tuple[Any, ...], list[Dims] | None] = {}

    def conformed(self, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
        """Return the kind of a call and its copied arguments, unless that is of no use."""
        given = dict(enumerate(args)) | kwargs
        for key, order in self._orders.items():
            if not eligibility.is_strided(x := given.get(key)) or x.ndim != len(order):
                return None
        kind = tuple(_kind(given[key]) for key in self._orders)
        if self._results.get(kind, len(self._results) < _MOST_KINDS or None) is None:
            return None
        given |= {key: in_order(given[key], order) for key, order in self._orders.items()}
        return kind, tuple(given.pop(at) for at in range(len(args))), given

    def is_known(self, kind: Any) -> bool:
        return kind in self._results

    def learn(self, kind: Any, given: Sequence[Any], eager: Callable[[], Any]) -> Any:
        """A copy cannot stand in for an argument that `forward` keeps or returns a view of."""
        tensors = list(filter(eligibility.is_strided, given))
        before = list(map(_holders, tensors))
        leaves = list(_leaves(result := eager()))
        self._results[kind] = None
        if all(map(eligibility.is_strided, leaves)) and before == list(map(_holders, tensors)):
            are_apart = len({x.untyped_storage() for x in leaves}) == len(set(leaves))
            if are_apart and None not in (orders := list(map(dense_order, leaves))):
                self._results[kind] = orders  # type: ignore[assignment]
        return result

    def lay_out(self, kind: Any, result: Any) -> Any:
        for x, order in zip(_leaves(result), self._results[kind] or (), strict=True):
            if (wanted := in_order(x, order)) is not x:
                x.data = wanted
        return result
