"""Decide which of a graph's values are checked at each call, so that NaN spreads as in PyTorch.

oneDNN's ReLU, clamp, maximum and max pooling turn NaN into a number, and Winograd's convolution
spreads it too far. So no NaN may reach them, not even one that an overflow has made. Each operation
lets a magnitude grow by a known number of bits at most. Going back from those operations, a value
is checked where its headroom runs out, or where its growth is unknown. A plan whose check fails
refuses the call.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primitive_cache.backends.onednn.extremes import magnitude
from primitive_cache.errors import LargeInputError, RefusalError
from primitive_cache.graph.nodes import PRODUCTS, VIEWS, Row, patches_of, rows_of, rows_with

#: Winograd's convolution passes 2e-7 of a value on to its neighbours, which a bounded activation
#: would bring to light. Raw pixels stay below this.
MOST_FOR_PATCHES = 256
HUGE = "a value is NaN, infinite or huge"

# These are powers of two. The highest leaves room for the sums within Winograd's method.
_HIGHEST, _LOWEST = 116, 30
_GAIN = 16  # The most that the magnitudes of one output's weights may add up to.
_TERMS = 31  # No tensor has more elements.
# Below this, the absolute error of oneDNN's ELU exceeds 1e-4 of the largest result.
_FAINT = 2e-3
_SAMPLE = slice(8)

_LOSING = "relu", "clamp", "hardsigmoid", "maximum", "minimum", "max_pool"
# These may give a number for an infinity where PyTorch gives NaN, or the reverse.
_UNSURE = "gelu", "attention"
_SATURATING = "sigmoid", "tanh", "hardsigmoid"
_NEVER_GROWING: tuple[str, ...] = (
    *VIEWS,
    "none",
    "cat",
    "cast",
    "abs",
    "relu",
    "gelu",
    "gelu_tanh",
    "silu",
    "swish",
)
_NEVER_GROWING += ("hardswish", "maximum", "minimum", "max_pool")
_SUMMING = "reduce", "avg_pool", "adaptive_avg_pool"
_LONGEST_CHECKED_ROW = 16384


class Check(NamedTuple):
    """What a row's values must satisfy."""

    #: Each magnitude lies below this. For a product's weights, the sum for each output does.
    most: float | None = math.inf
    is_summed: bool = False
    #: Whether Winograd's method may run only on small values here.
    is_for_patches: bool = False
    #: Whether the values must not all be tiny.
    is_elu: bool = False


def _function(row: Row) -> tuple[Any, ...]:
    """Return the name and parameters of a row's last step, which may be a fused activation."""
    if row.op in PRODUCTS:
        return tuple(row.options[-1] or ("none",))
    return row.options if row.op in ("unary", "binary") else (row.op,)


def _bits(number: float) -> int:
    return max(math.frexp(number)[1], 0) if math.isfinite(number) else _HIGHEST


def _operand_bits(function: tuple[Any, ...], bits: int) -> int:
    """Return how large operands may be for a result below `2**bits`. That is 0 if unknown."""
    name, parameters = function[0], function[1:]
    if name in _SATURATING or (name == "clamp" and max(map(_bits, parameters)) < bits):
        return _HIGHEST
    if name == "clamp":
        return bits if all(math.isinf(p) or _bits(p) < bits for p in parameters) else 0
    if name in ("affine", "leaky_relu", "elu"):
        return bits - 1 - max(map(_bits, parameters))
    if name in ("mul", "square", "matmul"):
        return (bits - (_TERMS if name == "matmul" else 0)) // 2
    if name in ("add", "sub", *_SUMMING):
        return bits - (_TERMS if name in _SUMMING else 1)
    return bits if name in _NEVER_GROWING else 0


def _checks_its_input(row: Row, rows: tuple[Row, ...]) -> bool:
    """Whether this is a normalization that refuses NaN and overflow, as it refuses flat rows."""
    if row.op not in ("layer_norm", "group_norm") or (weight := row.inputs[1]) is None:
        return False
    is_short = row.op == "group_norm" or math.prod(row.options[0]) <= _LONGEST_CHECKED_ROW
    return is_short and rows[weight].op == "weight" and rows[weight].options[1] == "float32"


