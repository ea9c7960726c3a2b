"""Keep NaN from getting lost, and from spreading.

oneDNN's ReLU, clamp, maximum and max pooling turn NaN into a number, and Winograd's convolution
spreads it. So a graph with one of them runs only on values that make none: far from overflow, and
so neither infinite nor NaN.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from primitive_cache.backends.onednn.block import array_at
from primitive_cache.backends.onednn.schedule import Frame
from primitive_cache.errors import LargeInputError, RefusalError
from primitive_cache.graph.nodes import PRODUCTS, VIEWS, Row, patches_of, rows_of
from primitive_cache.ir.tensors import Tensor

#: The square of this is still finite.
MOST = 1e18
#: Winograd's convolution passes 2e-7 of a value on to its neighbours, which a bounded activation
#: would bring to light. Raw pixels stay below this.
MOST_FOR_PATCHES = 256
_LOSING = "relu", "clamp", "hardsigmoid", "maximum", "minimum", "max_pool"
_MAKING = "input", "weight", "div", "power", "softmax"


def _kind(row: Row) -> str:
    if row.op in PRODUCTS and row.options[-1]:
        return str(row.options[-1][0])
    return str(row.options[0]) if row.op in ("unary", "binary") else row.op


@functools.lru_cache(256)
def watched(text: str) -> dict[int, float]:
    """Return the rows whose values must be checked, each with the least that it may hold.

    That is -inf for one that only reaches a softmax, as a mask does.
    """
    rows, least = rows_of(text), dict[int | None, float]()
    for number, row in reversed(list(enumerate(rows))):
        kind = _kind(row)
        if kind not in _LOSING and number not in least and number not in patches_of(text):
            continue
        for at, source in enumerate(row.inputs):
            is_masking = kind == "softmax" or (kind == "attention" and at == 3)
            passes = kind in ("add", "cast", *VIEWS) and least[number] == -math.inf
            bound = -math.inf if is_masking or passes else -MOST
            least[source] = max(bound, least.get(source, bound))
    return {n: bound for n, bound in least.items() if n is not None and _kind(rows[n]) in _MAKING}


def check(tensor: Tensor, least: float, is_for_patches: bool, frame: Frame) -> None:
    array = array_at(frame.addresses, tensor)
    with np.errstate(all="ignore"):
        high, low = array.max(), 0 if least == -math.inf else array.min()
        if not (high <= MOST and low >= least):
            raise RefusalError("a value is NaN, infinite or huge")
        if is_for_patches and max(high, -low) > MOST_FOR_PATCHES:
            raise LargeInputError("an input is too large for Winograd's convolution")
