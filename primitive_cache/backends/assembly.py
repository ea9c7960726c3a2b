"""Bring tensors into the layouts that kernels want, through scratch memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from primitive_cache.ir.descriptors import Copy, Fill
from primitive_cache.ir.dtypes import numpy_dtype
from primitive_cache.ir.tensors import CONSTANTS, SCRATCH, Tensor, dense_strides

ALIGNMENT = 64


class Assembly(ABC):
    """The part of a plan under construction that is the same on every backend."""

    def __init__(self) -> None:
        self.scratch_bytes = 0
        self.constants = bytearray()
        self._pending: list[tuple[Tensor, Tensor]] = []

    @abstractmethod
    def copy(self, src: Tensor, dst: Tensor) -> None:
        """Add a step that copies between any two layouts. `src` may be broadcast."""

    def reserve(self, nbytes: int) -> int:
        """Return the offset of a fresh piece of scratch memory."""
        offset = self.scratch_bytes
        self.scratch_bytes += nbytes + -nbytes % ALIGNMENT
        return offset

    def temporary(self, like: Tensor, order: Iterable[int] | None = None) -> Tensor:
        """Return a dense tensor in scratch memory."""
        offset = self.reserve(like.nbytes) // like.itemsize
        return Tensor(like.shape, dense_strides(like.shape, order), like.dtype, SCRATCH, offset)

    def constant(self, values: ArrayLike, dtype: str) -> Tensor:
        array = np.asarray(values, numpy_dtype(dtype))
        self.constants += bytes(-len(self.constants) % ALIGNMENT)
        offset = len(self.constants) // array.itemsize
        self.constants += array.tobytes()
        return Tensor(array.shape, dense_strides(array.shape), dtype, CONSTANTS, offset)

    def source(self, tensor: Tensor, order: Sequence[int] | None = None, dtype: str = "") -> Tensor:
        """Return `tensor` dense in `order` (by default, row-major), copying it only if need be."""
        if tensor.is_dense(order) and dtype in ("", tensor.dtype):
            return tensor.like(tensor.shape, order)
        dense = self.temporary(tensor._replace(dtype=dtype or tensor.dtype), order)
        self.copy(tensor, dense)
        return dense

    def target(self, tensor: Tensor, order: Sequence[int] | None = None, dtype: str = "") -> Tensor:
        """Return a dense tensor to write to, whose contents reach `tensor` at the end."""
        if tensor.is_dense(order) and dtype in ("", tensor.dtype):
            return tensor.like(tensor.shape, order)
        dense = self.temporary(tensor._replace(dtype=dtype or tensor.dtype), order)
        self._pending.append((dense, tensor))
        return dense

    def rows(
        self, src: Tensor, dst: Tensor, axes: Iterable[int], dtype: str = ""
    ) -> tuple[Tensor, Tensor]:
        """Return both as dense matrices whose rows run along `axes`: only that is fast."""
        axes = list(axes)
        order = [axis for axis in dst.order if axis not in axes] + axes
        count = src.size // prod(src.shape[axis] for axis in axes)
        return (
            self.source(src, order, dtype).like((count, src.size // count)),
            self.target(dst, order, dtype).like((count, dst.size // count)),
        )

    def factors(self, src: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return a linear operator's input as a dense matrix, and its weights."""
        rows, (outputs, inputs) = prod(src.shape[:-1]), weight.shape
        if inputs:
            return self.source(src).like((rows, inputs)), weight
        # A product over no elements would leave the result unwritten, so multiply zeros instead.
        zero = self.constant(0, src.dtype)
        return self.source(zero.broadcast((rows, 1))), self.source(zero.broadcast((outputs, 1)))

    def fill(self, tensor: Tensor, value: float) -> None:
        if tensor.size:
            self.copy(self.constant(value, tensor.dtype).broadcast(tensor.shape), tensor)

    def pad(self, src: Tensor, dst: Tensor, axis: int, before: int, value: float = 0) -> None:
        """Copy as much of `src` as fits into `dst`, from `before` on. The rest gets `value`."""
        inside = min(src.shape[axis], dst.shape[axis] - before)
        self.fill(dst.narrow(axis, 0, before), value)
        self.copy(src.narrow(axis, 0, inside), dst.narrow(axis, before, inside))
        self.fill(dst.narrow(axis, before + inside, dst.shape[axis] - before - inside), value)

    def deliver(self) -> None:
        """Add the copies that `target` promised."""
        while self._pending:
            self.copy(*self._pending.pop())


def fill(p: Assembly, d: Fill) -> None:
    p.fill(d.dst, d.value)


def copy(p: Assembly, d: Copy) -> None:
    for src, dst in d.pairs:
        p.copy(src, dst)
