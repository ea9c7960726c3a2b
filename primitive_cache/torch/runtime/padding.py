"""Read a call's masks: which positions are padding, and whether plans may leave them out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from primitive_cache.torch.weights.arrays import as_array, borrow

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
        real = np.broadcast_to(seen[0].any((1, 2)), (size, length))
        if real.all() and not self._keeps_all:
            return None
        keys = real[:, None, None]
        odd = [(each != keys).any((1, 3)) for each in seen]
        if (odd[0] & real).any():
            return None
        kept = real | self._keeps_all
        for position in self._picks:
            kept[:, position : position + 1 or None] = True
        counts, plain = np.stack([kept.sum(1), real.sum(1)], 1), []
        if not counts[:, 1].any() or counts[counts[:, 1] == 0].any():  # A query would see no key.
            return Padding(real)
        for number, masks in enumerate(self._attentions):
            if not (odd[number] & kept).any():
                (at, kind), *others = masks
                if not others and (
                    kind != "is added" or not np.logical_and(arrays[at], seen[number]).any()
                ):
                    plain.append(number)
            elif (((seen[number] > keys).any(3) | ~seen[number].any(3)).any(1) & kept).any():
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


def _indices(real: Any, kept: Any, counts: Any) -> tuple[Tensor, ...]:
    flat = np.flatnonzero(kept)
    if len(flat) > counts[:, 1].sum():  # A sequence's keys come before its other positions.
        flat = flat[np.argsort(flat // real.shape[1] * 2 - real.ravel()[flat], kind="stable")]
    places = np.zeros(real.shape, np.int64)
    places.ravel()[flat] = np.arange(len(flat))
    return tuple(map(torch.from_numpy, (flat, places, counts)))


def clear(result: Tensor, padding: Padding | None, axes: tuple[int, int | None, int]) -> None:
    """Write zeros to a result's padded positions. Its `axes` are those of `graph.ops.Positions`."""
    if padding is not None:
        array, (_, batch, token) = borrow(result, result.data_ptr()), axes
        array = array[None] if batch is None else array
        source = (0, token + 1) if batch is None else (batch, token)
        np.moveaxis(array, source, (0, 1))[~padding.real] = 0
