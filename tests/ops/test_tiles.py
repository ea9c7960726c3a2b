"""Sizes that run on shared tiles give the values of float64, and stay inside their arrays."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.lookup import BACKENDS
from primitive_cache.caching import parts
from primitive_cache.ir import tiles
from primitive_cache.ir.dtypes import numpy_dtype
from support import python, reference
from support.cases import Draw, by_torch
from support.devices import Backend
from support.streams import FAMILIES, channels_last

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
CPU, MARGIN = Backend(np, "float32"), 4096
EDGES = sorted({*range(1, 70), *(m << e + 4 for m in (4, 5, 6, 7) for e in (0, 1, 2))})
SIZES = sorted({n + step for n in EDGES for step in (-1, 0, 1)} - {0})


@pytest.fixture(autouse=True)
def from_the_first_size(monkeypatch):
    monkeypatch.setattr(parts, "_EXACT_SIZES", 0)


def guarded(values, dtype):
    """A read outside the array would find NaN."""
    array, _ = channels_last(values.shape, dtype, MARGIN, np.nan)
    array[...] = values
    return array


def check(cpu, name, size):
    call, expected, shapes = FAMILIES[name]
    values = [Draw([size, at]).array(*shape) for at, shape in enumerate(shapes(size))]
    arrays, wanted = [guarded(v, cpu.dtype) for v in values], expected(*values)
    cpu.check(call(*arrays), wanted)
    out, memory = channels_last(wanted.shape, cpu.dtype, MARGIN, 77)
    cpu.check(call(*arrays, out=out), wanted)
    assert (memory[:MARGIN] == 77).all() and (memory[-MARGIN:] == 77).all()
    if wanted.shape == arrays[0].shape:
        cpu.check(call(*arrays, out=arrays[0]), wanted)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_size_around_the_edges(name, dtype):
    if dtype not in BACKENDS["cpu"].dtypes():
        pytest.skip(f"this CPU has no {dtype}")
    sizes = SIZES if dtype == "float32" else SIZES[::7]
    for size in sizes:
        check(Backend(np, numpy_dtype(dtype)), name, size)
    assert pc.stats().shared_hits >= len(sizes)


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_random_filters_on_batches(request, monkeypatch, name):
    monkeypatch.setattr(tiles, "_LEAST_PER_SIGNAL", 0)
    rounds = 3 * request.config.getoption("rounds")
    for d in map(Draw, range(rounds)):
        (kernel, stride), dilation = d.ints(2, 1, d.pick(3, 9)), d.pick(1, 1, 2, 5)
        reach = (kernel - 1) * dilation + 1
        options = {"stride": stride, "dilation": dilation, "padding": d.ints(1, 0, reach + 1)}
        if name != "conv1d":
            options["output_padding"] = d.ints(1, 0, max(stride, dilation) - 1)
        x = d.array(d.pick(1, 2), 8, reach + 4 + d.ints(1, 0, d.pick(30, 300))[0])
        args = x, d.array(8, 8, kernel), d.maybe(8)
        arrays = guarded(x, "float32"), *(a if a is None else CPU.put(a) for a in args[1:])
        CPU.check(getattr(pc, name)(*arrays, **options), by_torch(name, args, options))
    assert pc.stats().shared_misses > rounds


def test_each_tile_is_checked_for_nan_and_for_flat_rows():
    x = Draw(0).array(101, 24)
    x[[3, 99], 5] = np.nan
    CPU.check(pc.softmax(CPU.put(x)), reference.softmax(x, 1))
    x[[3, 99]] = 12345.678
    CPU.check(pc.layer_norm(CPU.put(x), 24), reference.layer_norm(x, (24,)))
    assert pc.stats().shared_misses == 4


def test_threads_share_tiles_that_are_evicted_and_promoted(cache):
    cache.resize(24)

    def work(seed):
        for size in Draw(seed).ints(25, 41, 47):
            for name in ("linear, as a layer", "conv1d", "gelu", "layer_norm"):
                check(CPU, name, size if seed % 2 else 43)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert min(pc.stats().evictions, pc.stats().promotions, pc.stats().shared_hits) > 0


def test_400_sizes_take_at_most_100_creations_by_onednns_own_count():
    pytest.importorskip("torch")  # It gives the residuals' shapes.
    log = python(
        """
        from support.streams import FAMILIES, channels_last
        for name, (call, _, shapes) in FAMILIES.items():
            os.write(1, f"family {name}\\n".encode())
            with pc.use(pc.PrimitiveCache()):
                for size in np.random.default_rng(0).permutation(np.arange(40, 3001))[:400]:
                    call(*(channels_last(shape)[0] for shape in shapes(int(size))))
                assert pc.stats().misses == 400
        """,
        ONEDNN_VERBOSE="2",
        timeout=280,
    ).stdout
    counts = {
        text.partition("\n")[0]: len(re.findall("create:cache_miss", text))
        for text in log.split("family ")[1:]
    }
    assert len(counts) == len(FAMILIES)
    assert all(10 < count <= 100 for count in counts.values()), str(counts)


def test_a_shape_is_cached_where_its_exact_primitive_fits_and_its_tiles_do_not():
    layer, x = pc.Linear(np.ones((64, 64), np.float32)), np.ones((333, 64), np.float32)
    layer(x)
    with pc.use(pc.PrimitiveCache(max_bytes=pc.stats().nbytes)):
        for rows in (100, 101, *[333] * 20):
            assert (layer(x[:rows]) == 64).all()
        assert pc.stats().hits >= 18
