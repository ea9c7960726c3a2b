"""oneDNN under an OpenMP runtime other than the one that it was linked with."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest

from primitive_cache.backends.onednn.binding import library
from support import python

PRODUCTS = """
import signal
from concurrent.futures import ThreadPoolExecutor
a = rand(256, 256)
expected = np.einsum("ij,jk", a, a)
def check():
    np.testing.assert_allclose(pc.matmul(a, a, out=np.full_like(a, np.nan)), expected, atol=1e-3)
signal.alarm(60)
check()
with ThreadPoolExecutor(1) as pool:
    pool.submit(check).result()
if not os.fork():
    signal.alarm(30)
    check()
    os._exit(0)
assert os.wait()[1] == 0
check()
"""
LOAD = "import ctypes; ctypes.CDLL(os.environ['SECOND'], ctypes.RTLD_GLOBAL)\n"
LOAD_ONEDNN = "import ctypes; ctypes.CDLL(os.environ['ONEDNN'])\n"
ORDERS = {
    "preloaded": "",
    "first": LOAD,
    "after our loading": "pc.relu(rand(1))\n" + LOAD,
    "before another's loading": LOAD + LOAD_ONEDNN,
    "after another's loading": LOAD_ONEDNN + LOAD,
}


@pytest.fixture(scope="module")
def second_runtime(tmp_path_factory):
    """A copy of libgomp under another name, as wheels bring."""
    ctypes.CDLL("libgomp.so.1")
    found = re.search(r"/\S*/libgomp\.so\S*", Path("/proc/self/maps").read_text())
    if not found or not library.load().openmp:
        pytest.skip("this oneDNN does not run on GNU OpenMP")
    path = tmp_path_factory.mktemp("openmp") / "libgomq.so.1"
    path.write_bytes(Path(found[0]).read_bytes().replace(b"libgomp.so.1", b"libgomq.so.1"))
    return str(path)


def preloading(path):
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {path}"}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("setting", [{"OMP_THREAD_LIMIT": "3"}, {"OMP_DYNAMIC": "true"}], ids=str)
def test_a_second_runtime(second_runtime, order, setting):
    python(
        ORDERS[order] + PRODUCTS,
        SECOND=second_runtime,
        ONEDNN=library.load().path,
        OMP_NUM_THREADS=str(max(8, os.cpu_count() + 1)),  # More than a dynamic team gets.
        **setting,
        **(preloading(second_runtime) if order == "preloaded" else {}),
    )


def test_a_runtime_with_a_limit_that_it_does_not_tell(tmp_path):
    """LLVM's does this under KMP_DEVICE_THREAD_LIMIT=2."""
    source = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <omp.h>
        int kmp_get_library() { return omp_get_max_threads(); }
        void GOMP_parallel(void* task, void* data, unsigned threads, unsigned flags) {
            void (*real)(void*, void*, unsigned, unsigned) = dlsym(RTLD_NEXT, "GOMP_parallel");
            if (!threads) threads = omp_get_max_threads();
            real(task, data, threads < 2 ? threads : 2, flags);
        }
    """
    build = "gcc", "-shared", "-fPIC", "-fopenmp", "-xc", "-", "-o", tmp_path / "limited.so"
    subprocess.run(build, input=source, text=True, check=True)
    python(PRODUCTS, OMP_NUM_THREADS="4", **preloading(tmp_path / "limited.so"))
