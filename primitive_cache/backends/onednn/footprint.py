"""Estimates of what a primitive holds, since oneDNN has no query for it.

The figures are fitted to the growth of RSS on oneDNN 3.2 and 3.13, with AVX-512 and with AVX2.
The benchmark `footprints` holds them to within a factor of two.
"""

from __future__ import annotations

import mmap
import sys
from math import prod

from primitive_cache import limits
from primitive_cache.backends.onednn.binding.constants import Alg
from primitive_cache.backends.onednn.binding.library import Handle
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.ir.tensors import Dims

# The first row whose two texts are found in the kind and the implementation applies.
_KIB = (
    ("inner_product", "brg_matmul", 630),
    ("matmul", "brg_matmul", 330),
    ("matmul", "brg", 80),
    ("matmul", "", 10),
    ("inner_product", "brg", 50),
    ("convolution", "strided", 110),
    ("convolution", "brg_conv_bwd", 90),
    ("convolution", "brg", 62),
    ("convolution", "brdgmm", 50),
    ("convolution", "1x1", 36),
    ("convolution", "gemm", 14),
    ("convolution", "", 26),
    ("lstm", "brg", 150),
    ("gru", "brg", 150),
    ("lstm", "", 60),
    ("gru", "", 60),
    ("normalization", "", 24),
    ("reorder", "simple", 6),
    ("", "", 18),
)
# The binding's own objects, with oneDNN's memory objects.
_PLAN_BYTES, _STEP_BYTES, _SWEEP_ROW_BYTES = 6 << 10, 4 << 10, 140
# The code of an activation that needs `exp` or the like is repeated for each register.
_SHORT_FUNCTIONS: tuple[Alg, ...] = (
    Alg.eltwise_relu,
    Alg.eltwise_clip,
    Alg.eltwise_linear,
    Alg.eltwise_abs,
)
_SHORT_FUNCTIONS += Alg.binary_add, Alg.binary_mul, Alg.binary_max
_LONG_FUNCTION_BYTES = 32 << 10
_WIDEST_PREDICTABLE, _LARGEST_ASSUMED = 3, 48 << 10


def of_primitive(kind: str, implementation: str) -> int:
    """Return the part that does not depend on the shape."""
    return next(kib for k, i, kib in _KIB if k in kind and i in implementation) << 10


def of_plan(steps: int, sweep_rows: int) -> int:
    """Return what a plan holds besides its primitives."""
    return _PLAN_BYTES + steps * _STEP_BYTES + sweep_rows * _SWEEP_ROW_BYTES


def create(desc: PrimitiveDesc) -> tuple[Handle, int]:
    """Return a new primitive and its bytes, or raise `MemoryError` where oneDNN would abort."""
    shapes = [arg.shape for arg in desc.args if type(arg) is MemoryDesc]
    geometry = [arg for arg in desc.args if type(arg) is tuple]
    nbytes, width, tables = of_primitive(desc.kind, desc.implementation), 0, 0
    if "convolution" in desc.kind:
        nbytes += _convolution(desc, shapes, *geometry[:3])
        tables = row_tables(desc.implementation, shapes[0][-1], shapes[-1][-1])
        width = (shapes[1][-1] - 1) * (geometry[1][-1] + 1) + 1
    elif desc.kind == "pooling_forward" and desc.implementation.startswith("jit"):
        width = geometry[1][-1]
        nbytes += width * min(shapes[1][-1] * -(-shapes[1][1] // 16), 8) * 16
    elif desc.kind == "resampling_forward":  # Tables of the inputs for each output position.
        nbytes += sum(shapes[1][2:]) * (16 if Alg.resampling_linear in desc.args else 4)
    elif desc.kind.startswith("layer_normalization"):  # The code is unrolled along the row.
        nbytes += shapes[0][-1] * 7
    if "gemm:jit" not in desc.implementation:
        nbytes += _LONG_FUNCTION_BYTES * sum(op[0] not in _SHORT_FUNCTIONS for op in desc.post_ops)
    limits.require(nbytes + tables, f"oneDNN's {desc.kind} primitive")
    heap = limits.heap_bytes() if tables > _LARGEST_ASSUMED else 0
    is_wide = width > _WIDEST_PREDICTABLE and sys.platform == "linux"
    primitive, growth = _measured(desc) if is_wide else (desc.create_primitive(), 0)
    if heap:
        tables = min(max(limits.heap_bytes() - heap, 0), tables)
    return primitive, max(nbytes + tables, growth)


def _convolution(
    desc: PrimitiveDesc, shapes: list[Dims], stride: Dims, gaps: Dims, before: Dims
) -> int:
    name, weight = desc.implementation, shapes[1]
    kernel, steps = weight[-len(stride) :], shapes[-1][-1]
    if name.startswith("jit:avx512"):  # Unrolled over a row of the kernel, and a vector of inputs.
        inputs = weight[-len(stride) - (2 if "backward_data" in desc.kind else 1)]
        return min(kernel[-1], 128) * min(inputs, 16) * 130
    if name.startswith("brdgmm") and desc.lib.version >= (3, 4):
        # A table of the kernel's taps for each row that reaches into the padding.
        rows = prod(2 * pad // step + 1 for pad, step in zip(before[:-1], stride, strict=False))
        return (rows + 2) * prod(kernel) * 30
    if name.startswith("brg_conv_bwd"):  # A kernel for each set of taps that has inputs.
        taps = kernel[-1] - 1 - before[-1] // (gaps[-1] + 1)
        return (36 << 10) * max(min(taps, steps), 0)
    return 0


def row_tables(name: str, inputs: int, outputs: int) -> int:
    """Return the most that a convolution's tables take, with a place for each position in a row.

    Some choices of blocks need no such tables. So large ones are looked for on the heap.
    """
    if name.startswith("brg_conv_bwd"):
        return inputs * 16
    if name.startswith("brgconv_strided"):
        return outputs * 32
    if name.startswith("brgconv:"):
        return outputs * 128
    return outputs * 16 if name.startswith("brg_conv_fwd") else 0


def _measured(desc: PrimitiveDesc) -> tuple[Handle, int]:
    """Create a primitive, and count the pages that it adds.

    For a wide window, oneDNN's choice of blocks changes the size tenfold between similar shapes.
    Code always gets fresh pages. RSS also follows other threads, and this thread's page faults
    include passing buffers, so the smaller of the two counts.
    """
    import resource

    def counters() -> tuple[int, int]:
        faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        return faults * mmap.PAGESIZE, limits.anonymous_bytes()

    before, primitive, after = counters(), desc.create_primitive(), counters()
    return primitive, min(end - start for start, end in zip(before, after, strict=True))
