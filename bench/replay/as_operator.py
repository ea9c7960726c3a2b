"""Say a log line as a call of our operators, for a device that has no oneDNN."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from primitive_cache.bench.streams.log_line import LogLine, Sliding, fields
from primitive_cache.dispatch.rules import OPERATORS
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.key import Geometry, Key, Operand, Place
from primitive_cache.ir.tensors import Dims, channels_last, dense_strides

_ACTIVATIONS = {
    "eltwise_relu": "relu",
    "eltwise_gelu_erf": "gelu",
    "eltwise_gelu_tanh": "gelu_tanh",
    "eltwise_swish": "silu",
    "eltwise_logistic": "sigmoid",
    "eltwise_tanh": "tanh",
}


def _array(shape: Dims, order: Iterable[int] | None = None) -> Operand:
    strides = tuple(4 * stride for stride in dense_strides(shape, order))
    return Operand(shape, strides, np.dtype("float32"))


def _maps(shape: Dims) -> Operand:
    return _array(shape, channels_last(len(shape)))


def key_of(logged: LogLine, place: Place) -> Key:
    """Return the key of an equivalent float32 call. Feature maps become channels-last."""
    try:
        if logged.propagation.startswith("backward"):
            raise UnsupportedError("it is a backward pass")
        name, options, *operands = _call(logged)
    except (LookupError, ValueError, ArithmeticError) as error:
        raise UnsupportedError(f"replay does not know {error}") from None
    return Key(name, OPERATORS[name].options(options), place, tuple(operands))


def _call(logged: LogLine) -> tuple[Any, ...]:
    given, options, shapes = fields(logged.shape), logged.options(), logged.shapes()
    has_bias = any(memory.role == "bia" for memory in logged.memories())
    match logged.kind:
        case "convolution":
            s = Sliding.parse(logged.shape)
            _, stride, dilation, before, _ = s.window
            geometry = Geometry(len(s.src) - 2, stride, before, dilation, s.groups)
            return (
                "convolution",
                (geometry,),
                _maps(s.src),
                _maps(s.weight),
                _array(s.dst[1:2]) if has_bias else None,
                None,
            )
        case "inner_product":
            rows, inputs, outputs = given["mb"], given["ic"], given["oc"]
            return (
                "linear",
                (),
                _array((rows, inputs)),
                _array((outputs, inputs)),
                _array((outputs,)) if has_bias else None,
                None,
            )
        case "matmul":
            return "matmul", (), _array(shapes[0]), _array(shapes[1])
        case "pooling":
            s = Sliding.parse(logged.shape)
            window = len(s.src) - 2, s.window.kernel, s.window.stride, s.window.before
            if options["alg"] == "pooling_max":
                return "max_pool", (*window, s.window.dilation, False), _maps(s.src)
            return "avg_pool", (*window, False, "include" in options["alg"], None), _maps(s.src)
        case "batch_normalization":
            shape = (
                given["mb"],
                given["ic"],
                given.get("ih", 1),
                given.get("iw", given.get("ih", 1)),
            )
            return "batch_norm", (1e-5,), _maps(shape), *[_array(shape[1:2])] * 4
        case "layer_normalization":
            return "layer_norm", (shapes[0][-1], 1e-5), _array(shapes[0]), None, None
        case "eltwise":
            return "unary", (_ACTIVATIONS[options["alg"]],), _array(shapes[0])
        case "softmax":
            return (
                "softmax",
                (int(options["axis"]), "log" in options.get("alg", "")),
                _array(shapes[0]),
            )
        case "sum":
            return "binary", ("add",), _array(shapes[0]), _array(shapes[0])
        case "reorder":
            changes = len({memory.tag for memory in logged.memories()}) > 1 and len(shapes[0]) > 2
            return "contiguous", (), (_maps if changes else _array)(shapes[0])
    raise KeyError(logged.kind)
