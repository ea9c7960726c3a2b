"""Resizing of feature maps, axis by axis."""

from __future__ import annotations

from primitive_cache.backends.cuda.program import Program, packets
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.taps import Taps
from primitive_cache.ir.tensors import Tensor
from primitive_cache.ir.windows import shrinking_first

_Tables = tuple[Tensor, Tensor] | tuple[None, None]


def _tables(p: Program, taps: Taps) -> _Tables:
    weights: list[float] = []
    places: dict[tuple[float, ...], int] = {}
    for tap in taps:
        if places.setdefault(tap.weights, len(weights)) == len(weights):
            weights += tap.weights
    runs = [(tap.start, len(tap.weights), places[tap.weights]) for tap in taps]
    return p.constant(runs, "int32"), p.constant(weights, "float32")


def _resize(p: Program, mode: str, src: Tensor, dst: Tensor, passes: dict[int, _Tables]) -> None:
    if not passes:
        p.copy(src, dst)
        return
    order, last = dst.order, list(passes)[-1]
    src = p.source(src, order)
    for axis, tables in passes.items():
        length, count, inner = src.shape[axis], dst.shape[axis], src.strides[axis]
        resized = (
            p.target(dst, order) if axis == last else p.temporary(src.narrow(axis, 0, count), order)
        )
        total = resized.size // inner * packets(inner, resized)
        p.launch("blend", total, (resized, src, *tables), (total, length, count, inner), MODE=mode)
        src = resized


def blend(p: Program, d: ds.Blend) -> None:
    _resize(p, "TABLE", d.src, d.dst, {axis: _tables(p, taps) for axis, taps in d.passes})


def resample(p: Program, d: ds.Resample) -> None:
    """The kernel finds its own taps, so an axis of any length needs no table."""
    axes = [a for a in shrinking_first(d.src, d.dst) if d.src.shape[a] != d.dst.shape[a]]
    if any(d.src.shape[axis] * d.dst.shape[axis] >= 2**62 for axis in axes):
        raise UnsupportedError("an axis's old and new size must have a product below 2^62")
    _resize(p, d.kind.upper(), d.src, d.dst, dict.fromkeys(axes, (None, None)))
