"""Cut a call along its one varying size into tiles, whose sizes come from a short list.

A large tile starts at the first row, and a small one ends at the last. They may overlap, so nothing
is padded or copied, and nothing outside the arrays is touched.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple

from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.precision import SPEEDS
from primitive_cache.ir.tensors import Dims, Tensor, channels_last, coalesce
from primitive_cache.ir.windows import WIDEST_EDGE, Window, reaches, tighten

OWN_TILE = 16  # Each size up to this has one.
COARSE_BITS, _SMALL_SIDE = 3, 128
_SHORTEST_TAIL, _TAIL_SHARE = 4, 32
# A batch of signals is run one by one, if each has this many multiplications. In a plan, where a
# step costs less, so is one of a few.
_LEAST_PER_SIGNAL, _MOST_SIGNALS, _FEW_SIGNALS = 1 << 21, 256, 4

#: A tile's form, and the rows by which its input and its output are shifted. With the family, the
#: form is all that its descriptor depends on. It starts with the tile's length.
Tile = tuple[Dims, int, int]
Cover = Callable[[int], list[tuple[int, int]]]


class Family(NamedTuple):
    """All of a call but the sizes of its free axes."""

    #: Equal for calls that can share tiles. A text keeps its hash.
    name: str
    #: The tensors that move are dense in this order of axes, of which the first few are free.
    order: Dims
    free: int
    #: From the input's free sizes to the result's, and the tiles. There may be none.
    #: A convolution also takes a function in place of its own way to cover a length.
    cut: Callable[..., tuple[Dims, list[Tile]]]
    describe: Callable[[Dims], ds.Descriptor]
    #: One row of each tensor that moves with the input, and with the output.
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    #: The multiplications for a row of output, which are 0 without weights.
    products: int = 0

    def sizes(self, d: ds.Descriptor) -> Dims:
        """Return the free sizes of a member's input."""
        shape = (d.src if isinstance(d, ds.Convolution) else d.dst).shape
        return tuple([shape[axis] for axis in self.order[: self.free]])


def round_down(size: int, bits: int) -> int:
    """Keep the leading `bits` of a size. There are `2 ** (bits - 1)` such sizes per doubling."""
    shift = max(size.bit_length() - bits, 0)
    return size >> shift << shift


def round_up(size: int, bits: int) -> int:
    shift = max(size.bit_length() - bits, 0)
    return -(-size >> shift) << shift


def round_side(side: int, bits: int) -> int:
    """Small maps of a light model lose less to a coarse bucket than to a fine one's creation."""
    return round_up(side, bits - (bits == COARSE_BITS and side < _SMALL_SIDE))


