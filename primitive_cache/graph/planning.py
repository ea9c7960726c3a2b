"""Turn a graph and the forms of its inputs into a schedule, one row at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import eq
from typing import Any

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.onednn.schedule import Frame
from primitive_cache.backends.protocol import Supply
from primitive_cache.dispatch.rules import OPERATORS, Output
from primitive_cache.errors import InputError
from primitive_cache.graph import bounds, buckets, groups, products, views
from primitive_cache.graph.assembly import Piece, in_slots, is_light_copy
from primitive_cache.graph.attention import attention
from primitive_cache.graph.buckets import Maps
from primitive_cache.graph.layouts import BLOCKED, Layouts, Value, Values
from primitive_cache.graph.nodes import VIEWS, last_uses, patches_of, rows_of, rows_with
from primitive_cache.graph.products import activation_of
from primitive_cache.graph.repeats import layers_of
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.activations import Activation
from primitive_cache.ir.tensors import Dims, Tensor, channels_last

_LEAST_IN_PLACE = 1 << 20  # Bytes. A smaller tensor adds little to the arena.


class Planner(Layouts):
    """With `maps`, the inputs' forms are a bucket's, and each call brings its `buckets.Sizes`."""

    def __init__(self, supply: Supply, is_exact: bool, maps: Maps | None = None) -> None:
        super().__init__(supply, is_exact)
        #: By the number of their row, in the order in which a call gives their addresses.
        self.ends: dict[int, Tensor] = {}
        self._maps = maps
        self._borders: dict[int, tuple[Dims, float]] = {}
        #: For each slot, the last row that reads a value in it, of the values so far.
        self._last_read: dict[int, int] = {}

    def plan(self, text: str, forms: Sequence[Tensor | None], sizes: Dims) -> None:
        self._rows, self._patches = rows_of(text), patches_of(text)
        self._checks = bounds.checks_of(text)
        self._forms, self._sizes, self._values = iter(forms), sizes, list[Any]()
        self._results = {self._rows[number].inputs[0] for number in rows_with(text, "output")}
        self._last_use = last_uses(text)
        layers = range(0) if self._maps else layers_of(text)
        self._layers = range(layers.start, layers.stop)
        for start in layers[:-1]:
            self._plan_until(start)
            if self._plan_layers(range(start, layers.stop, layers.step)):
                break
        self._plan_until(len(self._rows))

    def _plan_layers(self, starts: range) -> bool:
        """Plan the first. If its result has the form of its input, repeat it for the others."""
        src, since = self._values[-1], self.mark()
        form = src and (self.form_of(src.tensor), src.lanes)
        self._plan_until(starts[1])
        dst = self._values[-1]
        is_new = self.is_temporary(dst.tensor) and dst.tensor.slot >= since.slots
        is_alike = is_new and form == (self.form_of(dst.tensor), dst.lanes)
        if not is_alike or not self._is_spent(src.tensor):
            return False
        tensor = self.repeat(since, src.tensor, dst.tensor, len(starts) - 1)
        self._values += [None] * (starts.stop - starts[1])
        self._keep(starts.stop - 1, Value(tensor, dst.lanes))
        return True

    def _plan_until(self, end: int) -> None:
        values = self._values
        for self._number in range(len(values), end):
            self._row = row = self._rows[self._number]
            check = self._checks.get(self._number)
            operands: Values = [None if n is None else values[n] for n in row.inputs]
            value: Value | None = None
            if row.op == "weight":
                value = Value(self.weight(row.options[0], row.options[1], check))
            elif row.op == "input":
                value = self._input(next(self._forms))
            elif row.op == "output":
                self._output(*operands, *row.options)
            elif row.op in VIEWS:
                value = Value(self._view(self.plain(operands[0]), self._sizes))
            else:
                self._fill_border(operands[0])
                value = OPERATIONS[row.op](self, operands, *row.options)
            if value and check and row.op != "weight":
                self._enforce(check, value)
            values.append(None)
            if value:
                self._keep(self._number, value)

    def _enforce(self, check: bounds.Check, value: Value) -> None:
        if (extent := self._extent(self._number)) is None:
            self.act(partial(_enforce, check, value.maps.unbroadcast()), value.tensor)
        else:
            self.act(partial(buckets.enforce, check, value.maps, extent), value.tensor)

    def _keep(self, number: int, value: Value) -> None:
        self._values[number], slot = value, value.tensor.slot
        self._last_read[slot] = max(self._last_read.get(slot, 0), self._last_use.get(number, 0))

    def _extent(self, number: int | None) -> int | None:
        return self._maps.extent_of.get(number) if self._maps and number is not None else None

    def _require_alike(self, *numbers: int | None) -> None:
        if len({self._extent(number) is None for number in numbers}) > 1:
            raise InputError("a map meets one that cannot be rounded up alike")

    def _input(self, form: Tensor | None) -> Value | None:
        if form is None:
            return None
        if min(form.strides, default=0) < 0:
            raise InputError("an input is reversed")
        tensor = self.ends[self._number] = self.given(form)
        if self._extent(self._number) is not None:
            tensor = self.temporary(form, form.order)
            self.act(partial(buckets.take_in, self._number, tensor), tensor)
        return Value(tensor)

    def _output(self, value: Value, order: Dims) -> None:
        if sorted(order) != list(range(value.tensor.ndim)):
            raise InputError(f"{order} is no order of {value.tensor.ndim} axes")
        tensor = self.plain(value, order)
        result = tensor.like(tensor.shape, order)
        if self._extent(self._number) is not None:
            tensor, result = self.dense(tensor, order), self.given(result)
            self.act(partial(buckets.give_out, self._number, tensor), tensor)
        elif tensor.is_dense(order) and self.is_own(tensor):
            self.give(tensor)
        else:
            self.copy(tensor, result := self.given(result._replace(offset=0)))
        self.ends[self._number] = result

    def _view(self, tensor: Tensor, sizes: Dims) -> Tensor:
        op, _, named = self._row
        if (view := self.known.get(key := (op, named, tensor[:2]))) is None:
            options, start = views.resolved(named, sizes), Tensor(*tensor[:3])
            if op != "reshape":
                view = views.viewed(start, op, options)
            elif (view := views.reshaped(start, *options)) is None:
                return self.dense(tensor).like(*options)
            self.known[key] = view
        return Tensor(view.shape, view.strides, *tensor[2:4], tensor.offset + view.offset)

    def _fill_border(self, value: Value) -> None:
        window = self._maps and self._maps.windows.get(self._number)
        if not window or (source := self._row.inputs[0]) is None:
            return
        depth = value.tensor.shape[2:] if self._number in self._patches else window.after
        if not any(depth):
            return
        border = depth, -math.inf if self._row.op == "max_pool" else 0.0
        if self._borders.get(source) != border:
            self._borders[source] = border
            extent: Any = self._extent(source)
            self.act(partial(buckets.fill_border, value.maps, extent, *border), value.tensor)

    def by_rule(self, values: Values, *options: Any) -> Value:
        operator = OPERATORS[self._row.op]
        inputs = [self.regular(value, operator.broadcasts) for value in values]
        return Value(self.apply(operator.rule, inputs, *options))

    def by_rows(self, values: Values, *options: Any) -> Value:
        """Plan a normalization on dense rows, which tiles need."""
        return self.by_rule([Value(self.dense(self.plain(values[0]))), *values[1:]], *options)

    def group_norm(self, values: Values, *options: Any) -> Value:
        inputs: Any = list(map(self.regular, values))
        if not groups.is_suited(inputs[0]):
            return Value(self.apply(OPERATORS["group_norm"].rule, inputs, *options))
        output = Output(inputs[0].dtype, None, OneDnn.max_bytes)
        OPERATORS["group_norm"].rule(output, *in_slots(inputs), *options)  # It validates.
        is_in_place = inputs[0].shape[0] == 1 and self._may_overwrite(*inputs)
        return Value(groups.normalize(self, is_in_place, *inputs, *options))

    def unary(self, values: Values, *function: Any) -> Value:
        (value,) = values
        tensor = value.tensor if value.lanes else self.dense(value.tensor, value.tensor.order)
        activation = activation_of(*function)
        if not self._may_overwrite(tensor):
            return Value(self.apply(_unary, [tensor], activation), value.lanes)
        self.overwrite(tensor.like((tensor.size, 1)), partial(ds.Unary, function=activation))
        return Value(tensor, value.lanes)

    def _is_spent(self, tensor: Tensor, *others: Tensor | None) -> bool:
        """Whether no later row reads an operand's memory, and none of the `others` lies in it."""
        is_shared = any(other and other.slot == tensor.slot for other in others)
        return self._last_read.get(tensor.slot, 0) <= self._number and not is_shared

    def _may_overwrite(self, tensor: Tensor, *others: Tensor | None) -> bool:
        is_worth = tensor.nbytes >= _LEAST_IN_PLACE and self._number not in self._results
        return is_worth and self.is_temporary(tensor) and self._is_spent(tensor, *others)

    def binary(self, values: Values, kind: str) -> Value:
        left, right = values
        extents = [self._extent(source) for source in self._row.inputs]
        if extents != [None, None]:
            areas = [v.tensor.shape[-2:] for v in values]
            fits = prod(areas[extents.index(None)]) == 1 if None in extents else eq(*areas)
            if not fits or max(left.tensor.ndim, right.tensor.ndim) > 4:
                raise InputError("a map meets one that cannot be rounded up alike")
        if left.lanes == right.lanes > 0 and left.tensor.shape == right.tensor.shape:
            return Value(self.by_rule([Value(v.tensor) for v in values], kind).tensor, left.lanes)
        if not self.is_exact and self._number not in self._layers:
            values = [self._spread(left, right), self._spread(right, left)]
        return self.by_rule(values, kind)

    def _spread(self, value: Value, other: Value) -> Value:
        """Copy an operand to the whole batch, since a broadcast needs a primitive per length."""
        tensor, whole = value.tensor, other.tensor
        is_shared = tensor.ndim == whole.ndim > 2 and tensor.shape == (1, *whole.shape[1:])
        is_plain = whole.is_dense() and not (value.lanes or other.lanes or self.is_weight(tensor))
        if not (is_shared and is_plain) or whole.shape[0] == 1:
            return value
        spread = tensor.broadcast(whole.shape)
        return Value(self.dense(spread)) if is_light_copy(spread, whole) else value

    def cast(self, values: Values, dtype: str) -> Value:
        tensor = self.plain(values[0])
        self.copy(tensor, dst := self.temporary(tensor._replace(dtype=dtype), tensor.order))
        return Value(dst)

    def cat(self, values: Values, axis: int) -> Value:
        self._require_alike(*self._row.inputs)
        is_blocked = axis == 1 and all(value.lanes for value in values)
        parts = [value.split if is_blocked else self.plain(value) for value in values]
        output = Output(parts[0].dtype, None, OneDnn.max_bytes)
        d: Any = OPERATORS["cat"].rule(output, *parts, axis)
        whole = self.temporary(output.tensor, BLOCKED if is_blocked else output.tensor.order)
        start = 0
        for part, _ in d.pairs:
            self.copy(part, whole.narrow(axis, start, part.shape[axis]))
            start += part.shape[axis]
        if not is_blocked:
            return Value(whole)
        count, blocks, lanes, *area = whole.shape
        return Value(whole.like((count, blocks * lanes, *area)), lanes)

    def pool(self, values: Values, *options: Any) -> Value:
        (value,), extent = values, self._extent(self._row.inputs[0])
        is_padded_mean = extent is not None and buckets.is_global(self._row)
        area = value.tensor.shape[2:]
        if is_padded_mean:
            self._borders.clear()
            self.act(partial(buckets.fill_border, value.maps, extent, area, 0.0), value.tensor)  # type: ignore[arg-type]
        tensor = self.by_rule([Value(value.maps)], *options).tensor
        if is_padded_mean:
            factor = self.temporary(tensor.like((1,)))
            self.act(partial(buckets.write_growth, factor, extent, prod(area)), factor)  # type: ignore[arg-type]
            tensor = self.apply(OPERATORS["binary"].rule, [tensor, factor], "mul")
        if not value.lanes:
            return Value(tensor)
        tensor = self.dense(tensor, channels_last(4))
        tensor = tensor.like((*value.tensor.shape[:2], *tensor.shape[2:]))
        return Value(tensor, value.lanes if prod(tensor.shape[2:]) > 1 else 0)

    def linear(self, values: Values, activation: Any) -> Value:
        return products.linear(self, values, activation, self._number in self._results)

    def convolution(self, values: Values, geometry: Any, activation: Any) -> Value:
        x, *_, residual = values
        is_spent = False
        if residual:
            self._require_alike(self._number, self._row.inputs[3])
            is_spent = self._is_spent(residual.tensor, x.tensor)
        patch = self._patches.get(self._number)
        return products.convolution(self, values, geometry, activation, patch, is_spent)

    def pieces(self, d: ds.Descriptor) -> tuple[list[Piece], float]:
        if self._maps and isinstance(d, ds.Convolution):
            d = replace(d, asked=None)  # Tiles would only multiply a bucket's primitives.
        return super().pieces(d)


def _enforce(check: bounds.Check, tensor: Tensor, frame: Frame) -> None:
    bounds.enforce(check, array_at(frame.addresses, tensor))


def _unary(output: Output, src: Tensor, function: Activation) -> ds.Descriptor:
    return ds.Unary(output(src.shape, src.order), src, function)


#: Each takes the operands and the options. Those `by_rule` have the options of `ops/`.
OPERATIONS: dict[str, Callable[..., Value]] = {
    "linear": Planner.linear,
    "convolution": Planner.convolution,
    "attention": attention,
    "unary": Planner.unary,
    "binary": Planner.binary,
    "cast": Planner.cast,
    "cat": Planner.cat,
    "group_norm": Planner.group_norm,
    **dict.fromkeys(("max_pool", "avg_pool", "adaptive_avg_pool"), Planner.pool),
    **dict.fromkeys(("layer_norm", "rms_norm"), Planner.by_rows),
    **dict.fromkeys(("softmax", "batch_norm", "matmul", "reduce"), Planner.by_rule),
}
