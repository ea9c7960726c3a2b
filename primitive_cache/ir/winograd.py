"""Winograd's 3x3 convolution (Lavin and Gray, 2016), which takes up to a quarter of the products.

Along one axis, a *patch* of `n + 2` inputs gives `n` outputs. The patch and the filter become their
values at `n + 2` *points*, those are multiplied, and the outputs follow from the products.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primitive_cache.ir.tensors import Dims
from primitive_cache.ir.windows import Window

# The last point is infinity. Pairing 1/2 with -2 rounds less than the usual 2 and -2.
_POINTS = 1, -1, 0, 0.5, -2
# Fewer channels save less than the transforms cost.
_FEWEST_CHANNELS = 64
#: About what it takes of the plain convolution's time.
SHARE_OF_TIME = 0.5
# Long patches take more weights: 4, 2.7 and 1.8 times the filter's. A wide layer has small maps as
# a rule, and then spends its time on reading them.
_PATCHES = (128 * 128, (4, 4)), (256 * 256, (4, 2)), (np.inf, (2, 2))


class Matrices(NamedTuple):
    """Every output gets the first point's product once. So a bias is added to that."""

    inputs: NDArray[np.float64]
    filter: NDArray[np.float64]
    outputs: NDArray[np.float64]


@functools.cache
def matrices(count: int) -> Matrices:
    """Return the transforms for `count` outputs."""

    def values(terms: int) -> Any:
        powers = np.vander(_POINTS[: count + 1], terms, increasing=True)
        return np.vstack([powers, np.eye(terms)[-1]])

    return Matrices(np.linalg.inv(values(count + 2)).T, values(3), values(count).T)


def patch_for(weight: Dims, window: Window, groups: int) -> Dims | None:
    """Return a patch's outputs down and across, or None if the plain convolution is better."""
    if window[:3] != ((3, 3), (1, 1), (1, 1)) or max(window.before + window.after) > 1:
        return None
    if groups > 1 or min(weight[:2]) < _FEWEST_CHANNELS:
        return None
    return next(patch for most, patch in _PATCHES if weight[0] * weight[1] <= most)


def filter_values(weight: NDArray[Any], patch: Dims) -> NDArray[np.float32]:
    """Return a matrix of inputs by outputs for each pair of points."""
    both = np.kron(*(matrices(count).filter for count in patch)).astype(np.float32)
    values = np.einsum("pk,kio->pio", both, weight.reshape(*weight.shape[:2], 9).T.copy())
    return np.asarray(values, np.float32, order="C")
