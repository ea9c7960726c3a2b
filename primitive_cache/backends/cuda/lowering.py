"""Descriptors as kernel launches and GEMMs: the table of families, and the pointwise ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primitive_cache.backends import assembly
from primitive_cache.backends.cuda import attention, pooling, products, resampling, rows
from primitive_cache.backends.cuda.program import Program
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir import descriptors as ds

_FORMULAS = {
    "add": "x[0] + x[1]",
    "sub": "x[0] - x[1]",
    "mul": "x[0] * x[1]",
    "div": "x[0] / x[1]",
    "maximum": "maximum(x[0], x[1])",
    "minimum": "minimum(x[0], x[1])",
}


def _batch_norm(p: Program, d: ds.BatchNorm) -> None:
    spatial = d.src.ndim - 2
    statistics = d.mean.insert(1, spatial), d.variance.insert(1, spatial)
    weight, bias = (vector and vector.insert(1, spatial) for vector in (d.weight, d.bias))
    formula = "(x[0] - x[1]) * rsqrtf(x[2] + alpha)"
    p.normalize(formula, d.dst, (d.src, *statistics), weight, bias, d.eps)


def _reduce(p: Program, d: ds.Reduce) -> None:
    (pooling.columns if pooling.are_columns(d) else rows.reduce)(p, d)


_LOWERINGS: dict[type, Callable[[Program, Any], None]] = {
    ds.Fill: assembly.fill,
    ds.Copy: assembly.copy,
    ds.Unary: lambda p, d: p.activate(d.function, d.dst, d.src),
    ds.Binary: lambda p, d: p.map(_FORMULAS[d.kind], d.dst, d.left, d.right),
    ds.BatchNorm: _batch_norm,
    ds.Softmax: rows.softmax,
    ds.LayerNorm: rows.layer_norm,
    ds.RmsNorm: rows.rms_norm,
    ds.GroupNorm: rows.group_norm,
    ds.Attention: attention.attention,
    ds.Reduce: _reduce,
    ds.Pooling: pooling.pooling,
    ds.AdaptivePooling: pooling.adaptive,
    ds.Convolution: products.convolution,
    ds.Linear: products.linear,
    ds.Matmul: products.matmul,
    ds.Blend: resampling.blend,
    ds.Resample: resampling.resample,
}


def assemble(descriptor: ds.Descriptor, capability: int) -> Program:
    """`capability` is the device's, such as 90 for sm_90."""
    if type(descriptor) not in _LOWERINGS:
        raise UnsupportedError("CUDA has no conv_backward")
    program = Program(has_tiles=capability >= 80)
    _LOWERINGS[type(descriptor)](program, descriptor)
    program.deliver()
    return program
