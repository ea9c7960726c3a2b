"""Checks for the rare inputs that oneDNN gets wrong. Each reads one or two values a row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache.backends.onednn.plan import OneDnnPlan, address
from primitive_cache.ir.descriptors import Softmax
from primitive_cache.ir.tensors import Tensor

_ROUNDING, _TOLERANCE, _DRIFT = 2**-24, 5e-5, 1e-5
_MOST_VARIANCE = 1e28  # The squares of any row's deviations then add up to a finite number.
_FEW_ROWS = 12  # Up to here, a loop is faster than NumPy.


def most_deviations(roundings: float) -> float:
    """Return how far from 0 a mean may lie that is off by so many roundings of its last bit."""
    return _TOLERANCE / (_ROUNDING * roundings)


def is_sound(mean: Any, variance: Any, eps: Any, squared_deviations: Any) -> Any:
    """Whether a mean lies few deviations from 0, and nothing is NaN or near an overflow.

    It takes numbers or arrays.
    """
    return (mean * mean <= (variance + eps) * squared_deviations) & (variance < _MOST_VARIANCE)


class NanRows:
    """With NaN or infinity in a row, oneDNN's softmax gives its other places a share of 0."""

    def __init__(self, d: Softmax) -> None:
        self._axis = d.axis
        self._firsts: Any = (*[slice(None)] * d.axis, 0, ...)
        self._nothing = -math.inf if d.log else 0.0
        starts = range(0, d.dst.size, d.dst.shape[d.axis])
        is_last = d.axis == d.dst.ndim - 1
        self._few = tuple(starts) if is_last and len(starts) <= _FEW_ROWS else ()

    def doubts(self, out: NDArray[Any], scratch: Any) -> bool | None:
        if self._few:
            for start in self._few:
                if not out.item(start) > self._nothing:
                    return True
            return None
        firsts = out[self._firsts]
        return None if firsts.item(firsts.argmin()) > self._nothing else True  # It stops at a NaN.

    def mend(self, plan: OneDnnPlan, arrays: Sequence[Any], out: NDArray[Any], doubts: Any) -> None:
        marks = np.isnan(out)
        if marks.any():
            np.copyto(out, out.dtype.type(math.nan), where=marks.any(self._axis, keepdims=True))


class LongRows:
    """The sum over a long row can drift, and then its whole softmax is off by one factor.

    The plan writes each row's factor to `errors` in scratch memory, or for `log` its logarithm.
    That shows a row with a NaN too.
    """

    def __init__(self, d: Softmax, errors: Tensor, correction: Callable[[], OneDnnPlan]) -> None:
        self._place = errors.size, errors.offset * errors.itemsize
        self._exact = 0.0 if d.log else 1.0
        self._correction = functools.cache(correction)

    def doubts(self, out: NDArray[Any], scratch: Any) -> NDArray[np.float32] | None:
        errors = np.frombuffer(scratch, np.float32, *self._place)
        return None if abs(errors - self._exact).max() < _DRIFT else errors.copy()

    def mend(self, plan: OneDnnPlan, arrays: Sequence[Any], out: NDArray[Any], doubts: Any) -> None:
        doubts[np.isinf(doubts)] = math.nan  # oneDNN's exp(NaN) is infinite.
        self._correction()((out, doubts), out)


class FlatRows:
    """Normalization magnifies the rounding error of a mean that dwarfs the deviation.

    The plan writes its rows' means, then their variances, to `statistics` in scratch memory. If a
    row is that flat, it runs again on the input less its means. A mean may be off by so many
    `roundings` of its last bit.
    """

    def __init__(
        self,
        src: Tensor,
        eps: float,
        roundings: float,
        statistics: Tensor,
        subtraction: Callable[[], OneDnnPlan],
    ) -> None:
        self.rows = rows = statistics.shape[1]
        self.offset = statistics.offset * statistics.itemsize
        self._read = Struct(f"{self.offset}x{2 * rows}f").unpack_from
        self._span = src.span
        self.eps = eps
        self.most_deviations = most_deviations(roundings)
        self._squared = self.most_deviations**2
        self._most = self._squared * _MOST_VARIANCE
        self._subtraction = functools.cache(subtraction)

    def doubts(self, out: NDArray[Any], scratch: Any) -> NDArray[np.float32] | None:
        """Return the means, if a row is not sound."""
        rows = self.rows
        if rows <= _FEW_ROWS:
            listed = self._read(scratch)
            for row in range(rows):
                mean, variance = listed[row], listed[rows + row]  # `is_sound`, without a call.
                if not mean * mean <= self._squared * (variance + self.eps) < self._most:
                    return np.array(listed[:rows], np.float32)
            return None
        means = np.ndarray(rows, np.float32, scratch, self.offset)
        variances = np.ndarray(rows, np.float32, scratch, self.offset + 4 * rows)
        safe = self.most_deviations * (variances.item(variances.argmin()) + self.eps) ** 0.5
        is_near = -safe <= means.item(means.argmin()) and means.item(means.argmax()) <= safe
        if is_near and variances.item(variances.argmax()) < _MOST_VARIANCE:
            return None
        with np.errstate(all="ignore"):
            sound = is_sound(means.astype(np.float64), variances, self.eps, self._squared)
        return None if sound.all() else means.copy()

    def mend(self, plan: OneDnnPlan, arrays: Sequence[Any], out: NDArray[Any], doubts: Any) -> None:
        src, *others = arrays
        memory = np.empty(self._span, np.float32)
        centered = np.ndarray(src.shape, np.float32, memory, 0, src.strides)
        self._subtraction()((src, doubts), centered)
        plan.run([0 if a is None else address(a) for a in (centered, *others)], address(out))
