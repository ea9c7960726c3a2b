"""What a CUDA plan consists of. This is plain data: making it needs neither CuPy nor a GPU."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from importlib import resources
from typing import NamedTuple

from primitive_cache.ir.tensors import Tensor

#: Runs one step, given the address of each slot.
Runner = Callable[[Sequence[int]], None]


class Launch(NamedTuple):
    """A kernel whose one argument holds the addresses of `tensors`, then `words`."""

    kernel: str
    defines: tuple[tuple[str, object], ...]
    blocks: int
    block: int
    tensors: tuple[Tensor | None, ...]
    words: tuple[int, ...]

    @property
    def source(self) -> str:
        defines = "".join(f"#define {name} {value}\n" for name, value in self.defines)
        return defines + _text("common.cuh") + _text(f"{self.kernel}.cu")


class Gemm(NamedTuple):
    """`dst = left @ right` for stacks of matrices, of rank 3.

    `dst` has stride 1 on its last axis, and the others on one of their last two. It may be
    float32 beside any factors.
    """

    dst: Tensor
    left: Tensor
    right: Tensor


def place(tensor: Tensor) -> tuple[int, int]:
    """Return a tensor's slot, and its offset there in bytes."""
    return tensor.slot, tensor.offset * tensor.itemsize


@functools.cache
def _text(name: str) -> str:
    """Return a file with its includes in place, since NVRTC gets one string."""
    text = resources.files(__package__).joinpath("kernels", name).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda line: _text(line[1]), text, flags=re.MULTILINE)
