"""Which operators and dimensions keep making new primitives, and what padding would do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from math import prod

import numpy as np

from primitive_cache.bench.simulation.distances import previous_uses, reuse_distances
from primitive_cache.bench.streams.log_line import LogLine, fields
from primitive_cache.bench.streams.stream import Floats, Stream, family
from primitive_cache.graph.ir import OPERATOR
from primitive_cache.ir.tensors import Dims
from primitive_cache.recordings import keys

ROWS = "rows (batch x length)"
_AXES = {
    2: (ROWS, ROWS),
    3: ("batch", "length", "length"),
    4: ("batch", "", "height", "width"),
    5: ("batch", "", "depth", "height", "width"),
}
_FIELDS = {"mb": "batch", "id": "depth", "ih": "height", "iw": "width"}
_DERIVED = ("od", "oh", "ow")
# Shapes churn if this share of the keys first appears after the stream's first tenth.
_LATE_SHARE = 0.2
_FEWEST_LAYERS = 8  # Layers that differ only in their sizes cannot be told apart.


@dataclass(frozen=True)
class Padding:
    """The effect of rounding dimensions up to four sizes per doubling: 8, 10, 12, 14, 16..."""

    dimensions: list[str]
    distinct: int
    #: The share of the advised capacity's creation time that goes, if the cache holds them all.
    creation_saved: float
    #: The share by which the kernels' work grows.
    extra_work: float


@dataclass(frozen=True)
class _Shape:
    family: str
    fixed: Hashable
    axes: tuple[tuple[str, int], ...]


def is_churning(stream: Stream) -> bool:
    firsts = np.flatnonzero(previous_uses(stream.ids) < 0)
    return len(firsts) >= 32 and bool(np.mean(firsts > len(stream) / 10) >= _LATE_SHARE)


def _labelled(shape: Dims) -> list[tuple[str, int]]:
    labels = _AXES.get(len(shape), ("",) * len(shape))
    if len(shape) == 4 and 1 in shape[2:]:  # A sequence that passes as an image.
        labels = ("batch", "", "length", "length")
    return list(zip(labels, shape, strict=True))


def _shape(name: str) -> _Shape | None:
    if (key := keys.decode(name)) and key.operator == OPERATOR:
        graph, _, *forms = key.options
        axes = [axis for form in forms if form for axis in _labelled(form[0])]
        return _Shape(key.operator, graph, tuple(axes))
    if key:
        axes = [axis for a in (*key.operands, key.out) if a for axis in _labelled(a.shape)]
        return _Shape(key.operator, key.options, tuple(axes))
    if (logged := LogLine.parse(name)) is None:
        return None
    # The implementation and the layouts follow from the shape, so they do not count as fixed.
    fixed = logged.propagation, logged.auxiliary, logged.attributes
    if shapes := logged.shapes():
        axes = [axis for shape in shapes for axis in _labelled(shape)]
        return _Shape(logged.kind, (fixed, logged.memory), tuple(axes))
    given = fields(logged.shape)
    labels = _FIELDS | ({"iw": "length"} if given.get("ih", 1) == 1 else {})
    labels |= {"mb": ROWS} if logged.kind == "inner_product" else {}
    axes = [(labels.get(f, ""), value) for f, value in given.items() if f not in _DERIVED]
    return _Shape(logged.kind, (fixed, tuple(given)), tuple(axes))


def layers(stream: Stream) -> int:
    """Count the primitives of one kind that differ in more than a size that may vary."""
    kinds: dict[str, set[Hashable]] = defaultdict(set)
    for shape in filter(None, map(_shape, stream.names[: stream.key_count])):
        if shape.family != "reorder":  # Each serves another primitive.
            kinds[shape.family].add((shape.fixed, *(n for label, n in shape.axes if not label)))
    return max([_FEWEST_LAYERS, *map(len, kinds.values())])


def _bucket(value: int) -> int:
    step = 1 << max(value.bit_length() - 3, 0)
    return value + -value % step


def _varies(values: Collection[int]) -> bool:
    """Tell an input's size from a channel count, of which a model has few, nearly all round."""
    return len(values) > 24 or sum(value % 8 > 0 for value in values) >= 5


def paddings(stream: Stream, capacity: int) -> list[Padding]:
    """Try each dimension that varies, and all together. The best comes first."""
    shapes = [_shape(name) for name in stream.names[: stream.key_count]]
    values = defaultdict(set)
    for known in filter(None, shapes):
        for index, (label, value) in enumerate(known.axes):
            values[known.family, len(known.axes), index, label].add(value)
    moving = {axis for axis, seen in values.items() if axis[3] and _varies(seen)}
    labels = sorted({axis[3] for axis in moving})

    before = float(stream.costs[reuse_distances(stream.ids) >= capacity].sum())
    work = (
        np.bincount(stream.ids)
        if stream.kernels is None or not stream.kernels.any()
        else stream.kernels
    )
    results = []
    for chosen in [[label] for label in labels] + [labels] * (len(labels) > 1):
        merged, growth = np.arange(len(work)), np.ones(len(work))
        numbers: dict[Hashable, int] = {}
        for key, shape in enumerate(shapes):
            if shape is not None:
                padded = tuple(
                    _bucket(value)
                    if label in chosen and (shape.family, len(shape.axes), index, label) in moving
                    else value
                    for index, (label, value) in enumerate(shape.axes)
                )
                merged[key] = numbers.setdefault((shape.family, shape.fixed, padded), key)
                # One dimension may show in several operands, and still grows the work only once.
                ratios = {
                    (*old, new) for old, new in zip(shape.axes, padded, strict=True) if old[1]
                }
                growth[key] = prod(new / old for _, old, new in ratios)
        firsts = previous_uses(merged[stream.ids]) < 0
        saved = 1 - float(stream.costs[firsts].sum()) / before if before else 0.0
        extra = float(np.average(growth, weights=work) - 1)
        results.append(Padding(chosen, int(firsts.sum()), saved, extra))
    return sorted(results, key=lambda padding: -padding.creation_saved)


def operators(stream: Stream, seconds: Floats) -> dict[str, float]:
    """Return each operator's share of `seconds`, which has an item per key. Largest first."""
    totals: dict[str, float] = defaultdict(float)
    for name, spent in zip(stream.names, seconds.tolist(), strict=False):
        if spent and (kind := family(name)[0]):
            totals[kind] += spent
    whole = sum(totals.values())
    return {
        kind: spent / whole for kind, spent in sorted(totals.items(), key=lambda item: -item[1])
    }
