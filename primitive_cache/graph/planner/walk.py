"""Plan a graph, one node at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.protocol import Supply
from primitive_cache.errors import InputError
from primitive_cache.graph import ops
from primitive_cache.graph.analysis import nan_checks
from primitive_cache.graph.ir import Graph, Node
from primitive_cache.graph.ops import OPERATIONS, VIEWS
from primitive_cache.graph.planner import borders
from primitive_cache.graph.planner.layouts import Layouts, Value
from primitive_cache.graph.planner.sizes import hint_of, rounded, varies
from primitive_cache.ir.tensors import Dims, Tensor

F = TypeVar("F", bound=Callable[..., Any])
#: Each takes the walk, a node's options and its operands' values, and returns the node's value.
PLANNERS: dict[str, Callable[..., Any]] = {}


def plans(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        PLANNERS.update(dict.fromkeys(names, function))
        return function

    return register


class Walk(Layouts):
    def __init__(self, graph: Graph, supply: Supply, bits: int) -> None:
        """Maps whose sides vary are rounded up to so many `bits`, unless that is 0."""
        super().__init__()
        self.graph, self.supply, self.bits = graph, supply, bits
        self.is_exact = not hint_of(bits)
        #: The elements of the largest map that is rounded up, and those of its true part.
        self.rounding = 1, 1
        #: The microseconds of a call's convolutions on buckets, and of creating each that differs.
        self.map_work, self.filters = 0.0, dict[Any, float]()
        #: The sizes that tell buckets apart, besides rounded sides. There are none without buckets.
        self.steady: list[int] = []
        #: The slots of the host's results that lie on each shelf.
        self._shelves: list[list[int]] = []
        self.inputs: list[Tensor | None] = []
        self.outputs: list[Tensor] = []
        #: What has been worked out for one node, and serves equal ones.
        self.known: dict[Any, Any] = {}
        #: For the slot of a map in a bucket: whose it is, and how its border is filled.
        self._borders: dict[int, tuple[Node, Dims | None, float]] = {}
        #: For each slot, the last node that reads a value in it, of the values so far.
        self._last_read: dict[int, int] = {}

    def plan(self, forms: Sequence[Tensor | None], sizes: Dims) -> None:
        nodes, values = self.graph.nodes, dict[Node | None, Any]({None: None})
        self.forms, checks, results = iter(forms), nan_checks.checks_of(self.graph), set[Node]()
        last_uses = {source: at for at, node in enumerate(nodes) for source in node.inputs}
        for node in reversed(nodes):
            if node.op == "output" or (node in results and node.op in VIEWS):
                results.add(node.inputs[0])
        for self._position, self.node in enumerate(nodes):
            node, operands = self.node, [values[source] for source in self.node.inputs]
            self.makes_result, operation = node in results, OPERATIONS[node.op]
            for at, operand in enumerate(operands):
                dtype = operand.tensor.dtype if isinstance(operand, Value) else None
                if dtype and dtype not in operation.operand(at).dtypes:
                    raise InputError(f"{node.op} takes no {dtype}")
            options = _resolved(node.options, sizes) if operation.names_sizes else node.options
            values[node] = given = PLANNERS[node.op](self, options, *operands)
            if node in checks and node.op != "weight" and given:
                self._enforce(checks[node], given)
            for value in given if operation.has_results else filter(None, [given]):
                slot = value.tensor.slot
                self._last_read[slot] = max(self._last_read.get(slot, 0), last_uses.get(node, 0))

    def in_bucket(self, value: Value, order: Sequence[int] | None = None) -> Value:
        """Round maps up, if their sides vary, so that nearby sizes share their primitives."""
        if value.extent or self.is_exact or not varies(value.shape[2:]):
            return value
        larger = self.enlarged(value, tuple(rounded(n, self.bits) for n in value.shape[2:]), order)
        if hint_of(larger.tensor.size) > hint_of(self.rounding[0]):
            self.rounding = larger.tensor.size, value.tensor.size
        self.steady.append(value.shape[0])
        self._borders[larger.tensor.slot] = self.node.inputs[0], None, 0.0
        return larger

    def fill_border(self, value: Value, depth: Dims | None, number: float = 0.0) -> None:
        """Fill what lies past the extent of the first operand, to some depth or else all of it."""
        if value.extent is None or (depth is not None and not any(depth)):
            return
        source, slot = self.node.inputs[0], value.tensor.slot
        if self._borders.get(slot) not in ((source, depth, number), (source, None, number)):
            self._borders[slot] = source, depth, number
            depth = depth or value.tensor.shape[2:]
            self.act(borders.fill, value.extent, depth, number, on=[value.maps])

    def shelve(self, slots: list[int]) -> int:
        """Return a shelf for results of the host's, whose earlier ones nothing reads any more."""
        for shelf, earlier in enumerate(self._shelves):
            if all(self._last_read[slot] <= self._position for slot in earlier):
                self._shelves[shelf] = slots
                return shelf
        self._shelves.append(slots)
        return len(self._shelves) - 1

    def is_spent(self, tensor: Tensor, *others: Tensor | None) -> bool:
        """Whether no later node reads an operand's memory, and none of the `others` lies in it."""
        is_shared = any(other and other.slot == tensor.slot for other in others)
        return self._last_read.get(tensor.slot, 0) <= self._position and not is_shared

    def may_overwrite(self, tensor: Tensor, *others: Tensor | None) -> bool:
        return not self.makes_result and self.has_room(tensor) and self.is_spent(tensor, *others)

    def _enforce(self, check: nan_checks.Check, value: Value) -> None:
        if value.extent is None:
            self.act(_enforce, check, on=[value.maps.unbroadcast()])
        else:
            self.act(borders.enforce, check, value.extent, on=[value.maps])


def _resolved(options: Any, sizes: Sequence[int]) -> Any:
    """Put a call's sizes in place of their names."""
    if isinstance(options, tuple):
        return tuple.__new__(type(options), [_resolved(option, sizes) for option in options])
    return sizes[int(options[1:])] if type(options) is str and options[:1] == "#" else options


def _enforce(check: nan_checks.Check, tensor: Tensor, addresses: Sequence[int], _: Any) -> None:
    nan_checks.enforce(check, array_at(addresses, tensor))


@plans("weight")
def _weight(a: Walk, o: ops.Weight) -> Value:
    return Value(a.weight(o.shape, o.dtype, nan_checks.checks_of(a.graph).get(a.node)))


@plans("input")
def _input(a: Walk, o: ops.Nothing) -> Value | None:
    if (form := next(a.forms)) is None:
        a.inputs.append(None)
        return None
    if any(stride < 0 for stride in form.strides):
        raise InputError("an input is reversed")
    a.inputs.append(given := a.take(form))
    return Value(given)


@plans("output")
def _output(a: Walk, o: ops.Axes, value: Value) -> None:
    if sorted(o.order) != list(range(value.tensor.ndim)):
        raise InputError(f"{o.order} is no order of {value.tensor.ndim} axes")
    a.makes_result = True
    tensor = value.cropped(a.laid_out(value, o.order)) if value.extent else a.plain(value, o.order)
    result = tensor.like(tensor.shape, o.order)
    if value.extent:
        a.move(tensor, result := a.take(result))
    elif not (tensor.is_dense(o.order) and a.give(tensor)):
        a.copy(tensor, result := a.take(result))
    a.outputs.append(result)
