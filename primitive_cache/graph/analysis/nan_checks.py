"""Decide which of a graph's values are checked at each call, so that NaN spreads as in PyTorch.

oneDNN's ReLU, clamp, maximum and max pooling turn NaN into a number, and Winograd's convolution
spreads it too far. So no NaN may reach them, not even one that an overflow has made. Each operation
lets a magnitude grow by a known number of bits at most. Going back from those operations, a value
is checked where its headroom runs out, or where its growth is unknown. A plan whose check fails
refuses the call.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primitive_cache.backends.onednn.extremes import magnitude
from primitive_cache.errors import LargeInputError, RefusalError
from primitive_cache.graph.analysis.winograd import patches_of
from primitive_cache.graph.ir import Graph, Node, analysis
from primitive_cache.graph.ops import PRODUCTS, Growth, Nan

#: Winograd's convolution passes 2e-7 of a value on to its neighbours, which a bounded activation
#: would bring to light. Raw pixels stay below this.
MOST_FOR_PATCHES = 256
HUGE = "a value is NaN, infinite or huge"

# These are powers of two. The highest leaves room for the sums within Winograd's method.
_HIGHEST, _LOWEST = 116, 30
_GAIN = 16  # The most that the magnitudes of one output's weights may add up to.
_TERMS = 31  # No tensor has more elements.

_MOST_IN_PADDING = 2.0**20
_LONGEST_CHECKED_ROW = 16384
# The operands of these say nothing about how large their results are.
_RESCALING = "result", "embedding", "recurrence", "softmax", "layer_norm", "rms_norm", "group_norm"


class Check(NamedTuple):
    """What a node's values must satisfy."""

    #: Each magnitude lies below this. For a product's weights, the sum for each output does.
    most: float = math.inf
    is_summed: bool = False
    #: Whether Winograd's method may run only on small values here.
    is_for_patches: bool = False


def _bits(number: float) -> int:
    return max(math.frexp(number)[1], 0) if math.isfinite(number) else _HIGHEST


def _operand_bits(node: Node, bits: int) -> int:
    """Return how large operands may be for a result below `2**bits`. That is 0 if unknown."""
    growth, parameters = node.traits.growth, node.function[1:] if node.function else (0,)
    largest = max(map(_bits, parameters))
    if growth is Growth.CLAMPED and largest >= bits:
        return bits if all(math.isinf(p) or _bits(p) < bits for p in parameters) else 0
    return {
        Growth.UNKNOWN: 0,
        Growth.NONE: bits,
        Growth.SATURATING: _HIGHEST,
        Growth.CLAMPED: _HIGHEST,
        Growth.SCALED: bits - 1 - largest,
        Growth.ADDED: bits - 1,
        Growth.SUMMED: bits - _TERMS,
        Growth.MULTIPLIED: bits // 2,
        Growth.CONTRACTED: (bits - _TERMS) // 2,
    }[growth]


def _checks_its_input(node: Node) -> bool:
    """Whether this is a normalization that refuses NaN and overflow, as it refuses flat rows."""
    if node.op not in ("layer_norm", "group_norm") or (weight := node.inputs[1]) is None:
        return False
    is_short = node.op == "group_norm" or math.prod(node.options.shape) <= _LONGEST_CHECKED_ROW
    return is_short and weight.op == "weight" and weight.options.dtype == "float32"


def _limits(node: Node, bits: int) -> list[tuple[Node | None, int]]:
    """Return the inputs that must be bounded for a result below `2**bits`, with their own bits."""
    if _checks_its_input(node):  # It normalizes n values to less than the root of n.
        return [(node.inputs[1], bits - _TERMS // 2 - 2), (node.inputs[2], bits - 1)]
    bits = _operand_bits(node, bits)
    if node.op in PRODUCTS:
        x, _, bias, residual = node.inputs
        return [(x, bits - _GAIN - 2), (bias, bits - 2), (residual, bits - 2)]
    is_gather = node.op in ("unpad", "repad")
    return [(source, bits) for source in node.inputs[: 1 if is_gather else None]]


def _headroom(graph: Graph) -> dict[Node, Check]:
    checks, wanted = dict[Node, Check](), dict[Node | None, int]()
    for node in reversed(graph.nodes):
        bits = wanted.get(node)
        if bits and min((b for _, b in _limits(node, bits)), default=0) < _LOWEST:
            checks.setdefault(node, Check(2.0**bits))
            bits = None
        if bits or node.traits.nan is Nan.LOSES or node in patches_of(graph):
            limits = _limits(node, bits or _HIGHEST)
            if not bits and node.traits.growth is Growth.UNKNOWN:  # Any finite operand will do.
                limits = [(source, _HIGHEST) for source in node.inputs]
            for source, limit in limits:
                wanted[source] = max(min(limit, wanted.get(source, limit)), 1)
            if node.op in PRODUCTS:
                checks[node.inputs[1]] = Check(2.0**_GAIN, is_summed=True)
    return checks


def _unsure_results(graph: Graph) -> list[Node]:
    """Return the values that must be finite to be PyTorch's, and that no normalization checks."""
    unsure, leaving = set[Node](), list[Node]()
    for node in graph.nodes:
        reaching = [source for source in node.inputs if source in unsure]
        if node.op in ("output", "call", "update"):
            leaving += reaching
        elif (reaching and not _checks_its_input(node)) or node.traits.nan is Nan.UNSURE:
            unsure.add(node)
    return leaving


def _with_dropped_rows(graph: Graph) -> list[Node]:
    """Return the values whose padded positions are left out first.

    PyTorch would pass a NaN or an overflow there on to the real positions.
    """
    found, later = [], set[Node | None]()
    indices = {node.inputs[1] for node in graph.with_op("embedding")}
    for node in graph.nodes:
        if node.op == "unpad" and node not in indices and (source := node.inputs[0]) not in later:
            found += [] if _checks_its_input(source) else [source]
        if node.op == "unpad" or any(n in later for n in node.inputs):
            later.add(node)
    return found


def _inputs_of_patches(graph: Graph) -> list[Node]:
    before = set(patches_of(graph))
    for node in reversed(graph.nodes):
        if node in before and node.op not in _RESCALING:
            before.update(node.inputs[:3] if node.op == "attention" else node.inputs)
    return [node for node in graph.nodes if node in before and node.op in ("input", "result")]


@analysis
def checks_of(graph: Graph) -> dict[Node, Check]:
    checks = dict.fromkeys(_unsure_results(graph), Check()) | _headroom(graph)
    for node in _with_dropped_rows(graph):
        checks[node] = Check(min(checks.get(node, Check()).most, _MOST_IN_PADDING))
    for node in _inputs_of_patches(graph):
        checks[node] = checks.get(node, Check())._replace(is_for_patches=True)
    return checks


def enforce(check: Check, array: NDArray[Any]) -> None:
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
