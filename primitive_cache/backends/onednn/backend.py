"""The backend for NumPy's arrays."""

from __future__ import annotations

import functools
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from math import prod
from typing import Any

import numpy as np

from primitive_cache import accounting, forking
from primitive_cache.backends.onednn import lowering
from primitive_cache.backends.onednn.attention import BlockedAttention
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.binding.constants import Alg, Prop
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.plan import OneDnnPlan
from primitive_cache.backends.onednn.program import Program
from primitive_cache.backends.onednn.recurrence import ChainedRecurrence
from primitive_cache.backends.onednn.tiled import Tiling
from primitive_cache.backends.protocol import Plan, Supply
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir import tiles
from primitive_cache.ir.descriptors import Attention, Descriptor, Recurrence
from primitive_cache.ir.key import CPU
from primitive_cache.ir.precision import read_precision
from primitive_cache.ir.tensors import Tensor

_DTYPES = "float32", "bfloat16"
_ONLY_DEVICE = nullcontext()


class OneDnn:
    label = "this CPU"
    # Kernels keep byte offsets in 32 bits, and give wrong results without an error beyond that.
    max_bytes = 2**31 - 1
    weights_kind = accounting.WEIGHTS
    dlpack_types: tuple[int, ...] = (1, 3)  # Ordinary and page-locked host memory.
    xp: Any = np

    def dtypes(self) -> tuple[str, ...]:
        return _supported_dtypes()

    def device_of(self, array: object) -> str | None:
        return CPU if type(array) is np.ndarray else None

    def using(self, device: str) -> AbstractContextManager[object]:
        return _ONLY_DEVICE

    def place(self) -> int:
        return library.load().team_size()

    def create(self, descriptor: Descriptor, result: Tensor, supply: Supply) -> Plan:
        if isinstance(descriptor, Attention):
            return BlockedAttention(descriptor, result, supply)
        if isinstance(descriptor, Recurrence):
            return ChainedRecurrence(descriptor, result, compile_exact, supply)
        if family := tiles.family_of(descriptor):
            sizes, cut = family.cut(given := family.sizes(descriptor))
            if cut and supply.varies(family.name, prod(given)):
                with suppress(UnsupportedError):
                    tiling = Tiling(family, descriptor, compile_exact)
                    plan = tiling.plan(cut, prod(sizes), result, supply)
                    supply.remember(tiling)
                    return plan
        return compile_exact(descriptor, result)

    def is_addressable(self, array: Any) -> bool:
        return bool(array.flags.aligned and array.dtype.isnative)

    def dense_copy(self, array: Any) -> Any:
        dtype = array.dtype
        return np.array(array, dtype if dtype.isnative else dtype.newbyteorder("="), order="C")

    def may_overlap(self, first: Any, second: Any) -> bool:
        return np.may_share_memory(first, second)


def compile_exact(
    descriptor: Descriptor, result: Tensor, supply: Supply | None = None
) -> OneDnnPlan:
    program = Program(library.load(), supply)
    with forking.native_code():
        lowering.lower(program, descriptor)
        return program.finish(result)


def usable_precision(asked: Any) -> str | None:
    """Return None for float32. Warn the caller's caller if this CPU cannot gain from another."""
    precision = read_precision(asked)
    if precision is None or precision in (lib := library.load()).precisions:
        return precision
    needed = "AVX2" if precision == "int8" else "AVX512-BF16"
    cure = ": try precision='int8'" if lib.precisions else ""
    warnings.warn(
        f"everything stays in float32, because {precision} is faster only with {needed}, "
        f"and this CPU has {lib.isa}{cure}",
        RuntimeWarning,
        stacklevel=3,
    )
    return None


@functools.cache
def _supported_dtypes() -> tuple[str, ...]:
    lib = library.load()

    def has_relu(dtype: str) -> bool:
        desc = MemoryDesc.strided(lib, Tensor((16,), (1,), dtype))
        args = Prop.forward_inference, Alg.eltwise_relu, desc, desc, 0.0, 0.0
        try:
            PrimitiveDesc(lib, "eltwise_forward", *args)
        except UnsupportedError:
            return False
        return True

    with forking.native_code():
        return tuple(filter(has_relu, _DTYPES))
