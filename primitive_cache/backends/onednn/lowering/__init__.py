"""Each descriptor as a sequence of oneDNN primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primitive_cache.backends import assembly
from primitive_cache.backends.onednn.lowering import (
    convolution,
    int8,
    matmul,
    normalization,
    pointwise,
    pooling,
    precision,
    recurrence,
    reduction,
    resampling,
    winograd,
)
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir import descriptors

_LOWERINGS: dict[type, Callable[[Program, Any], None]] = {
    descriptors.Fill: assembly.fill,
    descriptors.Copy: assembly.copy,
    descriptors.Unary: pointwise.unary,
    descriptors.Binary: pointwise.binary,
    descriptors.Convolution: precision.of_convolution,
    descriptors.BlockedConvolution: convolution.blocked,
    descriptors.ToPoints: winograd.to_points,
    descriptors.PointProducts: winograd.products,
    descriptors.FromPoints: winograd.from_points,
    descriptors.Attention: matmul.attention,
    descriptors.WeightGradient: convolution.weight_gradient,
    descriptors.Linear: precision.of_linear,
    descriptors.RoundedRows: int8.rounded_rows,
    descriptors.Matmul: matmul.matmul,
    descriptors.RecurrentSteps: recurrence.steps,
    descriptors.Softmax: normalization.softmax,
    descriptors.LayerNorm: normalization.layer_norm,
    descriptors.RmsNorm: normalization.rms_norm,
    descriptors.GroupNorm: normalization.group_norm,
    descriptors.Moments: normalization.moments,
    descriptors.BatchNorm: normalization.batch_norm,
    descriptors.Reduce: reduction.reduce,
    descriptors.Pooling: pooling.pooling,
    descriptors.AdaptivePooling: pooling.adaptive,
    descriptors.Resample: resampling.resample,
    descriptors.Blend: resampling.blend,
}


def lower(program: Program, descriptor: descriptors.Descriptor) -> None:
    _LOWERINGS[type(descriptor)](program, descriptor)
