"""Which inputs each output position averages, for the resizings that no single primitive does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from primitive_cache.errors import InputError

#: The most positions along one axis: each costs a call into the backend.
MOST = 1 << 18


class Tap(NamedTuple):
    """One output position: a weighted sum of the input positions from `start` on."""

    start: int
    weights: tuple[float, ...]


Taps = tuple[Tap, ...]


def positions(count: int) -> range:
    """Return `range(count)`, if that is within the limit."""
    if count > MOST:
        raise InputError(
            f"an output size of {count:,} is above the limit of {MOST:,} for this mode"
        )
    return range(count)


def nearest(size: int, count: int, step: float, offset: float) -> Taps:
    # PyTorch rounds in float32, and near a tie that picks the pixel.
    scale = np.float32(step)
    places = (int(np.float32(index + offset) * scale) for index in positions(count))
    return tuple(Tap(min(place, size - 1), (1.0,)) for place in places)


def interpolated(size: int, count: int, step: float, corners: bool, cubic: bool) -> Taps:
    taps = []
    for index in positions(count):
        place = index * (size - 1) / max(count - 1, 1) if corners else (index + 0.5) * step - 0.5
        floor = math.floor(place)
        if cubic:
            near = [(at, _cubic(abs(place - at))) for at in range(floor - 1, floor + 3)]
        else:
            near = [(at, 1 - abs(place - at)) for at in (floor, floor + 1)]
        taps.append(_clamped(near, size))
    return tuple(taps)


def _cubic(distance: float, a: float = -0.75) -> float:
    """Keys' kernel, with PyTorch's parameter."""
    if distance <= 1:
        return ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return a * (((distance - 5) * distance + 8) * distance - 4)


def _clamped(near: Iterable[tuple[int, float]], size: int) -> Tap:
    weights: dict[int, float] = defaultdict(float)
    for at, weight in near:
        if weight:
            weights[min(max(at, 0), size - 1)] += weight
    start, stop = min(weights), max(weights) + 1
    return Tap(start, tuple(weights[at] for at in range(start, stop)))


def keeps(taps: Taps, size: int) -> bool:
    """Whether these taps leave an axis of `size` as it is."""
    return len(taps) == size and all(tap == (index, (1.0,)) for index, tap in enumerate(taps))
