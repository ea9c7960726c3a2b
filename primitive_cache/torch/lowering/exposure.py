"""Find the convolutions whose rounding a model could bring to light.

A plain convolution gives equal results for equal windows, and exactly its bias for a window of
zeros. Winograd's method does neither.
"""

from __future__ import annotations

import re

from torch import Tensor, fx

from primitive_cache.torch.lowering.nodes import called, example

_STEPPING = re.compile("(sign|sgn|floor|ceil|round|trunc|heaviside|threshold)_?$")
_READING_NO_VALUE = re.compile("^new_|_like$")


def _dtypes_are_float(node: fx.Node) -> list[bool]:
    value = example(node)
    values = value if isinstance(value, tuple | list) else (value,)
    return [x.is_floating_point() for x in values if isinstance(x, Tensor)]


def _decides(node: fx.Node) -> bool:
    """Whether a node makes booleans, indices or steps, which a broken tie would change."""
    is_discrete = not all(_dtypes_are_float(node)) and not _READING_NO_VALUE.search(called(node))
    return is_discrete or bool(_STEPPING.match(called(node)))


def exposed_convolutions(graph: fx.Graph) -> set[fx.Node]:
    """Return those that lead to such a node, and those whose bias may be subtracted again."""
    deciding: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in deciding or _decides(node):
            deciding.update(n for n in node.all_input_nodes if any(_dtypes_are_float(n)))

    def shares_bias(node: fx.Node) -> bool:
        bias = node.args[2] if len(node.args) > 2 else node.kwargs.get("bias")
        return isinstance(bias, fx.Node) and len(bias.users) > 1

    convolutions = (node for node in graph.nodes if called(node) == "conv2d")
    return {node for node in convolutions if node in deciding or shares_bias(node)}
