"""The backend for CuPy's arrays."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from typing import Any

from primitive_cache import accounting
from primitive_cache.backends.protocol import Plan, Supply
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.descriptors import Descriptor
from primitive_cache.ir.tensors import Tensor


class Cuda:
    label = "CUDA"
    max_bytes = 2**40  # Kernels switch to 64-bit indices, so the device's memory is the real limit.
    weights_kind = accounting.DEVICE
    dlpack_types: tuple[int, ...] = (2, 13)  # Device and managed memory.

    @property
    def xp(self) -> Any:
        import cupy

        return cupy

    def dtypes(self) -> tuple[str, ...]:
        return "float32", "float16"

    def device_of(self, array: object) -> str | None:
        cupy = sys.modules.get("cupy")  # Whoever made such an array has imported it.
        return f"cuda:{array.device.id}" if cupy and isinstance(array, cupy.ndarray) else None

    def using(self, device: str) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.xp.cuda.Device(int(device.partition(":")[2]))
        return context

    def place(self) -> str:
        return f"cuda:{self.xp.cuda.Device().id}"

    def create(self, descriptor: Descriptor, result: Tensor, supply: Supply) -> Plan:
        from primitive_cache.backends.cuda import lowering, plan

        capability = int(self.xp.cuda.Device().compute_capability)
        return plan.CudaPlan(lowering.assemble(descriptor, capability), result)

    def is_addressable(self, array: Any) -> bool:
        return True

    def dense_copy(self, array: Any) -> Any:
        with array.device:
            return array.copy(order="C")

    def may_overlap(self, first: Any, second: Any) -> bool:
        (low, high), (other_low, other_high) = _bounds(first), _bounds(second)
        return low < other_high and other_low < high


def _bounds(array: Any) -> tuple[int, int]:
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize


def gpus() -> list[str]:
    """Describe each GPU, or raise `UnsupportedError` with the reason why none is usable."""
    try:
        import cupy
    except ImportError as error:
        raise UnsupportedError(
            f"CuPy cannot be imported ({error}): install the extra cuda12 or cuda13"
        ) from None
    try:
        runtime = cupy.cuda.runtime
        found = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
    except (RuntimeError, ImportError) as error:
        raise UnsupportedError(f"CuPy {cupy.__version__} finds no usable GPU: {error}") from None
    if not found:
        raise UnsupportedError(f"CuPy {cupy.__version__} finds no GPU")
    return [
        f"{gpu['name'].decode()} (sm_{gpu['major']}{gpu['minor']}, "
        f"{gpu['totalGlobalMem'] >> 20:,} MiB)"
        for gpu in found
    ]
