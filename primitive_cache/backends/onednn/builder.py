"""Descriptor in, plan out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from primitive_cache import descriptors
from primitive_cache.backends import staging
from primitive_cache.backends.onednn import library, pointwise, products, rows, spatial
from primitive_cache.backends.onednn.constants import Alg, Prop
from primitive_cache.backends.onednn.objects import Choice, Layout
from primitive_cache.backends.onednn.plan import OneDnnPlan
from primitive_cache.backends.onednn.program import Program
from primitive_cache.tensors import Tensor

#: Kernels keep byte offsets in 32 bits, and give wrong results without an error beyond that.
MAX_BYTES = 2**31 - 1

_BUILDERS: dict[type, Callable[[Program, Any], None]] = {
    descriptors.Fill: staging.fill,
    descriptors.Copy: staging.copy,
    descriptors.Unary: pointwise.unary,
    descriptors.Binary: pointwise.binary,
    descriptors.Convolution: products.convolution,
    descriptors.WeightGradient: products.weight_gradient,
    descriptors.Linear: products.linear,
    descriptors.Matmul: products.matmul,
    descriptors.Softmax: rows.softmax,
    descriptors.LayerNorm: rows.layer_norm,
    descriptors.BatchNorm: rows.batch_norm,
    descriptors.Reduce: rows.reduce,
    descriptors.Pooling: spatial.pooling,
    descriptors.Resample: spatial.resample,
    descriptors.Blend: spatial.blend,
}


@functools.cache
def dtypes() -> tuple[str, ...]:
    """Return the dtypes that this CPU computes in."""
    lib = library.load()
    layout = Layout.strided(lib, Tensor((16,), (1,), "bfloat16"))
    try:
        with lib.gate:
            Choice(
                lib,
                "eltwise_forward",
                Prop.forward_inference,
                Alg.eltwise_relu,
                layout,
                layout,
                0.0,
                0.0,
            )
    except descriptors.UnsupportedError:
        return ("float32",)
    return "float32", "bfloat16"


def create(descriptor: descriptors.Descriptor, result: Tensor) -> OneDnnPlan:
    """Compile `descriptor`. Its `dst` is a view of `result`, which the caller sees."""
    lib = library.load()
    with lib.gate:
        program = Program(lib)
        _BUILDERS[type(descriptor)](program, descriptor)
        return program.finish(result)
