"""Linear layers in int8, with a scale for each row of the input and for each output's weights.

A few large values would take up a row's range. So rows and weights are both multiplied by a block
diagonal Hadamard matrix first, which spreads such values and leaves their products as they were
(Ashkboos et al., 2024). That needs no calibration, and no row depends on another.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache import forking
from primitive_cache.backends.assembly import ALIGNMENT
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.library import Library
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.binding.primitive_desc import (
    PostOp,
    PrimitiveDesc,
    post_op_operand,
)
from primitive_cache.backends.onednn.lowering import quirks
from primitive_cache.backends.onednn.lowering.matmul import TYPICAL_ROWS, usual_layout
from primitive_cache.backends.onednn.lowering.pointwise import eltwise
from primitive_cache.backends.onednn.plan import Buffer
from primitive_cache.backends.onednn.program import Kernel, Packed, Program, WeightLayout
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.descriptors import Epilogue, Linear, RoundedRows
from primitive_cache.ir.tensors import CONSTANTS, Dims, Tensor, channels_last, dense_strides

# A row's bytes are `_ZERO + _SPAN * value / width`, where its width is twice its largest magnitude.
_ZERO, _SPAN = 128.0, 254.0
_LARGEST, _TINY = float(np.finfo(np.float32).max), 1e-37
_ROUNDED_AT_ONCE = 1 << 18  # Weights. Their temporaries then stay in the CPU's caches.

#: A post-op, with its operand or its parameters.
_After = tuple[Alg, Tensor | Buffer] | tuple[Alg, float, float]


def _matrix(shape: Dims, dtype: str = "float32") -> Tensor:
    return Tensor(shape, dense_strides(shape), dtype)


def _as_rows(dense: Tensor) -> Tensor:
    return dense.like((dense.size // dense.shape[-1], dense.shape[-1]))


def _desc(p: Program, kind: str, *args: Any, after: list[_After]) -> PrimitiveDesc:
    chain: list[PostOp] = [(op[0], p.buffer(op[1]).layout) if len(op) == 2 else op for op in after]
    layouts = [p.layout(arg) if isinstance(arg, Tensor) else arg for arg in args]
    return PrimitiveDesc(p.lib, kind, *layouts, post_ops=chain)


def _operands(after: list[_After]) -> dict[int, Any]:
    return {post_op_operand(at): op[1] for at, op in enumerate(after) if len(op) == 2}


@functools.cache
def _hadamard(lib: Library) -> NDArray[np.float32]:
    """Without VNNI the weights are coarser, and a wider block makes up for that."""
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (4 if lib.has_vnni else 5))
    return np.asarray(signs / len(signs) ** 0.5, np.float32)


@functools.cache
def _packed_hadamard(lib: Library) -> tuple[MemoryDesc, NDArray[np.uint8]]:
    layout = usual_layout(lib, (matrix := _hadamard(lib)).shape, "float32")
    return layout, WeightLayout(lib, _matrix(matrix.shape), layout).pack(matrix).array.copy()


def rounded_forms(src: Tensor) -> tuple[Tensor, Tensor]:
    """Return the forms of the bytes and the widths that these rows become."""
    *rows, inputs = src.shape
    block = len(_hadamard(library.load()))
    return _matrix((*rows, inputs + -inputs % block), "uint8"), _matrix((*rows, 1))


def rounded_rows(p: Program, d: RoundedRows) -> None:
    """Write the rotated rows as unsigned bytes, and their widths.

    The clamp turns NaN and infinity into the largest numbers. Such a row's width is infinite and
    its bytes stand for 0, so all its results are NaN.
    """
    src, rounded, widths = map(_as_rows, (p.source(d.src), d.dst, d.widths))
    if src.shape != rounded.shape:
        p.pad(src, src := p.temporary(_matrix(rounded.shape)), 1, 0)
    rotated, highest = p.temporary(src), p.temporary(widths)

    def add(step: str, arguments: dict[Any, Any], *args: Any, after: list[_After]) -> None:
        """Layers whose inputs have one width share these primitives."""
        kernel = p.supply.part((step, src.shape), lambda: Kernel(_desc(p, *args, after=after)))
        p.add_shared(kernel, arguments | _operands(after))

    block = len(_hadamard(p.lib))
    left, result = (t.like((t.size // block, block)) for t in (src, rotated))
    # A matmul's GEMM would add up its last rows in another order.
    layout, matrix = _packed_hadamard(p.lib)
    right = Buffer(layout, CONSTANTS, p.constant(matrix, "uint8").offset)
    kind = "inner_product_forward", Prop.forward_inference
    clamp: list[_After] = [(Alg.eltwise_clip, -_LARGEST, _LARGEST)]
    arguments = {Arg.SRC: left, Arg.WEIGHTS: right, Arg.DST: result}
    add("rotation", arguments, *kind, left, layout, None, result, after=clamp)

    widening: list[_After] = [(Alg.eltwise_abs, 0.0, 0.0), (Alg.binary_max, highest)]
    widening.append((Alg.eltwise_linear, 2.0, _TINY))
    for extreme, dst, after in (
        (Alg.reduction_max, highest, []),
        (Alg.reduction_min, widths, widening),
    ):
        arguments = {Arg.SRC: rotated, Arg.DST: dst}
        add(extreme.name, arguments, "reduction", extreme, rotated, dst, 0.0, 0.0, after=after)

    scaling: list[_After] = [(Alg.eltwise_linear, _SPAN, _ZERO)]
    arguments = {Arg.SRC: rotated, Arg.SRC_1: widths, Arg.DST: rounded}
    add("rounding", arguments, "binary", Alg.binary_div, rotated, widths, rounded, after=scaling)


def linear(p: Program, d: Linear) -> None:
    src, widths = d.src, d.widths
    if widths is None:
        src, widths = map(p.temporary, rounded_forms(d.src))
        rounded_rows(p, RoundedRows(src, d.src, widths))
    src, widths, dst = map(_as_rows, (src, widths, p.target(d.dst)))
    bias, residual, activation = d.epilogue
    epilogue = Epilogue(bias and p.source(bias), residual and p.source(residual), activation)
    try:
        _by_matmul(p, d.weight, src, widths, epilogue, dst)
    except UnsupportedError:
        _by_convolution(p, d.weight, src, widths, epilogue, dst)


def _finishing(scales: Buffer, epilogue: Epilogue, dst: Tensor) -> list[_After]:
    """Return the post-ops that follow the rows' widths."""
    bias, residual, activation = epilogue
    addends = bias and bias.like(scales.layout.shape), residual and residual.like(dst.shape)
    sums: list[_After] = [(Alg.binary_add, addend) for addend in addends if addend]
    return [(Alg.binary_mul, scales), *sums, *([eltwise(activation)] if activation else [])]


