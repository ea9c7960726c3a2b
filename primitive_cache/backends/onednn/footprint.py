"""Estimates of what a primitive holds, since oneDNN has no query for it.

Each figure is the growth of RSS per primitive over 300 shapes, in KiB, on oneDNN 3.2 and 3.13
with AVX-512. A test holds the estimates to within a factor of two of RSS.
"""

from __future__ import annotations

from collections.abc import Iterable

from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc

# The first row whose two texts are found in the kind and the implementation applies.
_KIB = (
    ("inner_product", "brg_matmul", 630),
    ("matmul", "brg_matmul", 330),
    ("matmul", "brg", 88),
    ("matmul", "", 10),
    ("inner_product", "brg", 50),
    ("convolution", "strided", 80),
    ("convolution", "brg", 42),
    ("convolution", "1x1", 50),
    ("convolution", "", 28),
    ("normalization", "", 24),
    ("eltwise", "", 26),
    ("", "", 18),
)
# The binding's own objects, with oneDNN's memory objects.
_STEP_BYTES, _SWEEP_ROW_BYTES = 8 << 10, 160


def of_primitive(kind: str, implementation: str) -> int:
    return next(kib for k, i, kib in _KIB if k in kind and i in implementation) << 10


def of_plan(choices: Iterable[PrimitiveDesc], steps: int, sweep_rows: int) -> int:
    primitives = sum(of_primitive(choice.kind, choice.implementation) for choice in choices)
    return primitives + steps * _STEP_BYTES + sweep_rows * _SWEEP_ROW_BYTES