def _cover(size: int, bits: int = 3, edge: int = 0) -> list[tuple[int, int]]:
    """Return the start and length of each tile. The first of two stays out of the last `edge`."""
    if size <= OWN_TILE + edge:
        return [(0, size)]
    head = round_down(size - edge, bits)
    if head == size:
        return [(0, size)]
    tail = min(round_up(max(size - head, head // _TAIL_SHARE, _SHORTEST_TAIL), bits - 1), size)
    return [(0, head), (size - tail, tail)]


def spans(
    size: int,
    bits: int,
    slack: int = 0,
    may_overlap: bool = False,
    may_overrun: bool = False,
    most: int = 1 << 62,
) -> list[tuple[int, int]]:
    """Return the start and length of each of a plan's tiles, which may be more than two.

    A length has only its leading `bits` set, or with 0 is a power of 4. The last tile may exceed
    what is left by about `slack`, if it may overlap the others or reach past the end.
    """
    found: list[tuple[int, int]] = []
    start, least = 0, round_down(slack, 1)
    while rest := size - start:
        shorter = round_down(rest, bits) if bits else 1 << ((rest.bit_length() - 1) & ~1)
        if shorter < rest < most:
            longer = round_up(rest, bits) if bits else 4 * shorter
            for length in (max(longer, least), longer):
                if start + length <= covered(size, slack):
                    if may_overrun:
                        return [*found, (start, length)]
                    if may_overlap and length <= size:
                        return [*found, (size - length, length)]
        found.append((start, length := min(shorter, most)))
        start += length
    return found


def covered(size: int, slack: int) -> int:
    """Return the most that `spans` covers."""
    return size + slack + size // _TAIL_SHARE


def _by_rows(
    kind: type[ds.Descriptor],
    order: Dims,
    free: int,
    fixed: dict[str, Any],
    moving: dict[str, Tensor],
    bits: int = 3,
    products: int = 0,
) -> Family:
    """Cut along the first axis of the `moving` fields, whose rows are independent."""
    rows = {name: t.view((1, *t.shape[1:]), t.strides) for name, t in moving.items()}

    def cut(sizes: Dims) -> tuple[Dims, list[Tile]]:
        return sizes, [((length,), start, start) for start, length in _cover(prod(sizes), bits)]

    def describe(form: Dims) -> ds.Descriptor:
        fields = dict(fixed)
        fields.update((name, row.narrow(0, 0, form[0])) for name, row in rows.items())
        if "residual" in fields:
            fields["epilogue"] = fields["epilogue"]._replace(residual=fields.pop("residual"))
        return kind(**fields)

    name = repr((kind.__name__, fixed, rows))
    return Family(name, order, free, cut, describe, (), tuple(rows.values()), products)


def _matrices(order: Dims, free: int, **given: Tensor | None) -> dict[str, Tensor] | None:
    """Return the tensors as matrices with the free axes as rows, if all are dense in `order`."""
    matrices = {}
    for name, tensor in given.items():
        if tensor is not None:
            if not tensor.size or not tensor.is_dense(order):
                return None
            columns = prod([tensor.shape[axis] for axis in order[free:]])
            matrices[name] = tensor.view((tensor.size // columns, columns), (columns, 1))
    return matrices


def _unary(d: ds.Unary) -> Family | None:
    dst, src = coalesce(d.dst, d.src)
    if dst.strides != (1,) or src.strides != (1,):
        return None
    moving = {"dst": dst, "src": src}
    return _by_rows(ds.Unary, d.dst.order, d.dst.ndim, {"function": d.function}, moving)


def _binary(d: ds.Binary) -> Family | None:
    dst, left, right = coalesce(d.dst, *(t.broadcast(d.dst.shape) for t in (d.left, d.right)))
    operands = {"dst": dst, "left": left.unbroadcast(), "right": right.unbroadcast()}
    if not all(tensor.is_dense() for tensor in operands.values()):
        return None
    moving = {name: t for name, t in operands.items() if t.shape[0] == dst.shape[0]}
    fixed = {name: t for name, t in operands.items() if name not in moving}
    order = d.dst.order
    free = sum(n <= dst.shape[0] for n in accumulate((d.dst.shape[axis] for axis in order), mul))
    return _by_rows(ds.Binary, order, free, {"kind": d.kind, **fixed}, moving)


def _linear(d: ds.Linear) -> Family | None:
    axes = tuple(range(d.dst.ndim)), d.dst.ndim - 1
    moving = _matrices(*axes, src=d.src, dst=d.dst, residual=d.epilogue.residual)
    fixed = {"weight": d.weight, "epilogue": d.epilogue._replace(residual=None), "packed": d.packed}
    fixed["precision"], products = d.precision, d.weight.size // SPEEDS[d.precision]
    return _by_rows(ds.Linear, *axes, fixed, moving, 3, products) if moving else None


def _softmax(d: ds.Softmax) -> Family | None:
    axes = (*(axis for axis in d.dst.order if axis != d.axis), d.axis), d.dst.ndim - 1
    moving = _matrices(*axes, dst=d.dst, src=d.src)
    return _by_rows(ds.Softmax, *axes, {"axis": 1, "log": d.log}, moving) if moving else None


def _row_norm(d: ds.LayerNorm | ds.RmsNorm) -> Family | None:
    axes = tuple(range(d.dst.ndim)), d.dst.ndim - d.axes
    names = ("weight", "bias") if isinstance(d, ds.LayerNorm) else ("weight",)
    vectors = {name: getattr(d, name) for name in names}
    moving = _matrices(*axes, dst=d.dst, src=d.src)
    if not moving or not all(t is None or t.is_dense() for t in vectors.values()):
        return None
    fixed = {"axes": 1, "eps": d.eps} | {k: t and t.like((t.size,)) for k, t in vectors.items()}
    bits = 3 if isinstance(d, ds.LayerNorm) else 2  # The other takes three primitives a tile.
    return _by_rows(type(d), *axes, fixed, moving, bits)


def _batch_norm(d: ds.BatchNorm) -> Family | None:
    axes = channels_last(d.dst.ndim), d.dst.ndim - 1
    moving = _matrices(*axes, dst=d.dst, src=d.src)
    fixed = {name: value for name, value in vars(d).items() if name not in ("dst", "src")}
    return _by_rows(ds.BatchNorm, *axes, fixed, moving) if moving else None


def _convolution(d: ds.Convolution) -> Family | None:
    weight, window = d.weight, d.asked
    if window is None:
        return None
    is_pointwise = prod(window.kernel + window.stride) == 1 and d.src.shape[2:] == d.dst.shape[2:]
    if is_pointwise := is_pointwise and not any(window.before + window.after):
        window = Window((1,), (1,), (1,), (0,), (0,))
        weight = weight.view((*weight.shape[:2], 1), (*weight.strides[:2], 1))
    elif len(window.kernel) > 1:
        return None
    axes = channels_last(d.src.ndim), d.src.ndim - 1
    moving = _matrices(*axes, src=d.src, dst=d.dst, residual=d.epilogue.residual)
    if not moving or not weight.is_dense(weight.order):
        return None
    rows = {name: t.narrow(0, 0, 1) for name, t in moving.items()}
    bare, groups, is_transposed = d.epilogue._replace(residual=None), d.groups, d.transposed
    precision = d.precision
    (stride,), (before,), (reach,) = window.stride, window.before, reaches(window)
    products = weight.size // (stride if is_transposed else 1)
    if is_transposed:
        spare = d.dst.shape[-1] - d.src.shape[-1] * stride
    else:
        spare = before + window.after[0] - reach

    def cut(sizes: Dims, cover: Cover | None = None) -> tuple[Dims, list[Tile]]:
        if is_pointwise:
            return sizes, [((n, n, 0), start, start) for start, n in (cover or _cover)(prod(sizes))]
        signals, inputs = sizes
        outputs = inputs * stride + spare if is_transposed else (inputs + spare) // stride + 1
        is_few = cover is not None and signals <= _FEW_SIGNALS
        is_batch_small = products * outputs < _LEAST_PER_SIGNAL and not is_few
        if outputs < 1 or (signals > 1 and (signals > _MOST_SIGNALS or is_batch_small)):
            return (), []
        signal = stride, before, reach, inputs, outputs
        one = _scattering(*signal) if is_transposed else _gathering(*signal, cover)
        return (signals, outputs), [
            (form, read + at * inputs, written + at * outputs)
            for at in range(signals)
            for form, read, written in one
        ]

    def describe(form: Dims) -> ds.Descriptor:
        written, read, before = form
        maps = {
            name: t.like((1, t.shape[1], read if name == "src" else written), channels_last(3))
            for name, t in rows.items()
        }
        sizes = ((written,), (read,)) if is_transposed else ((read,), (written,))
        own = tighten(window._replace(before=(before,)), *sizes)
        epilogue = bare._replace(residual=maps.pop("residual", None))
        fields = maps["dst"], maps["src"], weight, own, groups, epilogue, is_transposed
        return ds.Convolution(*fields, packed=True, precision=precision)

    name = repr(("Convolution", weight, window[:4], groups, bare, is_transposed, precision, rows))
    reads, writes = (rows["src"],), tuple(row for key, row in rows.items() if key != "src")
    return Family(name, *axes, cut, describe, reads, writes, products)


def _gathering(
    stride: int, before: int, reach: int, inputs: int, outputs: int, cover: Cover | None
) -> list[Tile]:
    """Return the tiles of a convolution. Each reads a halo, and only the ends are padded."""
    after = max((outputs - 1) * stride + reach - before - inputs, 0)
    left, right = -(-before // stride), -(-after // stride)
    if left + right > outputs or before >= reach:
        return []
    if max(left, right) <= WIDEST_EDGE and not cover:
        parts = _cover(outputs, edge=right)
    else:
        inner = [
            (left + start, length) for start, length in (cover or _cover)(outputs - left - right)
        ]
        parts = [span for span in ((0, left), *inner, (outputs - right, right)) if span[1]]
    tiles: list[Tile] = []
    for start, length in parts:
        first, end = start * stride - before, (start + length - 1) * stride + reach - before
        read = max(first, 0)
        tiles.append(((length, min(end, inputs) - read, read - first), read, start))
    return tiles


def _scattering(stride: int, before: int, reach: int, inputs: int, outputs: int) -> list[Tile]:
    """Return the tiles of a transposed one. Each starts at a multiple of the stride.

    There are fewer sizes, since a tile's epilogue takes primitives of its own.
    """
    steps, tiles = outputs // stride, list[Tile]()
    for step, count in (
        _cover(steps, 2, edge=max(steps - inputs - -before // stride, 0)) if steps else ()
    ):
        start = step * stride
        end = outputs if step + count == steps else start + count * stride
        earliest = -(-(start + before - reach + 1) // stride)
        read = max(min(earliest, (start + before) // stride, inputs - 1), 0)
        stop = min((end - 1 + before) // stride + 1, inputs)
        tiles.append(((end - start, stop - read, start + before - read * stride), read, start))
    return tiles


_FAMILIES: dict[type, Callable[[Any], Family | None]] = {
    ds.Unary: _unary,
    ds.Binary: _binary,
    ds.Linear: _linear,
    ds.Convolution: _convolution,
    ds.Softmax: _softmax,
    ds.LayerNorm: _row_norm,
    ds.RmsNorm: _row_norm,
    ds.BatchNorm: _batch_norm,
}


def family_of(descriptor: ds.Descriptor) -> Family | None:
    """Return None for an operator or a layout that has no tiles."""
    function = _FAMILIES.get(type(descriptor))
    return function(descriptor) if function else None
