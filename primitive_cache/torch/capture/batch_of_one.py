"""The arguments for capturing a batch of one, before a request has to wait for that.

Dynamo takes a size of 1 for a constant, so such a batch needs a graph of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from primitive_cache.torch import eligibility

#: A graph with fewer nodes is captured so fast that it can wait until it is needed.
FEWEST_NODES = 100

_PLAIN = type(None), bool, int, float, str


def _is_batch(x: Any) -> bool:
    """Whether its first row looks to Dynamo as a batch of one would."""
    is_plain = eligibility.is_strided(x) and x.ndim > 1 and not x.requires_grad
    return is_plain and x.stride(0) == max(x.stride())


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """To rebuild any other container would run the user's code."""
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)
    return value if type(value) in _PLAIN else function(value)


def first_row(arguments: Any) -> Any:
    """Return `arguments` with one row of each tensor, or () unless all share a larger batch."""
    tensors: dict[int, Any] = {}
    try:
        _mapped(lambda x: tensors.setdefault(id(x), x), arguments)
    except RecursionError:
        return ()
    if not all(map(_is_batch, tensors.values())):
        return ()
    if len(sizes := set(map(Tensor.__len__, tensors.values()))) != 1 or max(sizes) < 2:
        return ()
    rows = {key: x[:1].detach() for key, x in tensors.items()}
    return _mapped(lambda x: rows[id(x)], arguments)
