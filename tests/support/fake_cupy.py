"""A stand-in for the parts of CuPy that the product calls, for machines without a GPU.

Kernels are the product's own sources, built by the host's C++ compiler. cuBLAS is NumPy, written
from its documented column-major contract. `test_cupy_contract.py` holds these names and
signatures to the real CuPy. Fresh memory is full of NaN and has guard bands. The device can run
out of it, also while the pool holds idle blocks.
"""

import contextlib
import contextvars
import ctypes
import functools
import hashlib
import itertools
import re
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

__version__ = "14.0.0"
log = []  # ("compile" | "launch" | "gemm" | "synchronize" | "unload" | "free", detail)
capacity = 1 << 36  # Bytes, of all devices together.
_taken = {}
_GUARD = 256
_blocks = weakref.WeakSet()
_folder = tempfile.TemporaryDirectory()
_device = contextvars.ContextVar("device", default=0)


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = _device.get() if device is None else device
        self._tokens = []

    def __enter__(self):
        self._tokens.append(_device.set(self.id))

    def __exit__(self, *args):
        _device.reset(self._tokens.pop())

    @property
    def mem_info(self):
        return capacity - sum(_taken.copy().values()), capacity

    def synchronize(self):
        log.append(("synchronize", None))


class Stream:
    _numbers = itertools.count(16)

    def __init__(self):
        self.ptr = next(self._numbers)
        self._is_capturing = False

    def __enter__(self):
        self._token = _stream.set(self)
        return self

    def __exit__(self, *args):
        _stream.reset(self._token)

    def synchronize(self):
        log.append(("synchronize", self.ptr))

    def begin_capture(self):
        self._is_capturing = True

    def end_capture(self):
        self._is_capturing = False

    def is_capturing(self):
        return self._is_capturing


_stream = contextvars.ContextVar("stream", default=Stream())  # noqa: B039


class Event:
    stream = None

    def __init__(self, block=False, disable_timing=False, interprocess=False):
        pass

    def record(self, stream=None):
        self.stream = stream.ptr

    def synchronize(self):
        log.append(("synchronize", self.stream))


class _Block:
    def __init__(self, size):
        self.whole = np.full(size + 2 * _GUARD + 16, 0xFF, np.uint8)
        self.start = _GUARD + -self.whole.ctypes.data % 16
        self.bytes = self.whole[self.start : self.start + size]
        self.ptr = self.whole.ctypes.data + self.start
        _blocks.add(self)

    def is_intact(self):
        guards = self.whole[: self.start], self.whole[self.start + self.bytes.size :]
        return all((guard == 0xFF).all() for guard in guards)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


class _Reservation:
    """Bytes taken from the device."""

    def __init__(self, size):
        if size > Device().mem_info[0]:
            raise CUDARuntimeError(2)
        _taken[id(self)] = self.size = size
        self.pieces = weakref.WeakSet()

    def __del__(self, taken=_taken):
        taken.pop(id(self), None)

    @property
    def idle(self):
        return self.size - sum(piece.bytes.size for piece in list(self.pieces))


class Memory(_Block):
    """A bare `cudaMalloc`, which knows nothing of the pool."""

    def __init__(self, size):
        self._reservation = _Reservation(size)
        super().__init__(size)

    def __del__(self):
        if log is not None and hasattr(self, "bytes"):
            log.append(("free", self.bytes.size))


class MemoryPool:
    """It keeps what is freed, splits large blocks, and can release only wholly idle ones."""

    def __init__(self):
        self._reservations = []
        self._limit = 0
        self._lock = threading.RLock()

    def malloc(self, size):
        with self._lock:
            reservation = next((r for r in self._reservations if r.idle >= size), None)
            reservation = reservation or self._reserve(size) or self._reserve(size)
            if reservation is None:
                raise OutOfMemoryError(size)
            reservation.pieces.add(piece := _Block(size))
            return piece

    def _reserve(self, size):
        if not self._limit or self.total_bytes() + size <= self._limit:
            with contextlib.suppress(CUDARuntimeError):
                self._reservations.append(_Reservation(size))
                return self._reservations[-1]
        self.free_all_blocks()
        return None

    def free_all_blocks(self):
        with self._lock:
            self._reservations = [r for r in self._reservations if r.pieces]

    def total_bytes(self):
        return sum(r.size for r in self._reservations)

    def used_bytes(self):
        return sum(r.size - r.idle for r in self._reservations)

    def get_limit(self):
        return self._limit

    def set_limit(self, size=None):
        self._limit = size