def _limits(row: Row, rows: tuple[Row, ...], bits: int) -> list[tuple[int | None, int]]:
    """Return the inputs that must be bounded for a result below `2**bits`, with their own bits."""
    if _checks_its_input(row, rows):  # It normalizes n values to less than the root of n.
        return [(row.inputs[1], bits - _TERMS // 2 - 2), (row.inputs[2], bits - 1)]
    bits = _operand_bits(_function(row), bits)
    if row.op in PRODUCTS:
        x, _, bias, residual = row.inputs
        return [(x, bits - _GAIN - 2), (bias, bits - 2), (residual, bits - 2)]
    return [(source, bits) for source in row.inputs]


def _headroom(text: str) -> dict[int, Check]:
    rows, checks, wanted = rows_of(text), dict[Any, Check](), dict[int | None, int]()
    for number, row in reversed(list(enumerate(rows))):
        bits = wanted.get(number)
        if bits and min((b for _, b in _limits(row, rows, bits)), default=0) < _LOWEST:
            checks.setdefault(number, Check(2.0**bits))
            bits = None
        if bits or _function(row)[0] in _LOSING or number in patches_of(text):
            for source, limit in _limits(row, rows, bits or _HIGHEST):
                wanted[source] = max(min(limit, wanted.get(source, limit)), 1)
            if row.op in PRODUCTS:
                checks[row.inputs[1]] = Check(2.0**_GAIN, is_summed=True)
    return checks


def _unsure_results(rows: tuple[Row, ...]) -> list[Any]:
    """Return the results that must be finite to be PyTorch's, and that no normalization checks."""
    unsure = set[int | None]()
    for number, row in enumerate(rows):
        is_reached = not unsure.isdisjoint(row.inputs) and not _checks_its_input(row, rows)
        if is_reached or _function(row)[0] in _UNSURE:
            unsure.add(number)
    return [row.inputs[0] for row in rows if row.op == "output" and row.inputs[0] in unsure]


def _inputs_of_patches(text: str) -> list[int]:
    rows, before = rows_of(text), set[int | None](patches_of(text))
    for number in reversed(range(len(rows))):
        if number in before:
            before.update(rows[number].inputs)
    return [number for number in rows_with(text, "input") if number in before]


@functools.lru_cache(256)
def checks_of(text: str) -> dict[int, Check]:
    """Return the checks by the number of their row."""
    rows = rows_of(text)
    checks = dict.fromkeys(_unsure_results(rows), Check()) | _headroom(text)
    for number in _inputs_of_patches(text):
        checks[number] = checks.get(number, Check())._replace(is_for_patches=True)
    for number, row in enumerate(rows):
        if _function(row)[0] == "elu":
            checks[number] = checks.get(number, Check(None))._replace(is_elu=True)
    return checks


def enforce(check: Check, array: NDArray[Any]) -> None:
    if check.is_elu and magnitude(array[(_SAMPLE,) * array.ndim]) < _FAINT:  # noqa: SIM102
        if 0 < magnitude(array) < _FAINT:
            raise RefusalError("all results of an ELU are tiny")
    if check.most is None:
        return
    if not (largest := magnitude(array)) < check.most:
        raise RefusalError(HUGE)
    if check.is_for_patches and largest > MOST_FOR_PATCHES:
        raise LargeInputError("an input is too large for Winograd's convolution")


def gain(weight: NDArray[Any]) -> float:
    """Return a bound on the sum of the magnitudes of one output's weights, or NaN.

    A transposed convolution has its outputs on the second axis, so both axes count.
    """
    terms: int = weight.size // min(weight.shape[:2])
    if (rough := magnitude(weight) * terms) < 2.0**_GAIN:
        return rough
    with np.errstate(all="ignore"):
        sums = np.abs(weight).reshape(*weight.shape[:2], -1).sum(2, np.float32)
        return float(np.maximum(sums.sum(0).max(), sums.sum(1).max()))
