"""Which nodes of a graph from Dynamo write to a tensor, or have another effect."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from primitive_cache.torch.lowering.nodes import (
    AUGMENTED,
    Symbolic,
    called,
    example,
    spelling,
    storage,
)

# These write to an argument, though nothing in their names says so.
_WRITERS = "setitem", "__setitem__", "instance_norm", "backward", "setattr"
_PRIVATE_WRITER = re.compile("_[^_].*_|__i(?!nvert).*__")
_TENSORS = "Tensor", "Optional[Tensor]"
#: `x.data = y` is the first before PyTorch 2.14, and the second from then on.
REBINDERS = {"set_", "shallow_copy_data_"}
_RESHAPERS = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "resize_"}
_RESHAPERS |= {"resize_as_", "as_strided_", "detach_", "requires_grad_", *REBINDERS}
_RANDOM = re.compile(
    "rand|dropout|gumbel|fractional|normal(_|$)|bernoulli|poisson$|nomial|standard_gamma|dirichlet"
    "|lowrank|uniform|exponential|cauchy|geometric|rrelu"
)


#: Whether each of these uses its dropout.
_DROPPING: dict[str, Callable[[fx.Node], bool]] = {
    "scaled_dot_product_attention": lambda node: _argument(node, 4, "dropout_p") not in (None, 0),
    "multi_head_attention_forward": lambda node: _argument(node, 13, "training") is not False,
    **dict.fromkeys(
        ("lstm", "gru", "rnn_tanh", "rnn_relu"),
        lambda node: (
            _argument(node, 5, "dropout") != 0 and _argument(node, 6, "train") is not False
        ),
    ),
}


def is_in_place(node: fx.Node) -> bool:
    """Whether a node overwrites its first argument, and returns it."""
    name = spelling(node)
    if name in AUGMENTED:
        return isinstance(example(node.args[0]), Tensor)
    is_asked = node.kwargs.get("inplace") or (len(node.args) > 1 and node.args[-1] is True)
    if is_asked and getattr(functional, name, None) is node.target and "dropout" not in name:
        return bool(storage(node) == storage(node.args[0] if node.args else None))
    return name.endswith("_") and name not in ("and_", "or_", "not_", "is_") and name[0] != "_"


def only_rebinds(node: fx.Node) -> bool:
    """Whether a node is an augmented assignment that makes a new object, as `n += x` does."""
    if (name := spelling(node)) not in AUGMENTED:
        return False
    return name == "imatmul" or isinstance(example(node.args[0]), int | float | Symbolic)


def is_pure(node: fx.Node) -> bool:
    """Whether a node is known to change no tensor and no setting."""
    if node.meta.get("is_pure"):
        return True
    name, value = spelling(node), example(node)
    if called(node) == "_log_api_usage_once" or name == "not_":
        return True
    if name == "instance_norm" and node.target is functional.instance_norm:
        return not (_argument(node, 1, "running_mean") or _argument(node, 2, "running_var"))
    if not name or name in _WRITERS or "out" in node.kwargs or is_in_place(node):
        return False
    if _PRIVATE_WRITER.fullmatch(name) or (node.kwargs.get("inplace") and not is_idle(node)):
        return False
    if _is_declared_to_write(name):
        return False
    if "batch_norm" in name:
        return name == "batch_norm" and _argument(node, 5, "training") is False
    if name in ("embedding", "embedding_bag") and node.target is getattr(functional, name):
        return _argument(node, 3, "max_norm") is None
    if "dropout" in name or name == "rrelu":
        return bool(storage(node) != storage(node.args[0] if node.args else None))
    return isinstance(value, Tensor | tuple | list | Symbolic)


@functools.cache
def _is_declared_to_write(name: str) -> bool:
    """Whether the schema of an operator by this name marks a tensor, other than `out`."""
    return any(
        argument.is_write and not argument.is_out and str(argument.type).startswith(_TENSORS)
        for argument in _declared_arguments(getattr(torch.ops.aten, name, None))
    )


def _declared_arguments(packet: Any) -> list[Any]:
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return [a for name in overloads for a in getattr(packet, name)._schema.arguments]


def _only_reads(target: Any) -> bool:
    """Whether this is a library's own operator, and its schema marks no argument as written."""
    packet = getattr(target, "overloadpacket", target)
    is_custom = not str(getattr(packet, "__module__", "")).endswith("ops.aten")
    arguments = _declared_arguments(packet) if is_custom else []
    return bool(arguments) and not any(argument.is_write for argument in arguments)


def _argument(node: fx.Node, position: int, name: str) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name)


def is_idle(node: fx.Node) -> bool:
    """Whether a node returns its first argument, unchanged."""
    name = spelling(node)
    if name.startswith("dropout") and node.args:
        return _argument(node, 2, "training") is False or _argument(node, 1, "p") == 0
    is_same = bool(node.args) and example(node) is example(node.args[0])
    return is_same and name in ("contiguous", "to", "float", "bfloat16", "type", "type_as", "cpu")


def changes_shapes(node: fx.Node) -> bool:
    """Whether a node changes a tensor's shape in place, which makes earlier examples wrong."""
    return called(node) in _RESHAPERS or "out" in node.kwargs


def may_draw(node: fx.Node) -> bool:
    """Whether a node may draw random numbers."""
    if (name := spelling(node)) in _DROPPING:
        return _DROPPING[name](node)
    return bool(_RANDOM.search(called(node))) and not is_idle(node)


def written_storages(nodes: Iterable[fx.Node]) -> set[int | None]:
    """Return the storages that any of these nodes may write to."""
    written: set[int | None] = set()
    for node in nodes:
        if node.op.startswith("call") and not is_pure(node) and not is_idle(node):
            if _only_reads(node.target):
                continue
            is_known = node.args and is_in_place(node)
            written.update(map(storage, node.args[:1] if is_known else node.all_input_nodes))
    return written - {None}
