"""Calls with one varying size, for each operator that shares primitives between sizes."""

import numpy as np

import primitive_cache as pc
from support import reference
from support.cases import Draw, by_torch

#: name: (the call, its float64 result, the shapes of its inputs at a size)
FAMILIES = {}
_draw = Draw(0)


def _layer(name, kind, function, weight, shapes, **options):
    """Add a function, and its layer with a residual and an activation."""
    w = _draw.array(*weight) / 4
    b = _draw.array(weight[1] * options.get("groups", 1) if "Transpose" in kind else weight[0])

    def expected(x):
        return by_torch(function, (x, w, b), options)

    def layer(x, residual, out=None, made={}):  # noqa: B006
        if x.dtype not in made:
            made[x.dtype] = getattr(pc, kind)(
                w.astype(x.dtype), b.astype(x.dtype), activation="relu", **options
            )
        return made[x.dtype](x, residual, out=out)

    FAMILIES[name] = (
        lambda x, out=None: getattr(pc, function)(
            x, w.astype(x.dtype), b.astype(x.dtype), **options, out=out
        ),
        expected,
        lambda n: [shapes(n)],
    )
    FAMILIES[f"{name}, as a layer"] = (
        layer,
        lambda x, residual: np.maximum(expected(x) + residual, 0),
        lambda n: [shapes(n), expected(np.zeros(shapes(n))).shape],
    )


def _function(name, shapes, *args, label=""):
    def call(*arrays, out=None):
        given = (a.astype(arrays[0].dtype) if isinstance(a, np.ndarray) else a for a in args)
        return getattr(pc, name)(*arrays, *given, out=out)

    FAMILIES[name + label] = call, lambda *arrays: getattr(reference, name)(*arrays, *args), shapes


_layer("linear", "Linear", "linear", (24, 40), lambda n: (n, 40))
_layer("1x1", "Conv2d", "conv2d", (32, 16, 1, 1), lambda n: (2, 16, 1, n))
for _name, _weight, _options in (
    ("conv1d", (32, 16, 3), {"padding": 1}),
    ("conv1d, strided", (32, 16, 5), {"stride": 3, "padding": 2}),
    ("conv1d, dilated", (16, 16, 7), {"dilation": 3, "padding": "same"}),
    ("conv1d, depthwise", (16, 1, 4), {"padding": 3, "groups": 16}),
):
    _layer(_name, "Conv1d", "conv1d", _weight, lambda n: (1, 16, n + 20), **_options)
for _name, _weight, _options in (
    ("transposed", (16, 32, 16), {"stride": 8, "padding": 4}),
    ("transposed, uneven", (16, 16, 5), {"stride": 3, "padding": 1, "output_padding": 2}),
):
    _layer(_name, "ConvTranspose1d", "conv_transpose1d", _weight, lambda n: (1, 16, n), **_options)

_VECTOR = _draw.array(24)
_function("gelu", lambda n: [(n, 24)])
_function("sub", lambda n: [(1, 8, n), (1, 8, n)])
_function("mul", lambda n: [(n, 24), (24,)], label=" by a row")
_function("add", lambda n: [(n, 24), (n, 1)], label=" a column")
_function("softmax", lambda n: [(n, 24)], 1)
_function("log_softmax", lambda n: [(1, 24, n)], 1)
_function("layer_norm", lambda n: [(n, 24)], (24,), _VECTOR, _VECTOR)
_function("rms_norm", lambda n: [(n, 24)], (24,), _VECTOR)
_function("batch_norm", lambda n: [(1, 24, n)], _VECTOR, abs(_VECTOR) + 1, _VECTOR)


def channels_last(shape, dtype=np.float32, margin=0, fill=1):
    """Return an array, and the memory that it lies in the middle of."""
    memory = np.full(np.prod(shape) + 2 * margin, fill, dtype)
    inside = memory[margin : len(memory) - margin]
    if len(shape) < 3:
        return inside.reshape(shape), memory
    return np.moveaxis(inside.reshape(shape[0], *shape[2:], shape[1]), -1, 1), memory
