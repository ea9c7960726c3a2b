"""What the CUDA backend asks of CuPy, seen through the stand-in. Values are in `tests/ops`."""

import ctypes
import json
from importlib import metadata

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.cuda import lowering, products
from primitive_cache.backends.cuda.steps import Launch
from primitive_cache.bench.cli import main
from primitive_cache.bench.replay import live
from primitive_cache.bench.results import Setup
from primitive_cache.bench.streams import catalog
from primitive_cache.dispatch import plans, slow_path
from primitive_cache.dispatch.checks import plain
from primitive_cache.ir.key import Key, Operand
from support import ROOT, reference
from support.cases import CASES, Draw
from support.devices import Backend, each_array


@pytest.fixture
def cupy(emulated_cupy):
    return emulated_cupy


def ones(cupy, *shape):
    return cupy.full(shape, 1, np.float32)


def events(cupy):
    kinds = [kind for kind, _ in cupy.log]
    cupy.log.clear()
    return kinds


def test_a_hit_only_launches_and_on_the_current_stream(cupy):
    x, conv = ones(cupy, 1, 4, 6, 6), pc.Conv2d(ones(cupy, 4, 4, 3, 3), ones(cupy, 4))
    conv(x)
    events(cupy)
    with cupy.cuda.Stream() as stream:
        conv(x)
    assert set(cupy.log) == {("launch", stream.ptr), ("gemm", stream.ptr)}


def test_one_compile_serves_many_shapes(cupy):
    for rows in range(1, 20):
        pc.softmax(ones(cupy, rows, 65 + rows))
    assert (events(cupy).count("compile"), pc.stats().misses) == (1, 19)


def test_an_evicted_kernel_is_loaded_again_without_a_compile(cupy, cache):
    for _ in range(3):
        pc.gelu(ones(cupy, 5))
        cache.clear()
    kinds = events(cupy)
    assert (kinds.count("compile"), kinds.count("unload")) == (1, 3)


def test_results_stay_on_their_device_and_mixing_is_an_error(cupy):
    with cupy.cuda.Device(1):
        far = ones(cupy, 3)
    assert [pc.relu(x).device.id for x in (far, ones(cupy, 3), far)] == [1, 0, 1]
    assert pc.stats().misses == 2
    with pytest.raises(ValueError, match="other is on cuda:0, but input is on cuda:1"):
        pc.add(far, ones(cupy, 3))
    with pytest.raises(ValueError, match="weight is on cuda:0, but input is on cpu"):
        pc.Linear(ones(cupy, 3, 3))(np.ones(3, np.float32))
    with pytest.raises(ValueError, match="out is on cpu"):
        pc.relu(far, out=np.ones(3, np.float32))


def test_a_large_convolution_is_unfolded_in_parts(cupy, monkeypatch):
    monkeypatch.setattr(products, "_UNFOLD_BYTES", 4000)
    gpu, x, w = Backend(cupy, "float32"), Draw(0).array(2, 40, 9, 9), Draw(1).array(6, 20, 3, 3)
    gpu.check(pc.conv2d(gpu.put(x), gpu.put(w), groups=2), reference.conv2d(x, w, groups=2))
    assert events(cupy).count("gemm") == 49


def test_the_benchmark_replays_a_stream_and_info_lists_the_devices(cupy, tmp_path, capsys):
    row = live.replay(catalog.load("loop", 30), Setup("lru", 4), "cuda", lambda count: None)
    assert (row.misses, row.unbuilt_lookups, events(cupy).count("gemm")) == (30, 0, 30)
    assert main(["info", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["cuda"]["gpus"]) == 2


@pytest.mark.parametrize("name", catalog.REAL)
def test_all_forward_primitives_of_the_real_streams_have_a_cuda_form(name):
    from primitive_cache.bench.replay import as_operator
    from primitive_cache.bench.streams import log_line

    for logged in map(log_line.LogLine.parse, catalog.load(name, 2000).names):
        if not logged.propagation.startswith("backward"):
            described = plans.describe(as_operator.key_of(logged, "cuda:0"))
            assert lowering.assemble(described.descriptor, 90).steps


def test_a_failed_product_leaves_the_math_mode_as_it_was(cupy, monkeypatch):
    def fail(*args):
        raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")

    monkeypatch.setattr(cupy.cuda.cublas, "gemmStridedBatchedEx", fail)
    with pytest.raises(RuntimeError, match="CUBLAS"):
        pc.matmul(ones(cupy, 2, 2), ones(cupy, 2, 2))
    assert cupy.getMathMode(1) == 0


def shaped(dtype, *shape):
    """Return an array that claims to be dense, and has no memory."""
    strides = np.cumprod([np.dtype(dtype).itemsize, *shape[:0:-1]])[::-1]
    return np.lib.stride_tricks.as_strided(np.zeros(1, dtype), shape, strides)


@pytest.fixture
def programs(monkeypatch):
    """Make the operators return their CUDA programs. Nothing runs, so arrays can be vast."""
    made = []

    def lower(name, options, operands, out):
        key = Key(name, plain(options), "cuda:0", tuple(map(Operand.of, operands)))
        made.append(lowering.assemble(plans.describe(key).descriptor, 90))
        return made[-1]

    monkeypatch.setattr(slow_path, "run", lower)
    return made


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("sum", ()),
        ("max", (2,)),
        ("softmax", ()),
        ("layer_norm", (50_000_001,)),
        ("adaptive_avg_pool1d", (1,)),
        ("adaptive_avg_pool1d", (2,)),
        ("avg_pool1d", (30_000_000, 10_000_000)),
        ("max_pool1d", (50_000_001,)),
    ],
)
def test_few_long_rows_are_spread_over_many_blocks(programs, name, args):
    x = shaped("float32", 1, 2, 50_000_001)
    program = getattr(pc, name)(x, *args)
    readers = [s for s in program.steps if any(t and t.size == x.size for t in s.tensors)]
    assert min(step.blocks for step in readers) >= 1000
    assert program.scratch_bytes < x.nbytes / 100 and not program.constants


