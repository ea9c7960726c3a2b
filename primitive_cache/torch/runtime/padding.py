"""Read a call's masks: which positions are padding, and whether plans may leave them out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from primitive_cache.ir.tiles import round_up
from primitive_cache.torch.weights.arrays import as_array, borrow

_STEP, _BITS = 16, 5
_count = np.count_nonzero  # It starts several times as fast as `any`.

#: What a mask does where it is not 0. One that is added hides where it is very low.
Kind = Literal["shows", "hides", "is added"]
#: The position of a mask among the finder's tensors, and its kind.
Mask = tuple[int, Kind]


class Padding(NamedTuple):
    #: Whether each position of the batch is no padding.
    real: Any
    #: The inputs that `graph.passes.unpadding` adds, or none if all must be computed.
    indices: tuple[Tensor, ...] = ()
    #: The numbers of the attentions' masks that hide the padding and do nothing else.
    plain: tuple[int, ...] = ()


class Finder:
    __name__ = "padding"

    def __init__(
        self,
        attentions: Sequence[Sequence[Mask]],
        factors: Sequence[tuple[Mask, int, Sequence[int]]],
        picks: Sequence[int],
        hidden_from: float,
        keeps_all: bool,
    ) -> None:
        """The first of the `attentions` says what is padding. The others must hide that too.

        So must the `factors`, each of which has a rank, and its axes for the tokens and the batch.
        The `picks` are positions that are computed in any case, as all are if it `keeps_all`.
        """
        self._attentions, self._factors, self._picks = attentions, factors, picks
        self._hidden_from, self._keeps_all = hidden_from, keeps_all

    def __call__(self, size: int, length: int, *tensors: Tensor | None) -> Padding | None:
        """Return None if nothing is padded, or the first attention's mask is of another kind."""
        if all(tensors[at] is None for at, _ in self._attentions[0]) or not size * length:
            return None
        arrays: list[Any] = [None if x is None else _values(x) for x in tensors]
        seen = [self._seen(masks, arrays) for masks in self._attentions]
        real = seen[0].any((1, 2))
        real = real if real.shape == (size, length) else np.broadcast_to(real, (size, length))
        if _count(real) == real.size and not self._keeps_all:
            return None
        keys = real[:, None, None]
        differences = [each != keys for each in seen]
        if _has_any(differences[0], real):
            return None
        kept = real | self._keeps_all
        for position in self._picks:
            kept[:, position : position + 1 or None] = True
        counts, plain = list(zip(kept.sum(1).tolist(), real.sum(1).tolist(), strict=True)), []
        if not _count(real) or any(queries and not seen for queries, seen in counts):
            return Padding(real)
        for number, ((at, kind), *others) in enumerate(self._attentions):
            own = seen[number]
            if not _has_any(differences[number], kept):
                adds = kind == "is added" and arrays[at] is not None
                if not others and not (adds and _count(arrays[at]) + _count(own) > own.size):
                    plain.append(number)
            elif _has_any(own > keys, kept) or _has_any(~own.any(3, keepdims=True), kept):
                return Padding(real)
        if any(self._lets_through(arrays, kept, *factor) for factor in self._factors):
            return Padding(real)
        return Padding(real, _indices(real, kept, counts), tuple(plain))

    def _shown(self, mask: Mask, arrays: list[Any], rank: int) -> Any:
        array, kind = arrays[mask[0]], mask[1]
        if array is None:
            return np.ones((1,) * rank, bool)
        shown = ~(array <= self._hidden_from) if kind == "is added" else (array != 0)
        return (~shown if kind == "hides" else shown).reshape(
            (1,) * (rank - array.ndim) + array.shape
        )

    def _seen(self, masks: Sequence[Mask], arrays: list[Any]) -> Any:
        return functools.reduce(np.logical_and, [self._shown(mask, arrays, 4) for mask in masks])

    def _lets_through(
        self, arrays: list[Any], kept: Any, mask: Mask, rank: int, axes: Sequence[int]
    ) -> bool:
        shown = np.moveaxis(self._shown(mask, arrays, rank), axes[::-1], range(len(axes)))
        return bool((shown.any(tuple(range(len(axes), rank))) > kept).any())


def _values(mask: Tensor) -> Any:
    """Return a mask with a size of 1 along each axis on which it only repeats itself."""
    array = as_array(mask.float() if mask.dtype is torch.bfloat16 else mask)
    return array[(*[slice(None if stride else 1) for stride in array.strides], ...)]


def _has_any(flags: Any, queries: Any) -> bool:
    """Whether one of these queries has a flag among its scores."""
    return bool(_count(flags) and _count(flags.any((1, 3)) & queries))


def _indices(real: Any, kept: Any, counts: list[Any]) -> tuple[Tensor, ...]:
    """The count of kept positions is rounded up, so that many batches share a schedule."""
    (flat,) = kept.ravel().nonzero()
    if (total := len(flat)) > _count(real):  # A sequence's keys come before its other positions.
        flat = flat[np.argsort(flat // real.shape[1] * 2 - real.ravel()[flat], kind="stable")]
    step = _STEP if total > 4 * _STEP else _STEP // 2
    rounded = np.empty(round_up(total + -total % step, _BITS), np.int64)
    rounded[:total], rounded[total:] = flat, flat[0]
    places = np.zeros(real.size, np.int64)
    places[flat] = np.arange(total)
    return tuple(map(torch.from_numpy, (rounded, places.reshape(real.shape), np.array(counts))))


#: While `compare` runs, this gets a mask of each result's zeros.
cleared: ContextVar[list[Any] | None] = ContextVar("cleared", default=None)


def clear(result: Tensor, padding: Padding | None, axes: tuple[int, int | None, int]) -> None:
    """Write zeros to a result's padded positions. Its `axes` are those of `graph.ops.Positions`."""
    if padding is not None:
        _by_position(borrow(result, result.data_ptr()), *axes[1:])[~padding.real] = 0
        if (masks := cleared.get()) is not None:
            masks.append(np.zeros(result.shape, bool))
            _by_position(masks[-1], *axes[1:])[~padding.real] = True


def _by_position(array: Any, batch: int | None, token: int) -> Any:
    array, source = (array[None], (0, token + 1)) if batch is None else (array, (batch, token))
    return array if source == (0, 1) else np.moveaxis(array, source, (0, 1))
