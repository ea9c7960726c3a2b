"""Run a float32 layer in the precision that it asks for, if this CPU gains from that."""

from __future__ import annotations

from dataclasses import replace

from primitive_cache.backends.onednn.lowering import avx2, convolution, int8, matmul
from primitive_cache.backends.onednn.program import Program
from primitive_cache.ir.descriptors import Convolution, Linear
from primitive_cache.ir.tensors import channels_last


def of_linear(p: Program, d: Linear) -> None:
    if d.precision not in p.lib.precisions:
        avx2.linear(p, d)
    elif d.precision == "int8":
        int8.linear(p, d)
    else:
        matmul.linear(p, replace(d, src=p.source(d.src, dtype="bfloat16")))


def of_convolution(p: Program, d: Convolution) -> None:
    """The kernel takes its weights in the dtype of its input."""
    if d.precision in p.lib.precisions:
        d = replace(d, src=p.source(d.src, channels_last(d.src.ndim), "bfloat16"), asked=None)
    convolution.convolution(p, d)