def _matmul(p: Program, *args: Any, after: list[_After]) -> PrimitiveDesc:
    desc = _desc(p, "matmul", *args, after=after)
    if not desc.implementation.startswith("brg"):
        raise UnsupportedError("oneDNN has no fast matmul of bytes here")
    return desc


@functools.lru_cache(64)
def _matmul_layout(lib: Library, inputs: int, outputs: int) -> MemoryDesc:
    p, weight = Program(lib), _matrix((1, inputs, outputs), "int8")
    src, dst = _matrix((1, TYPICAL_ROWS, inputs), "uint8"), _matrix((1, TYPICAL_ROWS, outputs))
    return _matmul(p, src, p.any_layout(weight), None, dst, after=[]).memory_desc(Arg.WEIGHTS)


def _by_matmul(
    p: Program, weight: Tensor, src: Tensor, widths: Tensor, epilogue: Epilogue, dst: Tensor
) -> None:
    """A scale for each row is a fast post-op only with three axes, and in 3.13 not even then."""
    inputs, outputs = src.shape[1], dst.shape[1]
    left, column, result = (t.like((1, *t.shape)) for t in (src, widths, dst))
    form = _matrix((1, outputs, inputs), "int8").swap(1, 2)
    packing = _Rounded(p.lib, form, _matmul_layout(p.lib, inputs, outputs), weight.shape)
    shifts, scales = (packing.vector(weight, at, (1, 1, outputs)) for at in range(2))
    choose = functools.partial(_matmul, p, left, packing.layout, shifts.layout, result)
    after: list[_After] = [(Alg.binary_mul, column), *_finishing(scales, epilogue, result)]
    try:
        desc = choose(after=after)
    except UnsupportedError:
        desc = choose(after=(after := []))
    packed = p.packed(weight, packing.layout, packing)
    operands = {Arg.SRC: left, Arg.WEIGHTS: packed, Arg.BIAS: shifts, **_operands(after)}
    p.add(desc, operands, {Arg.DST: result})
    if not after:
        _finish(p, packing.vector(weight, 1, (1, outputs)), widths, epilogue, dst)