_pool = MemoryPool()
_allocator = _pool.malloc


def get_default_memory_pool():
    return _pool


def get_allocator():
    return _allocator


def set_allocator(allocator=None):
    global _allocator
    _allocator = allocator or Memory


def alloc(size):
    return _allocator(size)


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self._block = memptr or alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self._host = np.ndarray(shape, dtype, self._block.bytes, 0, strides)
        self._device = _device.get()

    def _view(self, host):
        assert host.size == 0 or np.shares_memory(host, self._host), "CuPy would copy here"
        view = object.__new__(ndarray)
        view.__dict__.update(self.__dict__, _host=host)
        return view

    def __getattr__(self, name):
        if name in ("shape", "strides", "dtype", "ndim", "size", "nbytes", "itemsize", "flags"):
            return getattr(self._host, name)
        raise AttributeError(name)

    def __getitem__(self, index):
        return self._view(self._host[index])

    def __reduce__(self):
        return asarray, (self.get(),)

    @property
    def device(self):
        return Device(self._device)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._host.ctypes.data, device_id=self._device)

    @property
    def T(self):
        return self._view(self._host.T)

    def transpose(self, *axes):
        return self._view(self._host.transpose(*axes))

    def reshape(self, *shape):
        return self._view(self._host.reshape(*shape))

    def copy(self, order="C"):
        return asarray(self._host)

    def get(self):
        return self._host.copy()


def asarray(a):
    array = ndarray(a.shape, a.dtype)
    array._host[...] = a
    return array


def full(shape, fill_value, dtype=None):
    return asarray(np.full(shape, fill_value, dtype))


def copyto(dst, src):
    np.copyto(dst._host, src._host)


def broadcast_to(array, shape):
    return array._view(np.broadcast_to(array._host, shape))


def compile_using_nvrtc(source, options=(), cache_in_memory=False):
    log.append(("compile", source))
    return source.encode(), None


#: What stands for each instruction of PTX, with the names that are in scope there.
_INSTRUCTIONS = {
    "cvt.f32.f16": "value = __builtin_bit_cast(_Float16, bits);",
    "cvt.rn.f16.f32": "bits = __builtin_bit_cast(Half, (_Float16)value);",
    "cvt.rn.f16x2.f32": "f.pairs[i] = pair_of(sums.at[2 * i], sums.at[2 * i + 1]);",
    "ex2.approx.ftz.f32": "x = exp2f(x);",
    "cp.async.ca.shared.global": "start_copy(&to, from, left > 0 ? 16 : 0);",
    "cp.async.wait_all": "finish_copies();",
    "ldmatrix.sync.aligned.m8n8.x4.shared.b16": "ldmatrix(f.pairs, line, false);",
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16": (
        "unsigned r[4]; ldmatrix(r, line, true); f = {r[0], r[2], r[1], r[3]};"
    ),
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": (
        "mma(c, left.pairs, right.pairs[half], right.pairs[half + 2]);"
    ),
}


@functools.cache
def _build(source):
    statement = r'(?s)asm(?: volatile)?\("([\w.]+).*?\);\n'
    source = re.sub(statement, lambda found: _INSTRUCTIONS[found[1]] + "\n", source)
    text = Path(__file__).with_name("host.h").read_text().replace("// KERNEL SOURCE", source)
    path = Path(_folder.name, hashlib.sha256(text.encode()).hexdigest() + ".so")
    # A misaligned vector access or an overflowing index stops the run, as it would go wrong on a GPU.
    checks = (
        "-fsanitize=alignment,signed-integer-overflow,bounds",
        "-fsanitize-undefined-trap-on-error",
    )
    command = [
        "g++",
        "-std=c++17",
        "-w",
        "-U_FORTIFY_SOURCE",  # It forbids a jump to another stack.
        "-shared",
        "-fPIC",
        "-nostdinc++",
        *checks,
        "-xc++",
        "-",
        "-o",
        path,
    ]
    subprocess.run(command, input=text, text=True, check=True)
    return ctypes.PyDLL(path).launch


