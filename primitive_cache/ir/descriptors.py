"""What to compute: one frozen class per operator family, which every backend reads.

A descriptor is already valid. Its tensors are regular (see `Tensor.is_regular`), share one
dtype but for a mask, and `dst` has at least one element.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from primitive_cache.ir.activations import Activation
from primitive_cache.ir.taps import Tap, keeps
from primitive_cache.ir.tensors import Dims, Tensor
from primitive_cache.ir.windows import Window, shrinking_first


class Epilogue(NamedTuple):
    """What follows a product: `activation(product + bias + residual)`."""

    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation | None = None


@dataclass(frozen=True)
class Descriptor:
    dst: Tensor


@dataclass(frozen=True)
class Fill(Descriptor):
    """The result of summing or averaging no elements."""

    value: float


@dataclass(frozen=True)
class Copy(Descriptor):
    """Copy each pair's first tensor to its second, which is a view of `dst`."""

    pairs: tuple[tuple[Tensor, Tensor], ...]


@dataclass(frozen=True)
class Unary(Descriptor):
    src: Tensor
    function: Activation


@dataclass(frozen=True)
class Binary(Descriptor):
    """Both operands broadcast to `dst`."""

    kind: str
    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class Convolution(Descriptor):
    """With `packed`, a layer owns the weights and supplies them in the layout that the plan names.

    A transposed convolution is also the gradient of the plain one with respect to its input. Its
    `window` is that of the plain one, which maps `dst` to `src`.
    """

    src: Tensor
    weight: Tensor
    window: Window
    groups: int
    epilogue: Epilogue
    transposed: bool = False
    packed: bool = False
    #: The window before it was tightened to these sizes, if the call may come with others.
    asked: Window | None = None
    #: That of its products, if it is lower than the tensors' float32. The weights are then packed.
    precision: str | None = None


@dataclass(frozen=True)
class BlockedConvolution(Descriptor):
    """A plain 2-d convolution whose result lies in blocks of `lanes` channels, innermost.

    So does its source, unless that has fewer channels and is row-major. The residual, if there is
    one, is what `dst` holds beforehand.
    """

    plain: Convolution
    lanes: int


@dataclass(frozen=True)
class ToPoints(Descriptor):
    """The first step of `winograd`: from channels-last maps to (down, across, patches, channels).

    `patch` counts a patch's outputs, and `counts` the patches. What they cover outside the maps is
    0, of which `before` lies above and to the left.
    """

    src: Tensor
    patch: Dims
    counts: Dims
    before: Dims


@dataclass(frozen=True)
class PointProducts(Descriptor):
    """Its second step. `weight` stands for the 3x3 filter, which is supplied packed."""

    src: Tensor
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class FromPoints(Descriptor):
    """Its last step. With `is_added`, `dst` holds a residual beforehand."""

    src: Tensor
    is_added: bool
    activation: Activation | None


@dataclass(frozen=True)
class WeightGradient(Descriptor):
    """The gradient of a convolution with respect to its weights."""

    src: Tensor
    grad_output: Tensor
    window: Window
    groups: int


@dataclass(frozen=True)
class Linear(Descriptor):
    src: Tensor
    weight: Tensor
    epilogue: Epilogue
    packed: bool = False
    precision: str | None = None
    #: Those of `RoundedRows`, if that has made `src`.
    widths: Tensor | None = None


@dataclass(frozen=True)
class RoundedRows(Descriptor):
    """Rows as the bytes that int8 layers multiply. It also writes each row's range to `widths`."""

    src: Tensor
    widths: Tensor


@dataclass(frozen=True)
class Matmul(Descriptor):
    """All three tensors have one rank, at least 2. Batch axes broadcast."""

    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class Attention(Descriptor):
    """`softmax(query @ key.T * scale + mask) @ value`. A row that sees no key gives zeros.

    All tensors have the batch axes of `dst`, at least one, and may have strides of 0. A boolean
    mask says which keys count. With `is_causal` there is none, and row `i` sees keys 0 to `i`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float
    is_causal: bool


@dataclass(frozen=True)
class Recurrence(Descriptor):
    """One direction of a layer of the `kind` "lstm" or "gru", on (length, batch, features).

    `weight` has PyTorch's two matrices and two biases side by side, and is supplied packed.
    `states` is (hidden and any cell, batch, features). The last states replace the first.
    """

    src: Tensor
    weight: Tensor
    states: Tensor
    kind: str
    is_reversed: bool


@dataclass(frozen=True)
class RecurrentSteps(Descriptor):
    """A few steps of that, forwards, on dense tensors. It writes the last states to `after`."""

    src: Tensor
    weight: Tensor
    before: Tensor
    after: Tensor
    kind: str


@dataclass(frozen=True)
class Softmax(Descriptor):
    src: Tensor
    axis: int
    log: bool


@dataclass(frozen=True)
class LayerNorm(Descriptor):
    """Normalize over the last `axes` axes."""

    src: Tensor
    axes: int
    weight: Tensor | None
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class RmsNorm(Descriptor):
    """Divide by the root mean square over the last `axes` axes."""

    src: Tensor
    axes: int
    weight: Tensor | None
    eps: float


@dataclass(frozen=True)
class GroupNorm(Descriptor):
    """The maps are (batch, groups, channels of a group, ...). The vectors broadcast to that."""

    src: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Moments(Descriptor):
    """The mean of each column of a matrix, and under it the variance. Only graphs have this."""

    src: Tensor


@dataclass(frozen=True)
class BatchNorm(Descriptor):
    src: Tensor
    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Pooling(Descriptor):
    """`kind` is "max", "avg" (padding counts as zeros) or "avg_inside" (it does not count).

    Padding after the input counts only as far as that before it reaches, as under PyTorch's
    `ceil_mode`. A `divisor` replaces the count of an "avg".
    """

    kind: str
    src: Tensor
    window: Window
    divisor: int | None = None


@dataclass(frozen=True)
class AdaptivePooling(Descriptor):
    """Average over the `windows.boxes` that take each spatial axis of `src` to that of `dst`."""

    src: Tensor


@dataclass(frozen=True)
class Resample(Descriptor):
    """Resize with pixel centres aligned. `kind` is "nearest" or "linear"."""

    kind: str
    src: Tensor


@dataclass(frozen=True)
class Blend(Descriptor):
    """Any separable resizing: for each spatial axis, one tap per output position."""

    src: Tensor
    taps: tuple[tuple[Tap, ...], ...]

    @property
    def passes(self) -> list[tuple[int, tuple[Tap, ...]]]:
        """The axes that change, with their taps, in the order of `shrinking_first`."""
        along = ((axis, self.taps[axis - 2]) for axis in shrinking_first(self.src, self.dst))
        return [(axis, taps) for axis, taps in along if not keeps(taps, self.src.shape[axis])]


@dataclass(frozen=True)
class Reduce(Descriptor):
    """`dst` has the rank of `src`, and size 1 on the reduced axes."""

    kind: str
    src: Tensor

    @property
    def axes(self) -> list[int]:
        return [axis for axis in self.src.order if self.src.shape[axis] > self.dst.shape[axis]]
