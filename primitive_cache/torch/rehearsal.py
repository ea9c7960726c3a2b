"""Capture the graph for a batch of one before a request has to wait for it.

Dynamo takes a size of 1 for a constant, and has no way to capture without a call. But the code that
it makes runs the graph first, and `forward`'s other effects afterwards. So a call that ends at the
graph has none.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from primitive_cache.torch import guards, settings

#: A graph with fewer nodes is captured so fast that it can wait until it is needed.
FEWEST_NODES = 100

_PLAIN = type(None), bool, int, float, str


class _CutError(Exception):
    """Ends a rehearsal."""


class _Stage(threading.local):
    is_rehearsing = False


_stage = _Stage()


def _is_batch(x: Any) -> bool:
    """Whether its first row looks to Dynamo as a batch of one would."""
    is_plain = guards.is_strided(x) and x.ndim > 1 and not x.requires_grad
    return is_plain and x.stride(0) == max(x.stride())


def first_of_batch(arguments: Any) -> Any:
    """Return `arguments` with one row of each tensor, or () unless all share a larger batch."""
    try:  # To rebuild any other container would run the user's code.
        leaves, structure = tree_flatten(arguments, lambda x: type(x) not in (tuple, list, dict))
    except RecursionError:
        return ()
    tensors = {id(x): x for x in leaves if type(x) not in _PLAIN}
    if not all(map(_is_batch, tensors.values())):
        return ()
    if len(sizes := set(map(Tensor.__len__, tensors.values()))) != 1 or max(sizes) < 2:
        return ()
    rows = {key: x[:1].detach() for key, x in tensors.items()}
    return tree_unflatten([rows.get(id(leaf), leaf) for leaf in leaves], structure)


def cut_short(graph: Callable[..., Any]) -> Callable[..., Any]:
    """Return `graph`, but ending each rehearsal that reaches it."""

    def run(*arguments: Any) -> Any:
        if _stage.is_rehearsing:
            raise _CutError
        return graph(*arguments)

    return run


def rehearse(watched: CodeType, call: Callable[[], object]) -> bool:
    """Make a `call` that captures `watched`, and return whether it came as far as a graph."""
    from torch._dynamo.convert_frame import register_bytecode_hook

    def check(code: CodeType, new_code: CodeType) -> None:
        names = " ".join(new_code.co_names)  # Python's random numbers are drawn before the graph.
        if code is watched and ("__compiled_fn" not in names or "__gen_rand_values" in names):
            raise RuntimeError("this call could not be ended before its effects")

    try:
        with register_bytecode_hook(check), settings.without_warnings():
            _stage.is_rehearsing = True
            call()
    except Exception as error:  # If a real call fails in the same way, that one will say so.
        return isinstance(error, _CutError)
    finally:
        _stage.is_rehearsing = False
    return False
