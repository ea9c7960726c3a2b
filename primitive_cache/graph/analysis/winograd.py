"""Decide which of a graph's convolutions Winograd's method may compute."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from primitive_cache.graph.ir import Graph, Node, analysis
from primitive_cache.ir import winograd
from primitive_cache.ir.tensors import Dims

_LEAST_SHARE = 0.6  # The least share of all filters' weights that Winograd's method must take.
_LEAST_BIAS = 1e-5  # Over the norm of its filter, which is the result's scale for inputs near 1.


@analysis
def patches_of(graph: Graph) -> dict[Node, Dims]:
    """Return the patch of each such node.

    Its maps are channels-last, which slows other convolutions. So there must be few of those.
    """
    patches, sizes = {}, {}
    for node in graph.with_op("convolution"):
        weight, form = node.inputs[1].options, node.filter
        sizes[node] = prod(weight.shape)
        is_plain = form.output_padding is None and node.options.lopsided is None
        is_free = is_plain and weight.dtype == "float32" and not weight.is_direct
        is_free = is_free and node.options.precision is None
        if is_free and (patch := winograd.patch_for(weight.shape, form.window, form.groups)):
            patches[node] = patch
    taken = sum(map(sizes.__getitem__, patches))
    return patches if taken >= _LEAST_SHARE * sum(sizes.values()) else {}


def hides_rounding(weight: Any, bias: Any) -> bool:
    """Whether no output is 0 or tiny where the input is 0.

    The plain convolution gives exactly the bias there, and Winograd's adds the rounding errors of
    the whole patch. A model may test such a result for 0, or normalize it.
    """
    if bias is None:
        return False
    rows = weight.reshape(len(weight), -1)
    return bool((np.abs(bias) >= _LEAST_BIAS * np.sqrt(np.einsum("oi,oi->o", rows, rows))).all())
