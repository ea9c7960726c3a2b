"""Descriptor in, plan out."""

from __future__ import annotations

from primitive_cache.backends.cuda import operators
from primitive_cache.backends.cuda.plan import CudaPlan
from primitive_cache.descriptors import Descriptor, UnsupportedError
from primitive_cache.tensors import Tensor

#: Kernels switch to 64-bit indices, so the device's memory is the real limit.
MAX_BYTES = 2**40


def dtypes() -> tuple[str, ...]:
    return "float32", "float16"


def create(descriptor: Descriptor, result: Tensor) -> CudaPlan:
    """Compile `descriptor` for the current device."""
    return CudaPlan(operators.assemble(descriptor), result)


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
