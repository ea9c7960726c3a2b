"""Pooling and resizing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.lowering import quirks
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir.descriptors import Blend, Pooling, Resample
from primitive_cache.ir.taps import Tap, keeps
from primitive_cache.ir.tensors import Tensor, channels_last

_POOLING = {
    "max": Alg.pooling_max,
    "avg": Alg.pooling_avg_include_padding,
    "avg_inside": Alg.pooling_avg_exclude_padding,
}
_RESAMPLING = {"nearest": Alg.resampling_nearest, "linear": Alg.resampling_linear}


def pooling(p: Program, d: Pooling) -> None:
    order = channels_last(d.src.ndim)
    src, dst = p.source(d.src, order), p.target(d.dst, order)
    kernel, stride, dilation, before, after = d.window
    choice = PrimitiveDesc(
        p.lib,
        "pooling_forward",
        Prop.forward_inference,
        _POOLING[d.kind],
        *(p.layout(src), p.layout(dst)),
        *(stride, kernel, tuple(n - 1 for n in dilation), before, after),
    )
    p.add(quirks.for_pooling(choice, d.window), {Arg.SRC: src}, {Arg.DST: dst})


def resample(p: Program, d: Resample) -> None:
    order = channels_last(d.src.ndim)
    src, dst = p.source(d.src, order), p.target(d.dst, order)
    args = _RESAMPLING[d.kind], None, p.layout(src), p.layout(dst)
    choice = PrimitiveDesc(p.lib, "resampling_forward", Prop.forward_inference, *args)
    p.add(choice, {Arg.SRC: src}, {Arg.DST: dst})


def blend(p: Program, d: Blend) -> None:
    tensor = d.src
    for axis, taps in enumerate(d.taps, start=2):
        if not keeps(taps, tensor.shape[axis]):
            tensor = _blend_axis(p, tensor, axis, taps)
    p.copy(tensor, d.dst)


def _blend_axis(p: Program, tensor: Tensor, axis: int, taps: Sequence[Tap]) -> Tensor:
    """With `axis` outermost, each tap is a row vector times a few whole rows of the input.

    One product with a matrix of all taps would be simpler, but its zeros would spread any
    infinity or NaN over the whole axis.
    """
    order = [axis, *(other for other in tensor.order if other != axis)]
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
        choice = PrimitiveDesc(
            p.lib, "matmul", p.layout(vector), p.layout(rows), None, p.layout(row)
        )
        sweep = [
            (places[tap.weights] * vector.nbytes, tap.start * row.nbytes, index * row.nbytes)
            for index, tap in group
        ]
        p.add(choice, {Arg.SRC: vector, Arg.WEIGHTS: rows}, {Arg.DST: row}, sweep)
    return dst
