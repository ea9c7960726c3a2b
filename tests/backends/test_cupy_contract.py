"""The stand-in offers only what the installed CuPy does, with the same arguments in the same order."""

import importlib
import inspect
import operator
import re
import types

import pytest

from primitive_cache.backends.cuda import cublas, resources
from support import fake_cupy

cupy = pytest.importorskip("cupy")

CALLS = [
    "asarray",
    "full",
    "copyto",
    "broadcast_to",
    "get_default_memory_pool",
    "cuda.alloc",
    "cuda.get_allocator",
    "cuda.set_allocator",
    "cuda.Memory",
    "cuda.MemoryPool.malloc",
    "cuda.MemoryPool.free_all_blocks",
    "cuda.MemoryPool.get_limit",
    "cuda.MemoryPool.set_limit",
    "cuda.MemoryPool.total_bytes",
    "cuda.MemoryPool.used_bytes",
    "cuda.get_current_stream",
    "cuda.Device",
    "cuda.Device.synchronize",
    "cuda.Event.__init__",
    "cuda.Event.record",
    "cuda.Event.synchronize",
    "cuda.Stream.synchronize",
    "cuda.Stream.begin_capture",
    "cuda.Stream.end_capture",
    "cuda.Stream.is_capturing",
    "cuda.Module.load",
    "cuda.Module.get_function",
    "cuda.compiler.compile_using_nvrtc",
    "cuda.runtime.getDevice",
    "cuda.runtime.getDeviceCount",
    "cuda.runtime.getDeviceProperties",
    "cuda.device.get_cublas_handle",
    "ndarray",
    "ndarray.copy",
]


def parameters(function):
    """Cython's functions and classes state their signatures in the docstring's first line."""
    if isinstance(function, types.FunctionType):
        names = list(inspect.signature(function).parameters)
    else:
        listed = re.search(r"\((.*)\)", function.__doc__)[1]
        names = [part.partition("=")[0].split()[-1] for part in listed.split(",") if part.strip()]
    return [name for name in names if name != "self"]


@pytest.mark.parametrize("path", CALLS)
def test_signature(path):
    fake, real = map(operator.attrgetter(path), (fake_cupy, cupy))
    ours = [name for name in inspect.signature(fake).parameters if name != "self"]
    theirs = parameters(real)
    if path.endswith("compile_using_nvrtc"):
        assert ours.pop() in theirs  # That one is passed by name.
    assert ours == theirs[: len(ours)]


def test_attributes():
    names = {name for name in vars(fake_cupy.ndarray) if not name.startswith("_")}
    assert all(
        hasattr(cupy.ndarray, name) for name in (*names, "strides", "flags", "itemsize", "nbytes")
    )
    assert hasattr(cupy.cuda.Memory, "ptr") and hasattr(cupy.cuda.MemoryPointer, "ptr")
    assert hasattr(cupy.cuda.MemoryPointer, "device_id")
    assert all(hasattr(cupy.cuda.Device, name) for name in ("id", "mem_info", "compute_capability"))


def test_the_default_allocator_can_be_told_from_another_pools():
    assert cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc
    assert cupy.cuda.get_allocator() != cupy.cuda.MemoryPool().malloc


def test_running_out_of_memory():
    error = cupy.cuda.runtime.CUDARuntimeError(resources._OUT_OF_MEMORY)
    assert error.status == resources._OUT_OF_MEMORY and "out of memory" in str(error)
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


@pytest.fixture
def binding():
    try:
        return cupy.cuda.cublas
    except ImportError:  # That way looks for libcublas, which the binding needs only for a call.
        return importlib.import_module("cupy_backends.cuda.libs.cublas")


@pytest.mark.parametrize("name", vars(fake_cupy.cuda.cublas))
def test_cublas_signature(binding, name):
    assert parameters(getattr(binding, name)) == parameters(getattr(fake_cupy, name))


def test_cublas_constants(binding):
    assert (binding.CUBLAS_OP_N, binding.CUBLAS_OP_T) == (cublas._AS_IS, cublas._TRANSPOSED)
    assert binding.CUBLAS_COMPUTE_32F == cublas._COMPUTE_32F
    assert binding.CUBLAS_GEMM_DEFAULT == cublas._DEFAULT_ALGORITHM
    runtime = cupy.cuda.runtime
    assert cublas._DATA_TYPES == {"float32": runtime.CUDA_R_32F, "float16": runtime.CUDA_R_16F}
