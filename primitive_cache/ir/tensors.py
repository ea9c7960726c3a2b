"""The geometry of an array, without its data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from primitive_cache.ir.dtypes import DTYPES

Dims = tuple[int, ...]

#: Slots besides those of a call's inputs, counted from the end of a plan's list of addresses.
CONSTANTS, SCRATCH, OUTPUT = -3, -2, -1
#: A layer's operands are its input, weight, bias and residual.
WEIGHT_SLOT, BIAS_SLOT = 1, 2


def channels_last(ndim: int) -> Dims:
    """Return the axes of an (N, C, ...) array from outermost to innermost, with C last."""
    return (0, *range(2, ndim), 1)


_new = tuple.__new__  # Planning makes thousands of views, and a class's own `__new__` is Python.


def dense_strides(shape: Dims, order: Iterable[int] | None = None) -> Dims:
    """Return gapless strides, with the axes in `order` from outermost to innermost."""
    return _dense_strides(shape, None if order is None else tuple(order))


# A creation asks the same of its few tensors again and again.
@lru_cache(256)
def _dense_strides(shape: Dims, order: Dims | None) -> Dims:
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


@lru_cache(256)
def _order(shape: Dims, strides: Dims) -> Dims:
    long = [axis for axis, n in enumerate(shape) if n > 1]
    by_stride = iter(sorted(long, key=lambda axis: -strides[axis]))
    return tuple([next(by_stride) if n > 1 else axis for axis, n in enumerate(shape)])


@lru_cache(256)
def _is_regular(shape: Dims, strides: Dims) -> bool:
    reach = 1
    for axis in reversed(_order(shape, strides)):
        if shape[axis] > 1:
            if strides[axis] < reach:
                return 0 in shape
            reach = strides[axis] * shape[axis]
    return True


class Tensor(NamedTuple):
    """A strided view of one of a call's arrays, which `slot` numbers. Strides count elements."""

    shape: Dims
    strides: Dims
    dtype: str
    slot: int = 0
    offset: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if not self.size:
            return 0
        return 1 + sum((n - 1) * abs(s) for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> Dims:
        """The axes from outermost to innermost. Those of size 1 keep their place."""
        return _order(self.shape, self.strides)

    def order_from(self, axis: int) -> Dims:
        """Return `order`, but with `axis` outermost."""
        return (axis, *(other for other in self.order if other != axis))

    @property
    def is_regular(self) -> bool:
        """Whether every element has an address of its own, and strides run forward."""
        return _is_regular(self.shape, self.strides)

    def is_dense(self, order: Iterable[int] | None = None) -> bool:
        """Whether the elements lie without gaps in `order` (by default, row-major)."""
        wanted = dense_strides(self.shape, order)
        return wanted == self.strides or all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    def like(self, shape: Dims, order: Iterable[int] | None = None) -> Tensor:
        """Return a dense tensor of another shape, at the same place."""
        return _new(Tensor, (shape, dense_strides(shape, order), *self[2:]))

    def view(self, shape: Iterable[int], strides: Iterable[int]) -> Tensor:
        return _new(Tensor, (tuple(shape), tuple(strides), *self[2:]))

    def permute(self, axes: Sequence[int]) -> Tensor:
        return self.view(map(self.shape.__getitem__, axes), map(self.strides.__getitem__, axes))

    def swap(self, first: int, second: int) -> Tensor:
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(axes)

    def insert(self, axis: int, count: int = 1) -> Tensor:
        """Add axes of size 1 in front of `axis`."""
        ones = (1,) * count
        return self.view(
            self.shape[:axis] + ones + self.shape[axis:],
            self.strides[:axis] + ones + self.strides[axis:],
        )

    def split(self, axis: int, parts: int) -> Tensor:
        """Turn one axis into two, of which the outer has the size `parts`."""
        inner, stride = self.shape[axis] // parts, self.strides[axis]
        return self.view(
            (*self.shape[:axis], parts, inner, *self.shape[axis + 1 :]),
            (*self.strides[:axis], inner * stride, stride, *self.strides[axis + 1 :]),
        )

    def narrow(self, axis: int, start: int, length: int) -> Tensor:
        shape, strides, dtype, slot, offset = self
        shape = (*shape[:axis], length, *shape[axis + 1 :])
        return _new(Tensor, (shape, strides, dtype, slot, offset + start * strides[axis]))

    def step(self, axis: int, step: int) -> Tensor:
        """Keep every `step`-th position along `axis`."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = -(-shape[axis] // step), strides[axis] * step
        return self.view(shape, strides)

    def broadcast(self, shape: Dims) -> Tensor:
        padded = self.insert(0, len(shape) - self.ndim)
        pairs = zip(padded.shape, padded.strides, strict=True)
        return self.view(shape, (0 if n == 1 else stride for n, stride in pairs))

    def unbroadcast(self) -> Tensor:
        """Give size 1 to each axis along which one element repeats."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.view((n if stride else min(n, 1) for n, stride in pairs), self.strides)


def coalesce(*tensors: Tensor) -> list[Tensor]:
    """Give tensors of one shape the fewest axes, in the memory order of the first."""
    first = tensors[0]
    shape: list[int] = []
    columns: list[Dims] = []
    for axis in first.order:
        n, strides = first.shape[axis], tuple(t.strides[axis] for t in tensors)
        if n == 1:
            continue
        if columns and columns[-1] == tuple(s * n for s in strides):
            shape[-1] *= n
            columns[-1] = strides
        else:
            shape.append(n)
            columns.append(strides)
    if not shape:
        return [t.view((1,), (1,)) for t in tensors]
    return [t.view(shape, (c[i] for c in columns)) for i, t in enumerate(tensors)]
