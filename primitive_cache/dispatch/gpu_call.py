"""The hit path for CuPy arrays on the current device. A small kernel takes less than Python."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from primitive_cache.backends.lookup import BACKENDS
from primitive_cache.backends.protocol import Plan
from primitive_cache.caching.context import current
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.rules import OPERATORS


def find(name: str, options: tuple[Any, ...], operands: Sequence[Array], out: Array) -> Plan | None:
    """Return the cached plan that takes these arrays as they are, if there is one."""
    cupy = sys.modules.get("cupy")
    if cupy is None or type(operands[0]) is not cupy.ndarray:
        return None
    device, forms = cupy.cuda.runtime.getDevice(), list[Any]()
    for array in (*operands, out):
        if array is None:
            forms.append(None)
        elif type(array) is cupy.ndarray and array.data.device_id == device:
            forms.append((array.shape, array.strides, array.dtype))
        else:
            return None
    if out is not None and not OPERATORS[name].may_write(
        out, operands, BACKENDS["cuda"].may_overlap
    ):
        return None
    target = forms.pop()
    try:
        plan: Plan | None = current().find((name, options, f"cuda:{device}", tuple(forms), target))
    except TypeError:  # A list among the options cannot be hashed.
        return None
    return plan
