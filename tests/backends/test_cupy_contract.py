"""The stand-in offers only what the installed CuPy does, with the same arguments in the same order."""

import inspect
import operator
import re
import types

import pytest

from support import fake_cupy

cupy = pytest.importorskip("cupy")

CALLS = [
    "asarray",
    "full",
    "copyto",
    "broadcast_to",
    "cuda.alloc",
    "cuda.get_current_stream",
    "cuda.Device",
    "cuda.Event.__init__",
    "cuda.Event.record",
    "cuda.Event.synchronize",
    "cuda.Stream.synchronize",
    "cuda.Module.load",
    "cuda.Module.get_function",
    "cuda.compiler.compile_using_nvrtc",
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
    assert hasattr(cupy.cuda.Memory, "ptr") and hasattr(cupy.cuda.Device, "id")


def test_gemm():
    try:
        cublas = cupy.cuda.cublas
    except ImportError:
        pytest.skip("CuPy's cuBLAS binding loads only with libcublas installed")
    assert parameters(cublas.gemmStridedBatchedEx) == parameters(fake_cupy.gemmStridedBatchedEx)
    assert (cublas.CUBLAS_OP_T, cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT) == (
        1,
        68,
        -1,
    )
    assert (cupy.cuda.runtime.CUDA_R_32F, cupy.cuda.runtime.CUDA_R_16F) == (0, 2)
