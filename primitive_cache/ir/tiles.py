"""Cut a call along its one varying size into tiles, whose sizes come from a short list.

A large tile starts at the first row, and a small one ends at the last. They may overlap, so nothing
is padded or copied, and nothing outside the arrays is touched.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from math import prod
from typing import Any, NamedTuple

from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.tensors import Tensor, channels_last, coalesce
from primitive_cache.ir.windows import Window, reaches, tighten

_OWN_TILE = 16  # Each size up to this has one.
_SHORTEST_TAIL, _TAIL_SHARE = 4, 32
# A batch of signals is run one by one, if each has this many multiplications.
_LEAST_PER_SIGNAL, _MOST_SIGNALS = 1 << 21, 256
_WIDEST_EDGE = 3  # More outputs than this in the padding get a tile of their own.


class Tile(NamedTuple):
    #: With the family, this is all that its descriptor depends on. It starts with its length.
    form: tuple[int, ...]
    #: The rows by which its input and its output are shifted.
    read: int
    written: int


class Cut(NamedTuple):
    #: All of the call but its size.
    family: Hashable
    size: int
    tiles: list[Tile]
    describe: Callable[[tuple[int, ...]], ds.Descriptor]
    #: One row of each tensor that moves with the input, and with the output.
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    #: The multiplications for a row of output, which are 0 without weights.
    products: int = 0


def round_down(size: int, bits: int) -> int:
    """Keep the leading `bits` of a size. There are `2 ** (bits - 1)` such sizes per doubling."""
    shift = max(size.bit_length() - bits, 0)
    return size >> shift << shift


def round_up(size: int, bits: int) -> int:
    shift = max(size.bit_length() - bits, 0)
    return -(-size >> shift) << shift


def _cover(size: int, bits: int = 3, edge: int = 0) -> list[tuple[int, int]]:
    """Return the start and length of each tile. The first of two stays out of the last `edge`."""
    if size <= _OWN_TILE + edge:
        return [(0, size)]
    head = round_down(size - edge, bits)
    if head == size:
        return [(0, size)]
    tail = min(round_up(max(size - head, head // _TAIL_SHARE, _SHORTEST_TAIL), bits - 1), size)
    return [(0, head), (size - tail, tail)]


def _by_rows(
    kind: type[ds.Descriptor],
    fixed: dict[str, Any],
    /,
    bits: int = 3,
    products: int = 0,
    **moving: Tensor,
) -> Cut:
    """Cut along the first axis of the `moving` fields, whose rows are independent."""
    size = moving["dst"].shape[0]
    rows = {name: t.view((1, *t.shape[1:]), t.strides) for name, t in moving.items()}

    def describe(form: tuple[int, ...]) -> ds.Descriptor:
        fields = dict(fixed)
        fields.update((name, row.narrow(0, 0, form[0])) for name, row in rows.items())
        if "residual" in fields:
            fields["epilogue"] = fields["epilogue"]._replace(residual=fields.pop("residual"))
        return kind(**fields)

    tiles = [Tile((length,), start, start) for start, length in _cover(size, bits)]
    family = kind, *fixed.items(), *rows.items()
    return Cut(family, size, tiles, describe, (), tuple(rows.values()), products)


def _matrices(columns: int, order: Any = None, **given: Tensor | None) -> dict[str, Tensor] | None:
    """Return the tensors as matrices, if all are dense in `order`."""
    present = {name: tensor for name, tensor in given.items() if tensor is not None}
    if not all(tensor.is_dense(order) for tensor in present.values()):
        return None
    return {name: t.view((t.size // columns, columns), (columns, 1)) for name, t in present.items()}


def _unary(d: ds.Unary) -> Cut | None:
    dst, src = coalesce(d.dst, d.src)
    if dst.strides != (1,) or src.strides != (1,):
        return None
    return _by_rows(ds.Unary, {"function": d.function}, dst=dst, src=src)


def _binary(d: ds.Binary) -> Cut | None:
    dst, left, right = coalesce(d.dst, *(t.broadcast(d.dst.shape) for t in (d.left, d.right)))
    operands = {"left": left.unbroadcast(), "right": right.unbroadcast()}
    if not all(tensor.is_dense() for tensor in (dst, *operands.values())):
        return None
    moving = {name: t for name, t in operands.items() if t.shape[0] == dst.shape[0]}
    fixed = {name: t for name, t in operands.items() if name not in moving}
    return _by_rows(ds.Binary, {"kind": d.kind, **fixed}, 3, 0, dst=dst, **moving)


def _linear(d: ds.Linear) -> Cut | None:
    outputs, inputs = d.weight.shape
    src = inputs and _matrices(inputs, src=d.src)
    dst = _matrices(outputs, dst=d.dst, residual=d.epilogue.residual)
    if not src or not dst:
        return None
    fixed = {"weight": d.weight, "epilogue": d.epilogue._replace(residual=None), "packed": d.packed}
    return _by_rows(ds.Linear, fixed, 3, d.weight.size, **src, **dst)


def _softmax(d: ds.Softmax) -> Cut | None:
    order = [*(axis for axis in d.dst.order if axis != d.axis), d.axis]
    moving = _matrices(d.dst.shape[d.axis], order, dst=d.dst, src=d.src)
    return _by_rows(ds.Softmax, {"axis": 1, "log": d.log}, 3, 0, **moving) if moving else None


def _row_norm(d: ds.LayerNorm | ds.RmsNorm) -> Cut | None:
    columns = prod(d.dst.shape[-d.axes :])
    names = ("weight", "bias") if isinstance(d, ds.LayerNorm) else ("weight",)
    vectors = {name: getattr(d, name) for name in names}
    moving = _matrices(columns, dst=d.dst, src=d.src)
    if not moving or not all(t is None or t.is_dense() for t in vectors.values()):
        return None
    fixed = {"axes": 1, "eps": d.eps} | {k: t and t.like((columns,)) for k, t in vectors.items()}
    bits = 3 if isinstance(d, ds.LayerNorm) else 2  # The other takes three primitives a tile.
    return _by_rows(type(d), fixed, bits, 0, **moving)


def _batch_norm(d: ds.BatchNorm) -> Cut | None:
    moving = _matrices(d.dst.shape[1], channels_last(d.dst.ndim), dst=d.dst, src=d.src)
    fixed = {name: value for name, value in vars(d).items() if name not in ("dst", "src")}
    return _by_rows(ds.BatchNorm, fixed, 3, 0, **moving) if moving else None


def _convolution(d: ds.Convolution) -> Cut | None:
    order, window = channels_last(d.src.ndim), d.window
    src = _matrices(d.src.shape[1], order, src=d.src)
    dst = _matrices(d.dst.shape[1], order, dst=d.dst, residual=d.epilogue.residual)
    if not src or not dst or not d.weight.is_dense(d.weight.order):
        return None
    weight, signals = d.weight, d.src.shape[0]
    inputs, outputs = src["src"].shape[0], dst["dst"].shape[0]
    is_pointwise = prod(window.kernel + window.stride) == 1 and inputs == outputs
    if is_pointwise and not any(window.before + window.after):
        window, signals = Window((1,), (1,), (1,), (0,), (0,)), 1
        weight = weight.view((*weight.shape[:2], 1), (*weight.strides[:2], 1))
    elif len(window.kernel) > 1:
        return None
    inputs, outputs = inputs // signals, outputs // signals
    products = weight.size // (window.stride[0] if d.transposed else 1)
    if signals > 1 and (signals > _MOST_SIGNALS or products * outputs < _LEAST_PER_SIGNAL):
        return None
    rows = {name: t.narrow(0, 0, 1) for name, t in (src | dst).items()}
    bare = d.epilogue._replace(residual=None)

    def describe(form: tuple[int, ...]) -> ds.Descriptor:
        written, read, before = form
        maps = {
            name: t.like((1, t.shape[1], read if name == "src" else written), channels_last(3))
            for name, t in rows.items()
        }
        sizes = ((written,), (read,)) if d.transposed else ((read,), (written,))
        own = tighten(window._replace(before=(before,)), *sizes)
        epilogue = bare._replace(residual=maps.pop("residual", None))
        return ds.Convolution(
            maps["dst"], maps["src"], weight, own, d.groups, epilogue, d.transposed, True
        )

    one = (_scattering if d.transposed else _gathering)(window, inputs, outputs)
    tiles = [
        Tile(form, read + at * inputs, written + at * outputs)
        for at in range(signals)
        for form, read, written in one
    ]
    family = ds.Convolution, weight, window[:4], d.groups, bare, d.transposed, *rows.items()
    reads, writes = (rows["src"],), tuple(rows[name] for name in dst)
    return Cut(family, outputs * signals, tiles, describe, reads, writes, products) if one else None


def _gathering(window: Window, inputs: int, outputs: int) -> list[Tile]:
    """Return the tiles of a convolution. Each reads a halo, and only the ends are padded."""
    (stride,), (before,), (reach,) = window.stride, window.before, reaches(window)
    left, right = -(-before // stride), -(-window.after[0] // stride)
    if left + right > outputs or before >= reach:
        return []
    if max(left, right) <= _WIDEST_EDGE:
        spans = _cover(outputs, edge=right)
    else:
        inner = [(left + start, length) for start, length in _cover(outputs - left - right)]
        spans = [span for span in ((0, left), *inner, (outputs - right, right)) if span[1]]
    tiles = []
    for start, length in spans:
        first, end = start * stride - before, (start + length - 1) * stride + reach - before
        read = max(first, 0)
        tiles.append(Tile((length, min(end, inputs) - read, read - first), read, start))
    return tiles


def _scattering(window: Window, inputs: int, outputs: int) -> list[Tile]:
    """Return the tiles of a transposed one. Each starts at a multiple of the stride.

    There are fewer sizes, since a tile's epilogue takes primitives of its own.
    """
    (stride,), (before,), (reach,) = window.stride, window.before, reaches(window)
    steps, tiles = outputs // stride, []
    for step, count in (
        _cover(steps, 2, edge=max(steps - inputs - -before // stride, 0)) if steps else ()
    ):
        start = step * stride
        end = outputs if step + count == steps else start + count * stride
        earliest = -(-(start + before - reach + 1) // stride)
        read = max(min(earliest, (start + before) // stride, inputs - 1), 0)
        stop = min((end - 1 + before) // stride + 1, inputs)
        tiles.append(Tile((end - start, stop - read, start + before - read * stride), read, start))
    return tiles


_CUTS: dict[type, Callable[[Any], Cut | None]] = {
    ds.Unary: _unary,
    ds.Binary: _binary,
    ds.Linear: _linear,
    ds.Convolution: _convolution,
    ds.Softmax: _softmax,
    ds.LayerNorm: _row_norm,
    ds.RmsNorm: _row_norm,
    ds.BatchNorm: _batch_norm,
}


def cut(descriptor: ds.Descriptor) -> Cut | None:
    """Return None for an operator or a layout that has no tiles."""
    function = _CUTS.get(type(descriptor))
    return function(descriptor) if function else None
