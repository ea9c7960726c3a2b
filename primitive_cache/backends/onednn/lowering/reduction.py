"""Sums, means and maxima.

oneDNN adds one term after another in float32, which drifts: ten million equal values come out 1%
off. So a long sum is a tree of short ones.
"""

from __future__ import annotations

from collections.abc import Sequence

from primitive_cache.backends.onednn.binding.constants import Alg, Arg
from primitive_cache.backends.onednn.binding.primitive_desc import PostOp, PrimitiveDesc
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir.descriptors import Reduce
from primitive_cache.ir.tensors import Dims, Tensor

#: The most terms for one accumulator. The error is then below 3e-5.
MOST_TERMS = 1024
_LONGEST_ROW = 4 * MOST_TERMS  # A row is added in vectors, of at least four accumulators.
_FOLDED_TERMS = 256


def reduce(p: Program, d: Reduce) -> None:
    if d.kind == "max":
        _along_rows(p, Alg.reduction_max, *p.rows(d.src, d.dst, d.axes))
    else:
        add_up(p, d.src, d.dst, is_mean=d.kind == "mean")


def add_up(p: Program, src: Tensor, dst: Tensor, is_mean: bool = False) -> None:
    """Sum or average over the axes on which `dst` has size 1."""
    axes = [axis for axis in src.order if src.shape[axis] > dst.shape[axis]]
    terms = src.size // dst.size
    if terms == 1:
        p.copy(src, dst)
        return
    are_rows = all(src.strides[axis] * src.shape[axis] <= terms for axis in axes)
    most = _LONGEST_ROW if are_rows else _FOLDED_TERMS  # Folding is faster than transposing.
    if terms <= most:
        algorithm = Alg.reduction_mean if is_mean else Alg.reduction_sum
        _along_rows(p, algorithm, *p.rows(src, dst, axes))
        return
    order = src.order
    tensor = p.source(src, order).like(_merged(src, axes), order)
    while tensor.size // dst.size > most:
        tensor = _fold(p, tensor, max(axes, key=tensor.shape.__getitem__), order)
    scale = [(Alg.eltwise_linear, 1 / terms, 0.0)] if is_mean else []
    _along_rows(p, Alg.reduction_sum, *p.rows(tensor, dst, axes), scale)


def _along_rows(
    p: Program, algorithm: Alg, src: Tensor, dst: Tensor, after: Sequence[PostOp] = ()
) -> None:
    args = algorithm, p.layout(src), p.layout(dst), 0.0, 0.0
    p.add(PrimitiveDesc(p.lib, "reduction", *args, post_ops=after), {Arg.SRC: src}, {Arg.DST: dst})


def _merged(tensor: Tensor, axes: Sequence[int]) -> Dims:
    """Return a shape in which the first of any `axes` that are neighbours in memory holds all."""
    shape, first = list(tensor.shape), None
    for axis in tensor.order:
        if axis not in axes:
            first = first if shape[axis] == 1 else None
        elif first is None:
            first = axis
        else:
            shape[first] *= shape[axis]
            shape[axis] = 1
    return tuple(shape)


def _fold(p: Program, src: Tensor, axis: int, order: Dims) -> Tensor:
    """Return a float32 tensor that is much shorter along `axis`, and has the same sums.

    Equal parts of the axis are added by a product with ones, which needs no transposing.
    """
    length, inner = src.shape[axis], src.strides[axis]
    outer = src.size // (length * inner)
    width = -(-length // _FOLDED_TERMS)
    parts, rest = divmod(length, width)
    dst = p.temporary(src.narrow(axis, 0, width + rest)._replace(dtype="float32"), order)
    ones = p.constant([[[1] * parts]], src.dtype)
    terms = src.view((outer, parts, width * inner), (length * inner, width * inner, 1))
    sums = dst.view((outer, 1, width * inner), ((width + rest) * inner, width * inner, 1))
    desc = PrimitiveDesc(p.lib, "matmul", p.layout(ones), p.layout(terms), None, p.layout(sums))
    p.add(desc, {Arg.SRC: ones, Arg.WEIGHTS: terms}, {Arg.DST: sums})
    if rest:
        p.copy(src.narrow(axis, length - rest, rest), dst.narrow(axis, width, rest))
    return dst
