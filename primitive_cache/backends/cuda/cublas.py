"""Run a GEMM through CuPy's cuBLAS handle, accumulating in float32 and without TF32."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from primitive_cache.backends.cuda.resources import cupy
from primitive_cache.backends.cuda.steps import Gemm, Runner, place

# From cublas_api.h and library_types.h.
_AS_IS, _TRANSPOSED, _COMPUTE_32F, _DEFAULT_ALGORITHM = 0, 1, 68, -1
_DATA_TYPES = {"float32": 0, "float16": 2}
# Without this math mode, cuBLAS may split a product and add the parts in the output's type.
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16

_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


def multiplier(step: Gemm) -> Runner:
    """cuBLAS is column-major, so it computes the transpose: `dst.T = right.T @ left.T`."""
    cublas, get_handle = cupy().cuda.cublas, cupy().cuda.device.get_cublas_handle
    batch, rows, columns = step.dst.shape
    sizes = columns, rows, step.left.shape[2]
    one, zero = _ONE.ctypes.data, _ZERO.ctypes.data
    forms, places, layouts = [], [], []
    for tensor in (step.right, step.left, step.dst):
        by_rows = tensor.strides[2] == 1
        forms.append(_AS_IS if by_rows else _TRANSPOSED)
        places.append(place(tensor))
        # A matrix of one row or column has any stride there, but cuBLAS checks it all the same.
        outer, inner = (1, 2) if by_rows else (2, 1)
        leading = max(tensor.strides[outer], tensor.shape[inner])
        layouts.append((_DATA_TYPES[tensor.dtype], leading, tensor.strides[0]))

    def multiply(addresses: Sequence[int]) -> None:
        a, b, c = [
            (addresses[slot] + offset, *rest)
            for (slot, offset), rest in zip(places, layouts, strict=True)
        ]
        arguments = *forms[:2], *sizes, one, *a, *b, zero, *c, batch
        handle = get_handle()  # CuPy has one for each thread, so no other call sees this mode.
        mode = cublas.getMathMode(handle)
        try:
            cublas.setMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
            cublas.gemmStridedBatchedEx(handle, *arguments, _COMPUTE_32F, _DEFAULT_ALGORITHM)
        finally:
            cublas.setMathMode(handle, mode)

    return multiply