@pytest.mark.parametrize(("batch", "is_tiled"), [(1, False), (128, True)])
def test_long_walks_go_to_cublas_unless_they_fill_the_device(programs, batch, is_tiled):
    query, keys = shaped("float16", batch, 32, 1, 128), shaped("float16", batch, 8, 16384, 128)
    pc.scaled_dot_product_attention(query, keys, keys, enable_gqa=True)
    pc.conv2d(shaped("float16", batch, 2048, 9, 9), shaped("float16", 256, 2048, 3, 3))
    for program in programs:
        assert all(isinstance(step, Launch) for step in program.steps) == is_tiled


@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_columns_are_reduced_where_they_lie(programs, name):
    x = shaped("float32", 32, 112, 112, 128)
    assert getattr(pc, name)(x, (1, 2)).scratch_bytes < x.nbytes / 20


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "area"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_small_resizing_needs_no_large_intermediate(programs, mode, step):
    x = shaped("float32", 1, 1, *(3, 20_000)[::step])
    assert pc.interpolate(x, (20_000, 3)[::step], mode=mode).scratch_bytes <= x.nbytes


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = metadata.files("nvidia-cuda-nvrtc-cu12")
    except metadata.PackageNotFoundError:
        pytest.skip("NVIDIA's NVRTC wheel is not installed")
    (path,) = (file.locate() for file in files if file.name == "libnvrtc.so.12")
    (builtins,) = path.parent.glob("libnvrtc-builtins.so.*")
    ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def sources(programs):
    """Return the kernels of a spread of calls."""
    for index, (make, name, _) in enumerate(CASES.values()):
        if "transpose" not in name and name != "reshape":
            args, options = make(Draw(index), name)
            getattr(pc, name)(
                *each_array(Backend(np, ["float32", "float16"][index % 2]).put, args), **options
            )

    for dtype in ("float32", "float16"):
        for batch in (2, 2**20):
            maps = shaped(dtype, batch, 16, 16, 16)
            for weight, groups in (
                (shaped(dtype, 16, 1, 3, 3), 16),
                (shaped(dtype, 8, 16, 3, 3), 1),
            ):
                pc.conv2d(maps, weight, shaped(dtype, len(weight)), groups=groups)
            pc.interpolate(maps, 5), pc.gelu(maps)
            pc.interpolate(maps, 32), pc.interpolate(maps, 5, mode="bilinear")
            for columns in (4096, 200_000):
                rows = shaped(dtype, batch, 1, columns)
                pc.softmax(rows), pc.log_softmax(rows), pc.layer_norm(rows, columns)
                pc.rms_norm(rows, columns), pc.group_norm(rows, 1)
                pc.adaptive_avg_pool1d(rows, 3), pc.max_pool1d(rows, 1000)
                pc.avg_pool1d(rows, 1000, padding=1), pc.avg_pool1d(rows, 3, divisor_override=2)
        for batch, length, width in ((1, 9, 8), (1, 50_000, 8), (1, 50_000, 256), (2**24, 2, 128)):
            tokens = shaped(dtype, batch, length, width)
            for mask in (None, shaped(bool, length, length), shaped(dtype, length, length)):
                pc.scaled_dot_product_attention(tokens, tokens, tokens, mask, 0, mask is None)
    steps = [step for program in programs for step in program.steps]
    return {step.source: step.kernel for step in steps if isinstance(step, Launch)}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_kernel_compiles_with_nvrtc(nvrtc, programs, arch):
    found = sources(programs)
    assert set(found.values()) == {
        path.stem for path in (ROOT / "primitive_cache/backends/cuda/kernels").glob("*.cu")
    }
    assert {kernel for source, kernel in found.items() if "#define WIDE 1" in source} == set(
        found.values()
    )
    # CuPy adds the last option to ours.
    options = (ctypes.c_char_p * 3)(
        b"--std=c++17", f"-arch={arch}".encode(), b"--device-as-default-execution-space"
    )
    for source in found:
        program, size, log = (
            ctypes.c_void_p(),
            ctypes.c_size_t(),
            ctypes.create_string_buffer(1 << 20),
        )
        assert (
            nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"", 0, None, None)
            == 0
        )
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        assert status == 0 and size.value, log.value.decode()
