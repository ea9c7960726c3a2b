"""Find NaN and huge values in an array of float32 or bfloat16, at the speed of memory."""

from __future__ import annotations

import math
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALL = 4096  # Up to here, `argmax` returns before `max` has started.
#: By the bytes of a number: the integers of its size, its sign bit, and its shift to a float32.
_BITS = {4: (np.uint32, np.int32, 1 << 31, 0), 2: (np.uint16, np.int16, 1 << 15, 16)}
_as_float = Struct("<f").unpack


def _highest(array: NDArray[Any]) -> Any:
    if array.size <= _SMALL:
        return array.item(array.argmax()) if array.size else 0
    return np.maximum.reduce(array, None).item()


def magnitude(array: NDArray[Any]) -> float:
    """Return the largest absolute value, or NaN. It takes one pass if no value is negative.

    Among numbers of one sign, a larger magnitude has larger bits, and NaN has the largest.
    """
    unsigned, signed, sign, shift = _BITS[array.itemsize]
    bits = _highest(array.view(unsigned))
    if bits >= sign:
        bits = max(bits - sign, _highest(array.view(signed)))
    value: float = _as_float((bits << shift).to_bytes(4, "little"))[0]
    return value


def is_above_minus_infinity(array: NDArray[Any]) -> bool:
    """Return False if there is a NaN or -inf. For bfloat16, +inf gives that too."""
    if array.itemsize != 4 or not array.size:
        return magnitude(array) < math.inf
    least = array.item(array.argmin()) if array.size <= _SMALL else np.minimum.reduce(array, None)
    return bool(least > -math.inf)
