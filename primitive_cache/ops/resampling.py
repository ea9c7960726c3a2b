"""Resizing of feature maps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from primitive_cache.dispatch import checks
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import InputError
from primitive_cache.ir import taps
from primitive_cache.ir.descriptors import Blend, Descriptor, Resample
from primitive_cache.ir.tensors import Dims, Tensor
from primitive_cache.ops import pooling

# mode: the number of spatial axes that it needs, or None for any
_MODES = {
    "nearest": None,
    "nearest-exact": None,
    "area": None,
    "linear": 1,
    "bilinear": 2,
    "trilinear": 3,
    "bicubic": 2,
}


def _target(sizes: Dims, size: Any, scale: Any, recompute: bool) -> tuple[Dims, list[float]]:
    """Return the output sizes, and the input distance between neighbouring outputs."""
    if (size is None) == (scale is None):
        raise InputError("give either size or scale_factor")
    if size is not None:
        counts = checks.per_axis("size", size, len(sizes), 1)
    else:
        given = scale if isinstance(scale, tuple) else (scale,) * len(sizes)
        factors = [checks.number("scale_factor", factor, 0) for factor in given]
        if len(factors) != len(sizes) or not all(map(math.isfinite, factors)):
            raise InputError(f"scale_factor must be one finite number or {len(sizes)}, not {scale}")
        counts = tuple(math.floor(n * factor) for n, factor in zip(sizes, factors, strict=True))
        if 0 in counts:
            raise InputError(f"scale_factor={scale} leaves nothing of input's size {sizes}")
        if not recompute:
            return counts, [1 / factor for factor in factors]
    return counts, [n / count for n, count in zip(sizes, counts, strict=True)]


@rule("interpolate", "input")
def _interpolate(
    output: Output, src: Tensor, size: Any, scale: Any, mode: Any, corners: Any, recompute: Any
) -> Descriptor:
    if not isinstance(mode, str) or mode not in _MODES:
        raise InputError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    if src.ndim not in (3, 4, 5) or _MODES[mode] not in (None, src.ndim - 2):
        raise InputError(f"mode={mode!r} does not apply to input of shape {src.shape}")
    if corners is not None and _MODES[mode] is None:
        raise InputError(f"align_corners does not apply to mode={mode!r}")
    corners = checks.flag("align_corners", corners or False)
    sizes = checks.batched("input", src, src.ndim - 2).shape[2:]
    counts, steps = _target(
        sizes, size, scale, checks.flag("recompute_scale_factor", recompute or False)
    )
    if mode == "area":
        return pooling.adaptive(output, src, src, counts)
    dst = pooling.resized(output, src, counts)
    axes = list(zip(sizes, counts, steps, strict=True))
    even = all(math.isclose(step, n / count) for n, count, step in axes)
    if _MODES[mode] is None:
        if even and not any(count % n for n, count, _ in axes):
            return Resample(dst, "nearest", src)
        offset = 0.0 if mode == "nearest" else 0.5
        return Blend(dst, src, tuple(taps.nearest(*axis, offset) for axis in axes))
    cubic = mode == "bicubic"
    if even and not corners and not cubic:
        return Resample(dst, "linear", src)
    return Blend(dst, src, tuple(taps.interpolated(*axis, corners, cubic) for axis in axes))


def interpolate(
    input: Array,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    *,
    out: Array = None,
) -> Array:
    """Resize the spatial axes of (batch, channels, ...), as PyTorch does without antialiasing."""
    options = size, scale_factor, mode, align_corners, recompute_scale_factor
    return run("interpolate", options, (input,), out)
