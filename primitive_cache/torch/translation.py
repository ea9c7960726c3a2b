"""PyTorch's operations as nodes of our graphs.

Each function here takes an operation's arguments, and returns a node whose leaves are still
Dynamo's. It raises `RefusalError` for a case that we lack. To add an operation, add one.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from primitive_cache.errors import RefusalError
from primitive_cache.graph.nodes import Node
from primitive_cache.torch.reading import dtype_of, example, name_of, shape_of, size_of

Translation = Callable[..., Node]
_TRANSLATIONS: dict[str, tuple[Translation, inspect.Signature]] = {}
RESHAPES = "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"
SPLITS = "split", "chunk", "unbind"


class Fixed(NamedTuple):
    """An operand that must be made of weights alone. A plan reads it packed, or transposed."""

    node: fx.Node
    is_transposed: bool = False


def translate(node: fx.Node) -> Node | None:
    if (found := _TRANSLATIONS.get(name_of(node))) is None:
        return None
    function, signature = found
    try:
        signature.bind(node, *node.args, **node.kwargs)
    except TypeError:
        return None
    try:
        return function(node, *node.args, **node.kwargs)
    except RefusalError:
        return None


def _translates(*names: str) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        _TRANSLATIONS.update(dict.fromkeys(names, (function, inspect.signature(function))))
        return function

    return register


def _require(condition: object) -> None:
    if not condition:
        raise RefusalError


def _number(value: Any) -> float:
    _require(type(value) in (int, float) and abs(value) < 1e30)
    return float(value)


def _integers(value: Any, count: int | None = None) -> tuple[int, ...]:
    values = tuple(map(size_of, value if isinstance(value, tuple | list) else (value,)))
    _require(all(type(n) is int for n in values))
    return values * count if count and len(values) == 1 else values


def _axis(x: fx.Node, axis: Any) -> int:
    _require(type(axis) is int and shape_of(x))
    return int(axis % len(shape_of(x)))


def _is_tensor(value: Any) -> bool:
    return isinstance(example(value), Tensor)


@_translates(*RESHAPES)
def _reshape(node: fx.Node, input: Any, *sizes: Any, **options: Any) -> Node:
    return Node("reshape", [input], (shape_of(node),))


@_translates("expand", "broadcast_to")
def _expand(node: fx.Node, input: Any, *sizes: Any) -> Node:
    return Node("expand", [input], (shape_of(node),))


@_translates("permute")
def _permute(node: fx.Node, input: Any, *axes: Any) -> Node:
    axes = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes  # type: ignore[assignment]
    _require(len(axes) == len(shape_of(input)))
    return Node("permute", [input], (tuple(_axis(input, axis) for axis in axes),))


@_translates("transpose", "swapaxes", "t")
def _transpose(node: fx.Node, input: Any, dim0: Any = 0, dim1: Any = -1) -> Node:
    axes, first, second = list(range(len(shape_of(input)))), _axis(input, dim0), _axis(input, dim1)
    axes[first], axes[second] = second, first
    return Node("permute", [input], (tuple(axes),))


@_translates("getitem")
def _item(node: fx.Node, input: Any, index: Any) -> Node:
    if not _is_tensor(input):
        return _piece(node, input, index)
    items = index if isinstance(index, tuple) else (index,)
    axis, rank, result = 0, len(shape_of(input)), input
    for item in items:
        if item is Ellipsis:
            axis += rank - sum(i is not None and i is not Ellipsis for i in items)
        elif isinstance(item, slice):
            ends = item.start, item.stop, item.step
            _require(not any(map(_is_tensor, ends)))
            if ends != (None, None, None):
                result = Node("slice", [result], (axis, *map(size_of, ends)))
            axis += 1
        elif item is not None:
            _require(type(example(item)) in (int, torch.SymInt))
            result = Node("select", [result], (axis, size_of(item)))
    return Node("reshape", [result], (shape_of(node),))


def _piece(node: fx.Node, pieces: fx.Node, index: Any) -> Node:
    _require(name_of(pieces) in SPLITS and type(index) is int and pieces.args)
    whole: Any = pieces.args[0]
    given = pieces.args[1:] if name_of(pieces) == "unbind" else pieces.args[2:]
    axis = _axis(whole, given[0] if given else pieces.kwargs.get("dim", 0))
    if name_of(pieces) == "unbind":
        return Node("select", [whole], (axis, index))
    lengths = [size_of(piece.shape[axis]) for piece in example(pieces)]
    end = list(itertools.accumulate(lengths))[index]
    return Node("slice", [whole], (axis, end - lengths[index], end, 1))


@_translates("to", "float", "bfloat16", "type")
def _cast(node: fx.Node, input: Any, *arguments: Any, **options: Any) -> Node:
    return Node("cast", [input], (dtype_of(node),))


@_translates("linear")
def _linear(node: fx.Node, input: Any, weight: Any, bias: Any = None) -> Node:
    _require(len(shape_of(weight)) == 2 and (not bias or shape_of(bias) == shape_of(weight)[:1]))
    return Node("linear", [input, Fixed(weight), bias and Fixed(bias), None], (None,))


@_translates("addmm")
def _addmm(node: fx.Node, input: Any, mat1: Any, mat2: Any) -> Node:
    _require(shape_of(input) == shape_of(mat2)[1:])
    return Node("linear", [mat1, Fixed(mat2, True), Fixed(input), None], (None,))


@_translates("matmul", "mm", "bmm")
def _matmul(node: fx.Node, input: Any, other: Any) -> Node:
    if other.meta.get("is_fixed") and len(shape_of(other)) == 2:
        return Node("linear", [input, Fixed(other, True), None, None], (None,))
    return Node("matmul", [input, other])


@_translates("conv1d", "conv2d")
def _convolution(
    node: fx.Node,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    *,
    extra: Any = None,
) -> Node:
    rank = len(shape_of(weight)) - 2
    geometry = (
        rank,
        _integers(stride, rank),
        padding if isinstance(padding, str) else _integers(padding, rank),
        _integers(dilation, rank),
        *_integers(groups),
        None if extra is None else _integers(extra, rank),
    )
    return Node("convolution", [input, Fixed(weight), bias and Fixed(bias), None], (geometry, None))


@_translates("conv_transpose1d", "conv_transpose2d")
def _transposed(
    node: fx.Node,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Node:
    arguments = input, weight, bias, stride, padding, dilation, groups
    return _convolution(node, *arguments, extra=output_padding)


@_translates("scaled_dot_product_attention")
def _attention(
    node: fx.Node,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Node:
    _require(dropout_p == 0 and type(is_causal) is type(enable_gqa) is bool)
    _require(shape_of(node)[:-1] == shape_of(query)[:-1])
    options = is_causal, None if scale is None else _number(scale), enable_gqa
    return Node("attention", [query, key, value, attn_mask], options)


def _unary(x: Any, name: str, alpha: float = 0.0, beta: float = 0.0) -> Node:
    return Node("unary", [x], (name, alpha, beta))


@_translates("relu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "abs", "square")
def _activation(node: fx.Node, input: Any, inplace: Any = False) -> Node:
    return _unary(input, name_of(node))


@_translates("gelu")
def _gelu(node: fx.Node, input: Any, approximate: str = "none") -> Node:
    return _unary(input, "gelu_tanh" if approximate == "tanh" else "gelu")


@_translates("leaky_relu")
def _leaky(node: fx.Node, input: Any, negative_slope: Any = 0.01, inplace: Any = False) -> Node:
    return _unary(input, "leaky_relu", _nonzero(negative_slope))


@_translates("elu")
def _elu(node: fx.Node, input: Any, alpha: Any = 1.0, inplace: Any = False) -> Node:
    return _unary(input, "elu", _number(alpha))


@_translates("clamp", "clip", "relu6", "hardtanh")
def _clamp(
    node: fx.Node, input: Any, min: Any = None, max: Any = None, inplace: Any = False
) -> Node:
    if name_of(node) == "relu6":
        min, max = 0, 6
    _require(name_of(node) != "hardtanh" or None not in (min, max))
    least, most = (
        -math.inf if min is None else _number(min),
        math.inf if max is None else _number(max),
    )
    _require(least <= most)
    return _unary(input, "clamp", least, most)


@_translates("neg")
def _negative(node: fx.Node, input: Any) -> Node:
    return _unary(input, "affine", -1.0, -0.0)


@_translates("pow", "rsqrt", "sqrt")
def _power(node: fx.Node, input: Any, exponent: Any = None) -> Node:
    exponent = {"rsqrt": -0.5, "sqrt": 0.5}.get(name_of(node), exponent)
    _require(_is_tensor(input) and _number(exponent) in (-0.5, 0.5, 2, 3))
    return (
        _unary(input, "square") if exponent == 2 else _unary(input, "power", 1.0, float(exponent))
    )


def _nonzero(value: Any) -> float:
    _require(abs(_number(value)) > 1e-30)
    return float(value)


@_translates("add", "sub", "mul", "div", "maximum", "minimum")
def _binary(node: fx.Node, input: Any, other: Any) -> Node:
    kind = name_of(node)
    if _is_tensor(input) and _is_tensor(other):
        return Node("binary", [input, other], (kind,))
    is_first = _is_tensor(input)
    x, number = (input, other) if is_first else (other, input)
    if kind == "mul" or (kind == "div" and is_first):
        factor = _nonzero(number)
        return _unary(x, "affine", factor if kind == "mul" else 1 / factor, -0.0)
    _require(kind in ("add", "sub"))
    if kind == "sub" and not is_first:
        return _unary(x, "affine", -1.0, _number(number))
    return _unary(x, "affine", 1.0, _number(number) * (-1 if kind == "sub" else 1))


@_translates("softmax")
def _softmax(node: fx.Node, input: Any, dim: Any, _stacklevel: Any = 3, dtype: Any = None) -> Node:
    return Node("softmax", [input], (_axis(input, dim), False))


def _epsilon(eps: Any) -> float:
    _require(_number(eps) > 1e-30)
    return float(eps)


@_translates("layer_norm")
def _layer_norm(
    node: fx.Node,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Node:
    return Node("layer_norm", [input, weight, bias], (_integers(normalized_shape), _epsilon(eps)))


@_translates("rms_norm")
def _rms_norm(
    node: fx.Node, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Node:
    _require(eps is not None or dtype_of(node) == "float32")
    options = _integers(normalized_shape), None if eps is None else _epsilon(eps)
    return Node("rms_norm", [input, weight], options)


@_translates("group_norm")
def _group_norm(
    node: fx.Node,
    input: Any,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Node:
    return Node("group_norm", [input, weight, bias], (*_integers(num_groups), _epsilon(eps)))


@_translates("batch_norm")
def _batch_norm(
    node: fx.Node,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Node:
    _require(node.target is torch.nn.functional.batch_norm and training is False)
    _require(running_mean and running_var)
    vectors = [vector and Fixed(vector) for vector in (running_mean, running_var, weight, bias)]
    return Node("batch_norm", [input, *vectors], (_epsilon(eps),))


def _window(node: fx.Node, kernel: Any, stride: Any, padding: Any) -> tuple[Any, ...]:
    rank = int(name_of(node)[-2])
    _require(len(shape_of(node)) == rank + 2)
    return rank, *(_integers(numbers, rank) for numbers in (kernel, stride or kernel, padding))


@_translates("max_pool1d", "max_pool2d")
def _max_pool(
    node: fx.Node,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Node:
    window = _window(node, kernel_size, stride, padding)
    return Node("max_pool", [input], (*window, _integers(dilation, window[0]), bool(ceil_mode)))


@_translates("avg_pool1d", "avg_pool2d")
def _avg_pool(
    node: fx.Node,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Node:
    _require(divisor_override is None)
    options = *_window(node, kernel_size, stride, padding), bool(ceil_mode), bool(count_include_pad)
    return Node("avg_pool", [input], (*options, None))


@_translates("adaptive_avg_pool1d", "adaptive_avg_pool2d")
def _adaptive(node: fx.Node, input: Any, output_size: Any) -> Node:
    rank = int(name_of(node)[-2])
    _require(len(shape_of(node)) == rank + 2)
    return Node("adaptive_avg_pool", [input], (rank, _integers(shape_of(node)[2:])))


@_translates("mean", "sum")
def _reduce(node: fx.Node, input: Any, dim: Any, keepdim: Any = False) -> Node:
    rank = len(shape_of(input))
    axes = tuple(sorted(_axis(input, axis) - rank for axis in _integers(dim)))
    _require(axes)
    if (name_of(node), rank, axes) == ("mean", 4, (-2, -1)):
        return Node("reshape", [Node("adaptive_avg_pool", [input], (2, (1, 1)))], (shape_of(node),))
    return Node("reduce", [input], (name_of(node), axes, bool(keepdim)))


@_translates("cat")
def _cat(node: fx.Node, tensors: Any, dim: Any = 0) -> Node:
    _require(isinstance(tensors, tuple | list))
    parts = [part for part in tensors if shape_of(part) != (0,)]
    return Node("cat", parts, (_axis(node, dim),))
