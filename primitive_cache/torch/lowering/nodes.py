"""What the nodes of a graph from Dynamo are: their names, sizes and storages."""

from __future__ import annotations

import inspect
import operator
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.nn import functional

_HOMES = functional, torch, operator, torch.special
_KERNELS = {kernel.__module__ for kernel in (functional.linear, torch.linalg.norm, torch.fft.fft)}
Symbolic = SymInt | torch.SymBool | torch.SymFloat
_ATEN = torch.ops.aten
# PyTorch 2.14 records these properties as operators.
_PROPERTIES = {_ATEN.numpy_T: ".T", _ATEN.mT: ".mT", _ATEN.matrix_H: ".H", _ATEN.mH: ".mH"}
_ALIASES = {"truediv": "div", "true_divide": "div", "multiply": "mul", "concat": "cat"}
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
RECURRENCES = "lstm", "gru", "rnn_tanh", "rnn_relu"
AUGMENTED = {f"i{name}" for name in (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift")}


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
    # The functions of `functional` call kernels such as `pad` by their inner names.
    is_known |= inspect.isbuiltin(node.target) and node.target.__module__ in _KERNELS
    return name if node.op == "call_function" and is_known else ""


def called(node: fx.Node) -> str:
    """Return the name of what a node calls, be it PyTorch's or not, without an overload."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return spelling(node) or str(name).partition(".")[0]


def is_built_in(node: fx.Node) -> bool:
    """Whether a node calls PyTorch's own code, if only by an inner name with other arguments."""
    home = str(getattr(node.target, "__module__", ""))
    is_native = inspect.isbuiltin(node.target) and home.startswith("torch.")
    return bool(spelling(node)) or is_native or home.endswith("ops.aten")


def definitions(graph: fx.Graph) -> list[tuple[Any, str]]:
    """Return each place in PyTorch where a patch would change one of a graph's operations."""
    names = {name for node in graph.nodes for name in (called(node), name_of(node))} - {""}
    places = [(home, name) for name in sorted(names) for home in (functional, torch, Tensor)]
    places += [(Tensor, f"__{name}__") for name in sorted(names)]
    return [place for place in places if inspect.isroutine(getattr(*place, None))]


def name_of(node: fx.Node) -> str:
    """Return one name for all spellings of an operation, in place or not."""
    name = spelling(node)
    name = name[1:] if name in AUGMENTED else name.removesuffix("_")
    return _ALIASES.get(name, name)


def is_transformed(value: Any) -> bool:
    """Whether this is a tensor within `vmap` or its like, which hides its memory."""
    return isinstance(value, Tensor) and torch.func.debug_unwrap(value, recurse=False) is not value


def storage(node: Any) -> int | None:
    if isinstance(node, fx.Node) and "storage" in node.meta:
        return int(node.meta["storage"])
    value = example(node)
    value = value[0] if isinstance(value, tuple | list) and value else value
    is_strided = isinstance(value, Tensor) and value.layout is torch.strided
    return id(value.untyped_storage()) if is_strided and not is_transformed(value) else None


def storages(node: fx.Node) -> set[int]:
    """Return those of all its results."""
    value = example(node)
    found = map(storage, value) if isinstance(value, tuple | list) else ()
    return {own for own in (storage(node), *found) if own is not None}


def is_view(node: fx.Node) -> bool:
    """Whether a result shares the memory of a tensor that the node reads, and does not write."""
    given = {storage(n) for n in node.all_input_nodes if isinstance(example(n), Tensor)}
    return not node.meta.get("is_private_write") and not storages(node).isdisjoint(given)


def size_of(size: Any) -> Any:
    """Return a number, or a SymPy expression. Comparing those adds no guard."""
    size = example(size)
    if isinstance(size, SymInt):
        return int(expr) if (expr := size.node.expr).is_number else expr
    return size


def hint_of(number: Any) -> Any:
    """Return what a size was in the captured call, or None if it depends on the data."""
    is_symbolic = isinstance(number, Symbolic)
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


def dtype_of(node: Any) -> str | None:
    """Return the name of an ordinary CPU tensor's dtype."""
    value = example(node)
    is_plain = (
        isinstance(value, Tensor)
        and getattr(value, "fake_mode", None) is not None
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
