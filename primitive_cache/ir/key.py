"""The key of an operator's call: all that changes the generated code, and never a pointer.

These are named tuples, which hash and compare as plain ones do. So the hit path builds plain
tuples, which is faster, and only a miss builds these.

Recordings store keys. An operator's name and the order of its options and operands must not change.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from primitive_cache.ir.tensors import Dims

CPU = "cpu"
#: Where a call runs: the thread count on the CPU, or another device's name, such as "cuda:0".
Place = int | str


class Operand(NamedTuple):
    """An array without its data. Strides count bytes."""

    shape: Dims
    strides: Dims
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, array: Any) -> Operand | None:
        return None if array is None else cls(array.shape, array.strides, array.dtype)


class Key(NamedTuple):
    operator: str
    #: As the caller gave them. The parameters of the operator's rule name them.
    options: tuple[Any, ...]
    place: Place
    operands: tuple[Operand | None, ...]
    out: Operand | None = None

    @property
    def device(self) -> str:
        return CPU if isinstance(self.place, int) else self.place


class Geometry(NamedTuple):
    """A convolution's arguments, as the caller gave them."""

    spatial: int
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    #: None for a plain convolution, and never for a transposed one.
    output_padding: Any = None


class ConvolutionOptions(NamedTuple):
    geometry: tuple[Any, ...]
    activation: Any = None
    #: Whether a layer owns the weights, and supplies them in the layout that the plan names.
    packed: bool = False
    #: Whether the result is row-major, and not channels-last.
    row_major: bool = False
    #: That of a layer's products, if it is lower than float32.
    precision: str | None = None


class LinearOptions(NamedTuple):
    activation: Any = None
    packed: bool = False
    precision: str | None = None


class RecurrenceOptions(NamedTuple):
    kind: str
    is_reversed: bool
