"""The values of a graph's nodes, and the copies that bring them into the layouts of kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.dispatch.rules import OPERATORS, Output
from primitive_cache.errors import InputError
from primitive_cache.graph.planner import binder, borders, rows
from primitive_cache.graph.planner.assembly import Assembly
from primitive_cache.graph.planner.binder import Binder, Call, Kernel
from primitive_cache.graph.planner.sizes import varies
from primitive_cache.ir.descriptors import Copy, Descriptor
from primitive_cache.ir.tensors import Dims, Tensor, channels_last

BLOCKED = 0, 1, 3, 4, 2
# From so many bytes on, the host's threads copy faster than NumPy.
_LARGE_COPY = 256 << 10
# A copy whose rows are shorter is slow without a reorder, which so many bytes repay.
_LONG_ROW, _LARGE_REORDER = 16, 4 << 20


class Value(NamedTuple):
    """What a node gives."""

    tensor: Tensor
    #: If not 0, this is a map whose channels lie in blocks of so many, whatever its strides say.
    lanes: int = 0
    #: If the tensor is a map that is rounded up to a bucket, its true sizes after the channels.
    extent: Dims | None = None

    @property
    def shape(self) -> Dims:
        return self.tensor.shape if self.extent is None else self.tensor.shape[:2] + self.extent

    def cropped(self, whole: Tensor) -> Tensor:
        """Return the true part of some layout of this value."""
        if self.extent is None:
            return whole
        return whole.view(whole.shape[: -len(self.extent)] + self.extent, whole.strides)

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


def described_copy(options: None, dst: Tensor, src: Tensor) -> Descriptor:
    return Copy(dst, ((src, dst),))


def _copy(src: Tensor, dst: Tensor, addresses: Sequence[int], call: Call) -> None:
    arrays = array_at(addresses, src), array_at(addresses, dst)
    if arrays[1].nbytes < _LARGE_COPY or min(src.strides) < 0:
        np.copyto(*arrays[::-1], "unsafe")
    else:
        call.host.compute("copy", (), *arrays)


def _copying(b: Binder, kernel: Kernel, r: rows.Rows, src: Tensor, dst: Tensor) -> list[Piece]:
    """Most copies are done before a primitive for them would be created."""
    has_rows = dst.shape[-1] >= _LONG_ROW and src.strides[-1] == dst.strides[-1] == 1
    if (
        b.is_exact
        or src.dtype != dst.dtype
        or not (has_rows or b.uses * dst.nbytes < _LARGE_REORDER)
    ):
        return kernel(b, r, src, dst)
    b.lose(costs.STEP)
    return [partial(_copy, src, dst)]


def _reordering(b: Binder, src: Tensor, dst: Tensor) -> list[Piece]:
    """The kernel for a copy of a bucket's maps, whose size will return."""
    return [b.exact(described_copy, None, (src, dst), is_shared=True)]


class Layouts(Assembly):
    def copy(self, src: Tensor, dst: Tensor, is_bucket: bool = False) -> None:
        if not src.unbroadcast().is_regular:
            self.move(src, dst)
        elif is_bucket:
            self.add(_reordering, on=[src, dst])
        else:
            kernel, r, tensors = rows.prepared(self, described_copy, None, [src, dst])
            self.add(_copying, kernel, r, on=tensors)

    def move(self, src: Tensor, dst: Tensor) -> None:
        """Add a copy whose sizes are no part of the schedule."""
        self.act(_copy, on=[src, dst])

    def dense(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """Return `tensor` without gaps in `order`, copying it only if need be."""
        if tensor.is_dense(order):
            return tensor.like(tensor.shape, order)
        self.copy(tensor, dense := self.temporary(tensor, order))
        return dense

    def whole(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """Return a value with strides. One in blocks is copied to `order`, or channels-last."""
        if not value.lanes:
            return value.tensor
        tensor = self.temporary(value.tensor, order or channels_last(4))
        self.copy(value.split, tensor.split(1, value.split.shape[1]), bool(value.extent))
        return tensor

    def plain(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """The same without what lies past its extent."""
        return value.cropped(self.whole(value, order))

    def laid_out(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """Return the whole of a value without gaps in `order`."""
        if not value.extent or (tensor := value.tensor).is_dense(order) or value.lanes:
            return self.dense(self.whole(value, order), order)
        self.copy(tensor, dense := self.temporary(tensor, order), is_bucket=True)
        return dense

    def put(self, value: Value, target: Value) -> None:
        """Copy a value to the corner of plain maps in a bucket, and clear the rest."""
        self.move(self.plain(value), target.cropped(whole := target.tensor))
        self.act(borders.fill, target.extent, whole.shape[2:], 0.0, on=[whole])

    def enlarged(self, value: Value, sides: Dims, order: Sequence[int] | None = None) -> Value:
        """Return maps in the bucket that has these sides. A copy is made in `order`."""
        if value.extent and value.tensor.shape[2:] == sides:
            return value
        order = order or (channels_last(4) if value.lanes else value.tensor.order)
        whole = self.temporary(value.tensor.like(value.shape[:2] + sides), order)
        self.put(value, larger := Value(whole, 0, value.shape[2:]))
        return larger

    def regular(self, value: Value | None, broadcasts: bool = False) -> Any:
        """Return a value as a tensor that a rule takes."""
        if value is None:
            return None
        tensor = self.plain(value)
        is_taken = (tensor.unbroadcast() if broadcasts else tensor).is_regular
        return tensor if is_taken else self.dense(tensor)

    def in_blocks(self, value: Value, lanes: int, is_copied: bool = False) -> Value:
        if value.lanes and not is_copied:
            return value
        blocked = Value(self.temporary(value.tensor), lanes, value.extent)
        src = value.split if value.lanes else value.tensor.split(1, blocked.split.shape[1])
        self.copy(src, blocked.split, bool(value.extent))
        return blocked

    def apply(self, name: str, options: Any, *tensors: Tensor | None) -> None:
        """Add a call of an operator that has no tiles. The last tensor gets the result."""
        if varies(tensors):
            self.add(binder.once_exact, (name, *options), on=tensors)
        else:
            self.add(binder.exactly, (name, *options), True, on=tensors)


def result_of(name: str, options: Any, *inputs: Any) -> Tensor:
    """Return the form of an operator's result. Its rule validates the call."""
    if any(t and t.dtype != inputs[0].dtype for t in inputs):
        raise InputError("the dtypes differ")
    output = Output(inputs[0].dtype, None, OneDnn.max_bytes)
    OPERATORS[name].rule(output, *binder.bare([*inputs, inputs[0]])[1:], *options)
    return output.tensor
