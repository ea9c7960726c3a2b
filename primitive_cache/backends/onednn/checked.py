"""Plans that check for the rare inputs which oneDNN gets wrong. A check reads one value a row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from primitive_cache.backends.onednn.plan import OneDnnPlan, address
from primitive_cache.ir.descriptors import LayerNorm, Softmax

_ROUNDING, _TOLERANCE = 2**-24, 5e-5
_FEW_ROWS = 8  # Up to here, Python's lists are faster than NumPy.


class _Checked:
    packing = None

    def __init__(self, plan: OneDnnPlan) -> None:
        self.nbytes, self.implementation = plan.nbytes, plan.implementation
        self._plan, self._run = plan, plan.__call__

    def run(self, inputs: Sequence[int], output: int) -> None:
        """Run on raw addresses, without the check."""
        self._plan.run(inputs, output)


class NanRows(_Checked):
    """A softmax. With NaN or infinity in a row, oneDNN gives its other places a share of 0."""

    def __init__(self, plan: OneDnnPlan, d: Softmax) -> None:
        super().__init__(plan)
        self._axis = d.axis
        self._firsts = (*[slice(None)] * d.axis, 0, ...)
        self._nothing = -math.inf if d.log else 0.0

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        out = self._run(arrays, out)
        firsts = out[self._firsts]
        if not firsts.item(firsts.argmin()) > self._nothing:  # `argmin` stops at a NaN.
            marks = np.isnan(out)
            if marks.any():
                np.copyto(out, out.dtype.type(math.nan), where=marks.any(self._axis, keepdims=True))
        return out


class Centering(_Checked):
    """A layer normalization whose plan also writes the rows' means and variances.

    It divides by the deviation, and so magnifies the rounding error of a mean that is much larger.
    If a row is that flat, the plan runs again on the input less its means.
    """

    def __init__(
        self, plan: OneDnnPlan, d: LayerNorm, subtraction: Callable[[], OneDnnPlan]
    ) -> None:
        super().__init__(plan)
        length = math.prod(d.src.shape[-d.axes :])
        self._rows = d.src.size // length
        self._span = d.src.span
        self._eps = d.eps
        self._most_deviations = _TOLERANCE / (_ROUNDING * (2 + length / 32))
        self._subtraction = functools.cache(subtraction)

    def run(self, inputs: Sequence[int], output: int) -> None:
        statistics = np.empty((2, self._rows), np.float32)
        super().run([*inputs, address(statistics)], output)

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        statistics = np.empty((2, self._rows), np.float32)
        out = self._run((*arrays, statistics), out)
        if self._rows <= _FEW_ROWS:
            listed = statistics.tolist()
            lowest, highest, least = min(listed[0]), max(listed[0]), min(listed[1])
        else:
            means, variances = statistics[0], statistics[1]
            lowest, highest = means.item(means.argmin()), means.item(means.argmax())
            least = variances.item(variances.argmin())
        safe = self._most_deviations * (least + self._eps) ** 0.5
        if -safe <= lowest and highest <= safe:
            return out
        with np.errstate(all="ignore"):
            means, deviations = statistics[0], np.sqrt(statistics[1] + self._eps)
            if not (abs(means) > self._most_deviations * deviations).any():
                return out
        src, *others = arrays
        memory = np.empty(self._span, np.float32)
        centered = np.ndarray(src.shape, np.float32, memory, 0, src.strides)
        self._subtraction()((src, means), centered)
        return self._run((centered, *others, statistics), out)
