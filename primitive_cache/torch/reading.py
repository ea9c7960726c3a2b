"""What the nodes of a graph from Dynamo are: their names, sizes, aliases and side effects."""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.nn import functional

_HOMES = functional, torch, operator, torch._C._nn, torch.special
_Symbolic = SymInt | torch.SymBool | torch.SymFloat
_ATEN = torch.ops.aten
# PyTorch 2.14 records these properties as operators.
_PROPERTIES = {_ATEN.numpy_T: ".T", _ATEN.mT: ".mT", _ATEN.matrix_H: ".H", _ATEN.mH: ".mH"}
_ALIASES = {"truediv": "div", "true_divide": "div", "multiply": "mul", "concat": "cat"}
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
_AUGMENTED = {f"i{name}" for name in (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift")}
# These write to an argument, though nothing in their names says so.
_WRITERS = "setitem", "__setitem__", "instance_norm", "embedding_bag", "backward", "setattr"
_PRIVATE_WRITER = re.compile("_[^_].*_|__i(?!nvert).*__")
_TENSORS = "Tensor", "Optional[Tensor]"
_RESHAPERS = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "resize_"}
_RESHAPERS |= {"resize_as_", "as_strided_", "set_", "detach_", "requires_grad_"}
_RESHAPERS |= {"shallow_copy_data_"}  # `x.data = y`, which is `set_` before PyTorch 2.14.


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def spelling(node: fx.Node) -> str:
    """Return the name of a tensor's method or of a function of PyTorch's own, or else ""."""
    if node.op == "call_method":
        return str(node.target) if isinstance(example(node.args[0]), Tensor) else ""
    name = getattr(node.target, "__name__", "")
    if node.op == "call_function" and node.target is getattr:
        return f".{node.args[1]}"
    if node.target in _PROPERTIES:
        return _PROPERTIES[node.target]
    is_known = any(getattr(home, name, None) is node.target for home in _HOMES)
    return name if node.op == "call_function" and is_known else ""


def called(node: fx.Node) -> str:
    """Return the name of whatever a node calls, without an overload. It may be anyone's."""
    return spelling(node) or getattr(node.target, "__name__", "").partition(".")[0]


def is_built_in(node: fx.Node) -> bool:
    """Whether a node calls PyTorch's own code, if only by an inner name with other arguments."""
    home = str(getattr(node.target, "__module__", ""))
    return bool(spelling(node)) or home.startswith(("torch._C._", "torch._ops.aten"))


def name_of(node: fx.Node) -> str:
    """Return one name for all spellings of an operation, in place or not."""
    name = spelling(node)
    name = name[1:] if name in _AUGMENTED else name.removesuffix("_")
    return _ALIASES.get(name, name)


def is_in_place(node: fx.Node) -> bool:
    """Whether a node overwrites its first argument, and returns it."""
    name = spelling(node)
    if name in _AUGMENTED:
        return isinstance(example(node.args[0]), Tensor)
    is_asked = node.kwargs.get("inplace") or (len(node.args) > 1 and node.args[-1] is True)
    if is_asked and getattr(functional, name, None) is node.target and "dropout" not in name:
        return bool(storage(node) == storage(node.args[0] if node.args else None))
    return name.endswith("_") and name not in ("and_", "or_", "not_", "is_") and name[0] != "_"


def only_rebinds(node: fx.Node) -> bool:
    """Whether a node is an augmented assignment that makes a new object, as `n += x` does."""
    if (name := spelling(node)) not in _AUGMENTED:
        return False
    return name == "imatmul" or isinstance(example(node.args[0]), int | float | _Symbolic)


def is_pure(node: fx.Node) -> bool:
    """Whether a node is known to change no tensor and no setting."""
    name, value = spelling(node), example(node)
    if not name or name in _WRITERS or "out" in node.kwargs or is_in_place(node):
        return False
    if _PRIVATE_WRITER.fullmatch(name) or (node.kwargs.get("inplace") and not is_idle(node)):
        return False
    if _is_declared_to_write(name):
        return False
    if "batch_norm" in name:
        return name == "batch_norm" and _argument(node, 5, "training") is False
    if name == "embedding":
        return _argument(node, 3, "max_norm") is None
    if "dropout" in name or name == "rrelu":
        return bool(storage(node) != storage(node.args[0] if node.args else None))
    return isinstance(value, Tensor | tuple | list | _Symbolic)


@functools.cache
def _is_declared_to_write(name: str) -> bool:
    """Whether the schema of an operator by this name marks a tensor, other than `out`."""
    return name.isidentifier() and any(
        argument.is_write and not argument.is_out and str(argument.type).startswith(_TENSORS)
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        for argument in schema.arguments
    )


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
    """After such a node, the examples of earlier ones no longer hold."""
    return called(node) in _RESHAPERS or "out" in node.kwargs


def is_transformed(value: Any) -> bool:
    """Whether this is a tensor within `vmap` or its like, which hides its memory."""
    return isinstance(value, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def storage(node: Any) -> int | None:
    if isinstance(node, fx.Node) and "storage" in node.meta:
        return int(node.meta["storage"])
    value = example(node)
    value = value[0] if isinstance(value, tuple | list) and value else value
    is_strided = isinstance(value, Tensor) and value.layout is torch.strided
    return int(value.untyped_storage()._cdata) if is_strided and not is_transformed(value) else None


def size_of(size: Any) -> Any:
    """Return a number, or a SymPy expression. Comparing those adds no guard."""
    size = example(size)
    if isinstance(size, SymInt):
        return int(expr) if (expr := size.node.expr).is_number else expr
    return size


def hint_of(number: Any) -> Any:
    """Return what a size was in the captured call, or None if it depends on the data."""
    is_symbolic = isinstance(number, SymInt | torch.SymFloat | torch.SymBool)
    return number.node.hint if is_symbolic else number


def shape_of(node: Any) -> tuple[Any, ...]:
    return tuple(map(size_of, example(node).shape))


def symbols_of(*sizes: Any) -> frozenset[Any]:
    return frozenset(symbol for size in sizes for symbol in getattr(size, "free_symbols", ()))


def is_exact(size: Any) -> bool:
    """Whether a size's expression can compute it. SymPy merges floats, and so rounds otherwise."""
    if isinstance(size, tuple):
        return all(map(is_exact, size))
    return not (hasattr(size, "atoms") and any(atom.is_Float for atom in size.atoms()))


def is_map(node: fx.Node) -> bool:
    """Whether a result has channels, and a height and width that vary."""
    shape = shape_of(node)
    return len(shape) == 4 and bool(symbols_of(*shape[2:])) and not symbols_of(shape[1])


def dtype_of(node: Any) -> str | None:
    """Return the name of an ordinary CPU tensor's dtype."""
    value = example(node)
    is_plain = (
        isinstance(value, torch._subclasses.FakeTensor)
        and value.device.type == "cpu"
        and value.layout is torch.strided
        and not (value.is_nested or value.is_neg())
    )
    return str(value.dtype).removeprefix("torch.") if is_plain else None


def dense_order(node: fx.Node) -> tuple[int, ...] | None:
    """Return a result's axes from outermost to innermost, or None if it has gaps or is empty."""
    value = example(node)
    shape, strides = (list(map(hint_of, numbers)) for numbers in (value.shape, value.stride()))
    if None in shape or None in strides or 0 in shape:
        return None
    order, step = sorted(range(len(shape)), key=lambda a: (-strides[a], shape[a] == 1)), 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != step:
            return None
        step *= shape[axis]
    return tuple(order)


def make_writes_explicit(graph: fx.Graph) -> tuple[set[fx.Node], set[int | None]]:
    """Return the nodes in place that nobody can tell from pure ones, and other written storages.

    Whoever used the target of such a node afterwards now uses the node.
    """
    position = {node: at for at, node in enumerate(graph.nodes)}
    aliases: dict[int | None, list[fx.Node]] = defaultdict(list)
    harmless, written = set(), set()
    for node in graph.nodes:
        if node.op.startswith("call") and not is_pure(node):
            target: Any = node.args[0] if node.args and is_in_place(node) else None
            earlier = aliases[storage(target)] if target else []
            is_private = bool(earlier) and all(
                alias.op.startswith("call")
                and spelling(alias)
                and (alias is target or all(position[u] <= position[node] for u in alias.users))
                for alias in earlier
            )
            if is_private and storage(node) == storage(target):
                harmless.add(node)
                for user in [user for user in target.users if position[user] > position[node]]:
                    user.replace_input_with(target, node)
            else:
                written |= set(map(storage, [target] if target else node.all_input_nodes))
        aliases[storage(node)].append(node)
    return harmless, written