def _by_convolution(
    p: Program, weight: Tensor, src: Tensor, widths: Tensor, epilogue: Epilogue, dst: Tensor
) -> None:
    """With AVX2, only a 1x1 convolution is fast."""
    inputs, outputs = src.shape[1], dst.shape[1]
    signal, result = (t.like((1, *t.shape[::-1]), channels_last(3)) for t in (src, dst))
    form = _matrix((outputs, inputs, 1), "int8")
    kind = "convolution_forward", Prop.forward_inference, Alg.convolution_direct
    tensors = signal, p.any_layout(form), _matrix((outputs,)), result
    desc = quirks.without_leaks(_desc(p, *kind, *tensors, (1,), (0,), (0,), (0,), after=[]))
    packing = _Rounded(p.lib, form, desc.memory_desc(Arg.WEIGHTS), weight.shape)
    packed, shifts = (
        p.packed(weight, packing.layout, packing),
        packing.vector(weight, 0, (outputs,)),
    )
    p.add(desc, {Arg.SRC: signal, Arg.WEIGHTS: packed, Arg.BIAS: shifts}, {Arg.DST: result})
    _finish(p, packing.vector(weight, 1, (1, outputs)), widths, epilogue, dst)


def _finish(p: Program, scales: Buffer, widths: Tensor, epilogue: Epilogue, dst: Tensor) -> None:
    """Scale bare sums, and apply the epilogue, in a pass of their own."""
    after = _finishing(scales, epilogue, dst)
    desc = _desc(p, "binary", Alg.binary_mul, dst, widths, dst, after=after)
    p.add(desc, {Arg.SRC: dst, Arg.SRC_1: widths, **_operands(after)}, {Arg.DST: dst})


class _Rounded(WeightLayout):
    """Rotated weights as bytes. Two vectors follow: what undoes the rows' zero, and the scales."""

    def __init__(self, lib: Library, form: Tensor, layout: MemoryDesc, shape: Dims) -> None:
        super().__init__(lib, form, layout)
        start, pitch = (n + -n % ALIGNMENT for n in (layout.nbytes, 4 * shape[0]))
        self._starts, self.nbytes = (start, start + pitch), start + 2 * pitch
        self.name = f"int8{shape}{self.name}"

    def vector(self, weight: Tensor, position: int, shape: Dims) -> Buffer:
        layout = MemoryDesc.strided(self._lib, _matrix(shape))
        return Buffer(layout, weight.slot, self._starts[position])

    def _units(self, rotated: NDArray[Any]) -> Any:
        """Return what one step of each output's bytes stands for.

        Without VNNI, the products of two neighbours are added in 16 bits. So the sum of their
        weights must fit a byte too, once both are rounded.
        """
        units = np.abs(rotated).max(1) / 127
        if not self._lib.has_vnni:
            units = np.maximum(units, np.abs(rotated[:, ::2] + rotated[:, 1::2]).max(1) / 126)
        return np.maximum(units, _TINY)

    def pack(self, weight: NDArray[Any]) -> Packed:
        outputs, inputs = weight.shape
        rounded = np.empty((outputs, self.weight.size // outputs), np.int8)
        scales, step = np.empty(outputs, np.float32), max(_ROUNDED_AT_ONCE // inputs, 1)
        block = len(rotation := _hadamard(self._lib))
        for start in range(0, outputs, step):
            part = np.pad(weight[start : start + step], ((0, 0), (0, -inputs % block)))
            with np.errstate(all="ignore"), forking.native_code():  # BLAS has locks of its own.
                part = (part.reshape(-1, block) @ rotation).reshape(part.shape)
                units = self._units(part)
                part = np.rint(part / units[:, None])
            part[~np.isfinite(units)] = 0
            rounded[start : start + step], scales[start : start + step] = part, units / _SPAN
        packed = super().pack(rounded)
        for start, vector in zip(self._starts, (-_ZERO * rounded.sum(1), scales), strict=True):
            packed.array[start : start + 4 * outputs].view(np.float32)[:] = vector
        return packed
