"""Resizing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir.descriptors import Blend, Resample
from primitive_cache.ir.taps import Tap
from primitive_cache.ir.tensors import Tensor, channels_last

_RESAMPLING = {"nearest": Alg.resampling_nearest, "linear": Alg.resampling_linear}
# oneDNN locates the nearest input in float32, and on a much longer axis picks a neighbour.
_MOST_LOCATED = 1 << 20


def resample(p: Program, d: Resample) -> None:
    if d.kind == "nearest" and max(d.dst.shape[2:]) > _MOST_LOCATED:
        src, dst = d.src, d.dst
        for axis in reversed(range(2, src.ndim)):
            src, dst = src.insert(axis + 1), dst.split(axis, src.shape[axis])
        p.copy(src.broadcast(dst.shape), dst)
        return
    order = channels_last(d.src.ndim)
    src, dst = p.source(d.src, order), p.target(d.dst, order)
    args = _RESAMPLING[d.kind], None, p.layout(src), p.layout(dst)
    desc = PrimitiveDesc(p.lib, "resampling_forward", Prop.forward_inference, *args)
    p.add(desc, {Arg.SRC: src}, {Arg.DST: dst})


def blend(p: Program, d: Blend) -> None:
    tensor = d.src
    for axis, taps in d.passes:
        tensor = blend_axis(p, tensor, axis, taps)
    p.copy(tensor, d.dst)


def blend_axis(p: Program, tensor: Tensor, axis: int, taps: Sequence[Tap]) -> Tensor:
    """With `axis` outermost, each tap is a row vector times a few whole rows of the input.

    One product with a matrix of all taps would be simpler, but its zeros would spread any
    infinity or NaN over the whole axis.
    """
    order = tensor.order_from(axis)
    src = p.source(tensor, order, "float32")
    dst = p.temporary(src.narrow(axis, 0, len(taps)), order)
    width = src.size // src.shape[axis]
    by_length = defaultdict(list)
    for index, tap in enumerate(taps):
        by_length[len(tap.weights)].append((index, tap))
    for length, group in by_length.items():
        places = {
            w: place for place, w in enumerate(dict.fromkeys(tap.weights for _, tap in group))
        }
        vector = p.constant(list(places), "float32").like((1, length))
        rows, row = src.like((length, width)), dst.like((1, width))
        desc = PrimitiveDesc(p.lib, "matmul", p.layout(vector), p.layout(rows), None, p.layout(row))
        sweep = [
            (places[tap.weights] * vector.nbytes, tap.start * row.nbytes, index * row.nbytes)
            for index, tap in group
        ]
        p.add(desc, {Arg.SRC: vector, Arg.WEIGHTS: rows}, {Arg.DST: row}, sweep)
    return dst
