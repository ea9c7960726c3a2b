"""Group normalization of channels-last maps, on primitives that serve every size.

Each tile of positions gives its channels' means and variances. Those few numbers are pooled, and a
batch normalization applies them.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.typing import NDArray

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.backend import compile_exact
from primitive_cache.backends.onednn.checks import is_sound, most_deviations
from primitive_cache.backends.onednn.schedule import FLAT, Frame
from primitive_cache.errors import RefusalError
from primitive_cache.graph.assembly import Assembly
from primitive_cache.ir.descriptors import BatchNorm, Moments
from primitive_cache.ir.tensors import OUTPUT, Tensor, channels_last

_LONGEST_TILE, _MOST_SAMPLES = 256, 4
# Equal values drift the most, and their sum by about this many roundings.
_SQUARED_DEVIATIONS = most_deviations(_LONGEST_TILE / 5) ** 2


def is_suited(src: Tensor) -> bool:
    is_last = src.ndim > 2 and src.is_dense(channels_last(src.ndim))
    return is_last and src.dtype == "float32" and src.shape[0] <= _MOST_SAMPLES


def _lengths(positions: int) -> list[int]:
    whole, rest = divmod(positions, _LONGEST_TILE)
    return [_LONGEST_TILE] * whole + [1 << n for n in range(rest.bit_length()) if rest >> n & 1]


def normalize(
    a: Assembly,
    is_in_place: bool,
    src: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
) -> Tensor:
    """Only a batch of one can be `is_in_place`, since tiles spoil the rows behind them."""
    count, channels = src.shape[:2]
    positions, dst = src.size // (count * channels), src if is_in_place else a.like(src)
    lengths = _lengths(positions)
    shares = np.array(lengths) / positions
    found, pooled = (a.temporary(src.like((n, channels))) for n in (2 * len(lengths), 2))
    plans = {}
    for length in set(lengths):
        result, tile = (Tensor((n, channels), (channels, 1), src.dtype) for n in (2, length))
        d = Moments(result._replace(slot=OUTPUT), tile)
        plans[length] = a.part(d, partial(compile_exact, d, d.dst))
    vectors = [pooled.narrow(0, row, 1).like((channels,)) for row in (0, 1)]
    describe = partial(BatchNorm, eps=eps)
    for sample in range(count):
        rows, target = (t.narrow(0, sample, 1).like((positions, channels)) for t in (src, dst))
        start = 0
        for at, length in enumerate(lengths):
            shifts = {0: 4 * channels * start, OUTPUT: 8 * channels * at}
            a.run([(plans[length], shifts)], [rows], found)
            start += length
        a.act(partial(_pool, found, pooled, shares, groups, eps), found, pooled)
        if is_in_place:
            a.overwrite(rows, describe, *vectors, weight, bias)
        else:
            a.write(target, describe, rows, *vectors, weight, bias)
    return dst


def _pool(
    found: Tensor,
    pooled: Tensor,
    shares: NDArray[np.float64],
    groups: int,
    eps: float,
    frame: Frame,
) -> None:
    """A group's variance is the mean of its parts' variances, plus the variance of their means."""
    tiles = array_at(frame.addresses, found).reshape(len(shares), 2, groups, -1).astype(np.float64)
    shares = shares[:, None, None] / tiles.shape[-1]
    with np.errstate(all="ignore"):
        means = (tiles[:, 0] * shares).sum((0, 2))[:, None]
        variances = ((tiles[:, 1] + (tiles[:, 0] - means) ** 2) * shares).sum((0, 2))[:, None]
        if not is_sound(means, variances, eps, _SQUARED_DEVIATIONS).all():
            raise RefusalError(FLAT)
        array_at(frame.addresses, pooled).reshape(2, groups, -1)[:] = means, variances
