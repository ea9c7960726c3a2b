import contextlib
import functools
import gc
import os
import shutil
import sys

import numpy as np
import pytest
from hypothesis import settings

import primitive_cache as pc
from primitive_cache.backends.cuda import backend as cuda
from primitive_cache.backends.cuda import resources
from primitive_cache.backends.lookup import BACKENDS
from primitive_cache.backends.onednn import plan
from primitive_cache.backends.onednn.binding import library
from support import fake_cupy
from support.devices import Backend

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

pytest.register_assert_rewrite("support.torches")

# The library's path is the one variable through which a run chooses what it tests.
for variable in list(os.environ):
    if variable.upper().startswith(("PRIMITIVE_CACHE_", "MXNET_")) and "LIBDNNL" not in variable:
        del os.environ[variable]


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=30, help="random cases per operator on the CPU")


@pytest.fixture(autouse=True)
def cache():
    """Give each test an empty default cache."""
    fresh = pc.PrimitiveCache(size=256, policy="lru")
    pc.set_default(fresh)
    yield fresh
    fresh.clear()


@pytest.fixture(params=["int8", "bfloat16"])
def precision(request):
    if request.param not in library.load().precisions:
        pytest.skip(f"this CPU gains nothing from {request.param}")
    return request.param


@pytest.fixture
def dirty_scratch(monkeypatch):
    """Fill new scratch memory with NaN, so that a kernel which reads it before writing shows."""
    allocate = plan.aligned_bytes

    def dirty(nbytes):
        block = allocate(nbytes)
        block.fill(0xFF)
        return block

    monkeypatch.setattr(plan, "aligned_bytes", dirty)
    monkeypatch.setattr(plan, "_shared", type(plan._shared)())  # No plan inherits a workspace.


@pytest.fixture
def emulated_cupy(monkeypatch, cache):
    if not shutil.which("g++"):
        pytest.skip("building the CUDA kernels for the host needs g++")
    with contextlib.suppress(ImportError):
        import torch  # noqa: F401  Its first import inspects every module, and trips over CuPy's.
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    monkeypatch.setattr(resources, "compiled", functools.lru_cache(resources.compiled.__wrapped__))
    for table in ("_modules", "_workspaces"):  # A test on a GPU may have left real ones there.
        monkeypatch.setattr(resources, table, type(getattr(resources, table))())
    fake_cupy.log.clear()
    yield fake_cupy
    cache.clear()
    gc.collect(1)


@pytest.fixture
def real_cupy():
    try:
        cuda.gpus()
    except NotImplementedError as reason:
        pytest.skip(f"no GPU: {reason}")
    return sys.modules["cupy"]


@pytest.fixture(
    params=["cpu", "cpu-bfloat16", "emulated", "emulated-float16", "gpu", "gpu-float16"]
)
def backend(request):
    """Each backend and dtype. "emulated" is the CUDA backend with its kernels built for the host."""
    name, _, dtype = request.param.partition("-")
    if name != "cpu":
        xp = request.getfixturevalue("real_cupy" if name == "gpu" else "emulated_cupy")
        return Backend(xp, dtype or "float32")
    if dtype:
        dtype = pytest.importorskip("ml_dtypes").bfloat16
        if "bfloat16" not in BACKENDS["cpu"].dtypes():
            pytest.skip("this CPU has no bfloat16")
    return Backend(np, dtype or "float32")
