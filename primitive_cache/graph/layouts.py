"""The results of a graph's rows, and the layouts in which rules and kernels want them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.protocol import Supply
from primitive_cache.dispatch.rules import Output
from primitive_cache.errors import InputError
from primitive_cache.graph.assembly import (
    Assembly,
    in_slots,
)
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.tensors import Tensor, channels_last

BLOCKED = 0, 1, 3, 4, 2


class Value(NamedTuple):
    """With `lanes`, a map whose channels lie in blocks of so many. Its strides then say nothing."""

    tensor: Tensor
    lanes: int = 0

    @property
    def split(self) -> Tensor:
        """The map as (batch, blocks, lanes, height, width)."""
        count, channels, *area = self.tensor.shape
        return self.tensor.like((count, channels // self.lanes, self.lanes, *area), BLOCKED)

    @property
    def maps(self) -> Tensor:
        """The same memory as plain maps, for what treats each channel alike."""
        if not self.lanes:
            return self.tensor
        count, blocks, *rest = self.split.shape
        return self.tensor.like((count * blocks, *rest), channels_last(4))


Values = list[Any]


class Layouts(Assembly, Supply):
    def __init__(self, supply: Supply, is_exact: bool) -> None:
        super().__init__(supply, is_exact)
        #: What has been worked out for one row, and serves equal ones.
        self.known: dict[Any, Any] = {}

    def plain(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """Return a value with strides. One in blocks is copied to `order`, or channels-last."""
        if not value.lanes:
            return value.tensor
        tensor = self.temporary(value.tensor, order or channels_last(4))
        self.copy(value.split, tensor.split(1, value.split.shape[1]))
        return tensor

    def regular(self, value: Value | None, broadcasts: bool = False) -> Tensor | None:
        """Return a value as a tensor that a rule takes."""
        if value is None:
            return None
        tensor = self.plain(value)
        is_taken = (tensor.unbroadcast() if broadcasts else tensor).is_regular
        return tensor if is_taken else self.dense(tensor)

    def in_blocks(self, value: Value, lanes: int, is_copied: bool = False) -> Value:
        if value.lanes and not is_copied:
            return value
        blocked = Value(self.temporary(value.tensor), lanes)
        src = value.split if value.lanes else value.tensor.split(1, blocked.split.shape[1])
        self.copy(src, blocked.split)
        return blocked

    def apply(
        self,
        describe: Callable[..., ds.Descriptor],
        inputs: Sequence[Tensor | None],
        *options: Any,
    ) -> Tensor:
        """Add `describe(output, *inputs, *options)`, which is a rule, and return its result."""
        forms = in_slots(inputs)
        if (known := self.known.get(key := (describe, forms, options))) is None:
            output = Output(forms[0].dtype, None, OneDnn.max_bytes)
            d = describe(output, *forms, *options)
            if not output.tensor.size or any(t and t.dtype != forms[0].dtype for t in forms):
                raise InputError("a result is empty, or the dtypes differ")
            known = self.known[key] = output.tensor, *self.pieces(d)
        result, pieces, loss = known
        dst = self.like(result)
        self.run(pieces, inputs, dst)
        self.loss += loss
        return dst