class Module:
    def load(self, cubin):
        self.source = cubin.decode()
        self.device = _device.get()

    def get_function(self, name):
        assert f"void {name}(" in self.source
        launch, barriers = _build(self.source), "__syncthreads" in self.source

        def function(grid, block, args):
            (words,) = args
            assert words.size == 1 and self.device == _device.get()
            log.append(("launch", _stream.get().ptr))
            pointer, nbytes = ctypes.c_void_p(words.ctypes.data), ctypes.c_size_t(words.nbytes)
            assert launch(*grid, *block, pointer, nbytes, barriers) == 0
            assert all(block.is_intact() for block in list(_blocks))

        return function

    def __del__(self):
        if log is not None:
            log.append(("unload", self.device))


class _Handle(threading.local):
    math_mode = 0


_handle = _Handle()
TF32_TENSOR_OP_MATH, DISALLOW_REDUCED_PRECISION_REDUCTION = 3, 16


def getMathMode(handle):
    return _handle.math_mode


def setMathMode(handle, mode):
    _handle.math_mode = mode


def _product(a, b):
    """Be as inexact as the math mode allows."""
    is_half, mode = a.dtype == np.float16, _handle.math_mode
    a, b = a.astype(np.float32), b.astype(np.float32)
    if mode & 15 == TF32_TENSOR_OP_MATH:
        a, b = ((m.view(np.int32) & -(1 << 13)).view(np.float32) for m in (a, b))
    if is_half and not mode & DISALLOW_REDUCED_PRECISION_REDUCTION:
        cut = a.shape[2] // 2
        return np.float16(a[..., :cut] @ b[:, :cut]) + np.float16(a[..., cut:] @ b[:, cut:])
    return a @ b


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    def stack(address, data_type, rows, columns, leading, stride, transposed=0):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert leading >= rows, "CUBLAS_STATUS_INVALID_VALUE"
        dtype = np.dtype({0: np.float32, 2: np.float16}[data_type])
        first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
        strides = np.array([stride, 1, leading]) * dtype.itemsize
        matrices = np.lib.stride_tricks.as_strided(first, (batchCount, rows, columns), strides)
        return matrices.swapaxes(1, 2) if transposed else matrices

    assert (computeType, algo) == (68, -1)
    assert [ctypes.c_float.from_address(scalar).value for scalar in (alpha, beta)] == [1, 0]
    log.append(("gemm", _stream.get().ptr))
    a, b = stack(A, Atype, m, k, lda, strideA, transa), stack(B, Btype, k, n, ldb, strideB, transb)
    stack(C, Ctype, m, n, ldc, strideC)[...] = _product(a, b)
    assert all(block.is_intact() for block in list(_blocks))


def get_current_stream():
    return _stream.get()


def getDevice():
    return _device.get()


def getDeviceCount():
    return 2


def getDeviceProperties(device):
    return {"name": b"Emulated", "major": 0, "minor": 0, "totalGlobalMem": capacity}


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Memory=Memory,
    MemoryPool=MemoryPool,
    Module=Module,
    Stream=Stream,
    alloc=alloc,
    get_allocator=get_allocator,
    set_allocator=set_allocator,
    get_current_stream=get_current_stream,
    compiler=SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc),
    cublas=SimpleNamespace(
        gemmStridedBatchedEx=gemmStridedBatchedEx, getMathMode=getMathMode, setMathMode=setMathMode
    ),
    device=SimpleNamespace(get_cublas_handle=lambda: 1),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDevice=getDevice,
        getDeviceCount=getDeviceCount,
        getDeviceProperties=getDeviceProperties,
    ),
)
