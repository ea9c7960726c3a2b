"""Keep the NaN that oneDNN's maximum and minimum would turn into a number.

ReLU, clamp and max pooling are made of those. Their inputs are scanned, and the rare call
with a NaN gets it written into the kernel's result. The CUDA kernels keep NaN by themselves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.onednn.extremes import is_above_minus_infinity, magnitude
from primitive_cache.dispatch import arrays, call, checks
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.rules import OPERATORS
from primitive_cache.dispatch.weights import Weights
from primitive_cache.ir import dtypes

_FLOAT32 = np.dtype(np.float32)
_FAR_FROM_OVERFLOW = 1e36


def _scannable(name: str, value: Array) -> Array:
    """Return a NumPy array with the same values, or None for what the CPU will not compute on."""
    if type(value) is not np.ndarray or value.dtype is not _FLOAT32:
        value = None if value is None else arrays.adopt(name, value)
        if type(value) is not np.ndarray or dtypes.name_of(value.dtype) not in OneDnn().dtypes():
            return None
        if not value.dtype.isnative:
            value = arrays.dense_copy(value)
    return value if value.nbytes <= OneDnn.max_bytes else None


def _run_and_scan(
    name: str,
    options: tuple[Any, ...],
    operands: Sequence[Array],
    out: Array,
    scan: Callable[[Any], Iterable[tuple[float, Any]]],
) -> Array:
    """`scan` takes an operand, and yields each value that the result lacks, with its places."""
    # A bad call is refused before the scan. But `out` may overwrite an operand.
    result = call.run(name, options, operands) if out is None else None
    if out is None and type(result) is not np.ndarray:
        return result
    lacking: list[tuple[float, Any]] = []
    for label, operand in zip(OPERATORS[name].operands, operands, strict=True):
        if (array := _scannable(label, operand)) is not None:
            lacking += scan(array)
    if out is not None:
        result = call.run(name, options, operands, out)
    for value, where in lacking:
        target = arrays.adopt("out", result)
        np.copyto(target, target.dtype.type(value), where=where)
    return result


def _own_nan(array: Any) -> list[tuple[float, Any]]:
    return [] if is_above_minus_infinity(array) else [(math.nan, np.isnan(array))]


def run_elementwise(
    name: str, options: tuple[Any, ...], operands: Sequence[Array], out: Array
) -> Array:
    return _run_and_scan(name, options, operands, out, _own_nan)


def run_maxima(name: str, options: tuple[Any, ...], input: Array, out: Array) -> Array:
    """Such a kernel also starts from the lowest finite number, and so never gives -inf."""

    def scan(array: Any) -> list[tuple[float, Any]]:
        if is_above_minus_infinity(array):
            return []
        ranks = np.where(np.isnan(array), 2, array != -math.inf).astype(array.dtype)
        highest = call.run(name, options, (ranks,))
        return [(math.nan, highest == 2), (-math.inf, highest == 0)]

    return _run_and_scan(name, options, (input,), out, scan)


def input_limit(w: Weights) -> float | None:
    """Return the magnitude of inputs below which a layer's product is sure to be finite.

    That is None if its activation keeps a NaN anyway.
    """
    if w.options.activation is None or not w.on_cpu:
        return None
    name, alpha, _ = checks.read_activation(w.options.activation)
    if name not in ("relu", "clamp") and (name, alpha) != ("leaky_relu", 0):
        return None
    if w.bias is not None and not magnitude(w.bias) < _FAR_FROM_OVERFLOW:
        return 0.0
    return _FAR_FROM_OVERFLOW / (magnitude(w.weight) * int(w.weight.size) + 1)


def run_layer(w: Weights, limit: float, input: Array, residual: Array, out: Array) -> Array:
    """Past the `limit`, the activation is a call of its own."""
    for label, operand in (("input", input), ("residual", residual)):
        if (array := _scannable(label, operand)) is not None and not magnitude(array) < limit:
            result = call.run_layer(w.with_options(activation=None), input, residual, out)
            activation = w.options.activation
            options = activation if isinstance(activation, tuple) else (activation,)
            return run_elementwise("unary", options, (result,), result)
    return call.run_layer(w, input, residual, out)
