"""Large layers with AVX2 alone, as inner products of the depth that suits its kernel.

On up to 80 rows, oneDNN 3.2 takes only as many rows at once as fit the first cache. That is two at
a depth of 3,072, for half the speed. And its inner product outruns its 1-d convolution by a fifth.
"""

from __future__ import annotations

import itertools
from math import prod

from primitive_cache.backends.onednn.binding.library import Library
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.lowering import matmul
from primitive_cache.backends.onednn.program import Program, WeightLayout
from primitive_cache.backends.protocol import Packing
from primitive_cache.ir.descriptors import Convolution, Epilogue, Linear
from primitive_cache.ir.tensors import Tensor, channels_last
from primitive_cache.ir.windows import reaches

_DEEPEST, _FEWEST_OUTPUTS = 2048, 128
_FILTER_OUTPUTS, _FILTER_INPUTS = 384, 256  # With fewer, copying the windows costs what it gains.
_WIDEST_FOR_GEMM = 256 * 256
_MOST_PADDING = 64  # It is copied in.
_ROWS, _MOST_ROUNDS = 256, 32  # The windows of so many rows are still in the caches when read.


def applies(lib: Library, weight: Tensor) -> bool:
    return weight.dtype == "float32" and lib.lanes == 8 and lib.version < (3, 4)


def takes_points(lib: Library, weight: Tensor) -> bool:
    """Whether an inner product for each point of Winograd's beats one GEMM for all."""
    return prod(weight.shape[:2]) > _WIDEST_FOR_GEMM and applies(lib, weight)


def _parts_of(lib: Library, d: Linear) -> int:
    """Return into how many equal shares of its inputs a layer is cut."""
    outputs, inputs = d.weight.shape
    if inputs <= _DEEPEST or outputs < _FEWEST_OUTPUTS or not (d.packed and applies(lib, d.weight)):
        return 1
    fewest = -(-inputs // _DEEPEST)
    return next((n for n in range(fewest, 2 * fewest + 1) if inputs % n == 0), 1)


def linear(p: Program, d: Linear) -> None:
    """Each part adds the sum so far. A layer of one part is lowered as on any CPU."""
    if (parts := _parts_of(p.lib, d)) == 1:
        matmul.linear(p, d)
        return
    outputs, inputs = d.weight.shape
    rows, products = d.dst.size // outputs, Products(p, Matrices(p.lib, d.weight, parts))
    dst = p.target(d.dst).like((rows, outputs))
    shares = p.source(p.source(d.src).like((rows, parts, inputs // parts)).swap(0, 1))
    bias, total, activation = d.epilogue
    bias, total = bias and p.source(bias), total and p.source(total).like(dst.shape)
    sums = [p.temporary(dst) for _ in range(min(parts - 1, 2))]
    for at in range(parts):
        src = shares.narrow(0, at, 1).like(shares.shape[1:])
        if at == parts - 1:
            products.add(src, dst, Epilogue(bias, total, activation), at)
        else:
            products.add(src, sums[at % 2], Epilogue(None, total), at)
            total = sums[at % 2]


def suits(lib: Library, d: Convolution) -> bool:
    if d.src.ndim != 3 or d.transposed or d.groups > 1 or not (d.packed and applies(lib, d.weight)):
        return False
    (outputs, inputs, taps), window = d.weight.shape, d.window
    # Windows with gaps between them would make a view of the batch that could overlap itself.
    has_gaps = window.stride > reaches(window) and d.dst.shape[2] > 1
    if has_gaps or max(window.before + window.after) > _MOST_PADDING:
        return False
    is_large = outputs >= _FILTER_OUTPUTS and _FILTER_INPUTS <= inputs < inputs * taps <= _DEEPEST
    return is_large and d.src.is_dense(channels_last(3)) and d.dst.is_dense(channels_last(3))


def convolution(p: Program, d: Convolution) -> None:
    """Copy each output's window to a row of a matrix. `d` has no padding."""
    (signals, outputs, length), (_, inputs, taps) = d.dst.shape, d.weight.shape
    (stride,), (dilation,) = d.window.stride, d.window.dilation
    bias, residual, activation = d.epilogue
    bias, dst = bias and p.source(bias), d.dst.like((signals * length, outputs))
    residual = residual and p.source(residual, channels_last(3)).like(dst.shape)
    most = max(_ROWS, signals * length // _MOST_ROUNDS)
    together = min(max(most // length, 1), signals)
    products = Products(p, Matrices(p.lib, d.weight, 1))
    room = p.temporary(d.src.like((together, min(most, length), taps, inputs)))
    joined = stride if dilation == 1 else 1  # Neighbouring taps that do not overlap move as one.
    for first, start in itertools.product(range(0, signals, together), range(0, length, most)):
        count, rows = min(together, signals - first), min(most, length - start)
        windows = room.like((count, rows, taps, inputs))
        for tap in range(0, taps, joined):
            part = windows.narrow(2, tap, min(joined, taps - tap))
            corner = d.src.narrow(0, first, count).narrow(2, start * stride + tap * dilation, 1)
            strides = d.src.shape[2] * inputs, stride * inputs, inputs, 1
            p.copy(corner.view(part.shape, strides), part)
        span = 0, first * length + start, count * rows
        src, added = (
            windows.like((count * rows, taps * inputs)),
            residual and residual.narrow(*span),
        )
        products.add(src, dst.narrow(*span), Epilogue(bias, added, activation))


class Products:
    """Adds inner products with a layer's weights. Equal ones share a primitive."""

    def __init__(self, p: Program, matrices: Matrices, packing: Packing | None = None) -> None:
        self._p, self._weights = p, p.packed(matrices.weight, matrices.layout, packing or matrices)
        self._known: dict[object, PrimitiveDesc] = {}

    def add(self, src: Tensor, dst: Tensor, epilogue: Epilogue, part: int = 0) -> None:
        p, layout, (bias, residual, activation) = self._p, self._weights.layout, epilogue
        if (key := (src.shape, bias, not residual, activation)) not in self._known:
            self._known[key] = matmul.inner_product(p, src, layout, dst, epilogue)
        weights = self._weights._replace(offset=part * layout.nbytes)
        matmul.add_product(p, self._known[key], src, weights, dst, epilogue)


class Matrices(WeightLayout):
    """One matrix for each share of the inputs. A filter's taps follow each other along a row."""

    def __init__(self, lib: Library, weight: Tensor, parts: int) -> None:
        shape = weight.shape[0], weight.size // weight.shape[0] // parts
        super().__init__(lib, weight, matmul.usual_layout(lib, shape, weight.dtype))
        self._count = parts
        self.name, self.nbytes = f"{weight.shape}{self.name}", parts * self.nbytes

    def _parts(self, p: Program, weight: Tensor) -> list[Tensor]:
        if weight.ndim == 3:
            outputs, inputs, taps = weight.shape
            weight = p.source(weight.swap(1, 2)).like((outputs, taps * inputs))
        width = weight.shape[1] // self._count
        return [weight.narrow(1, at * width, width) for at in range(self._count)]
