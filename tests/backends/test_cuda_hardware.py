"""What only a real GPU can show: indices above 2^31, and work that overlaps in time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import primitive_cache as pc
from support import reference
from support.cases import Draw
from support.devices import Backend

COLUMNS, REPEATS = 64, 2**22 + 8  # With 8 rows in a tile, that is just above 2^31 elements.


@pytest.fixture
def roomy(real_cupy):
    pool = real_cupy.get_default_memory_pool()
    pool.free_all_blocks()
    if real_cupy.cuda.Device().mem_info[0] < 20 << 30:
        pytest.skip("arrays of 2^31 elements need 20 GiB on the GPU")
    yield real_cupy
    pool.free_all_blocks()


WEIGHT, DEPTHWISE = Draw(1).array(COLUMNS, COLUMNS, 3) / 8, Draw(2).array(COLUMNS, 1, 3)
VAST = {
    "gelu": lambda f, put, x: f.gelu(x),
    "add": lambda f, put, x: f.add(x, put(WEIGHT[0, :, 0])),
    "softmax": lambda f, put, x: f.softmax(x, 2),
    "softmax across": lambda f, put, x: f.softmax(x, 1),
    "layer_norm": lambda f, put, x: f.layer_norm(x, (COLUMNS,)),
    "rms_norm": lambda f, put, x: f.rms_norm(x, (COLUMNS,)),
    "group_norm": lambda f, put, x: f.group_norm(x, 2),
    "attention": lambda f, put, x: f.scaled_dot_product_attention(x, x, x, is_causal=True),
    "sum": lambda f, put, x: f.sum(x, 2),
    "sum across": lambda f, put, x: f.sum(x, 1),
    "linear": lambda f, put, x: f.linear(x, put(WEIGHT[..., 0]), put(WEIGHT[0, :, 0])),
    "max_pool": lambda f, put, x: f.max_pool1d(x, (2,), (2,), (0,), (1,)),
    "conv": lambda f, put, x: f.conv1d(x.transpose(0, 2, 1), put(WEIGHT), padding=1),
    "depthwise": lambda f, put, x: f.conv1d(
        x.transpose(0, 2, 1), put(DEPTHWISE), padding=1, groups=COLUMNS
    ),
}


@pytest.mark.parametrize("name", VAST)
def test_gpu_indices_above_two_to_the_31(roomy, name):
    gpu, tile = Backend(roomy, "float16"), Draw(0).array(1, 8, COLUMNS)
    x = roomy.broadcast_to(gpu.put(tile), (REPEATS, 8, COLUMNS)).copy()
    result = VAST[name](pc, gpu.put, x)
    expected = VAST[name](reference, np.asarray, tile)[0]
    for index in (0, REPEATS // 2, REPEATS - 9, REPEATS - 1):
        gpu.check(result[index], expected)


@pytest.mark.parametrize("stream", ["shared", "own", "per thread"])
def test_gpu_threads_share_plans_while_they_are_evicted(real_cupy, cache, stream):
    gpu, weight = Backend(real_cupy, "float32"), Draw(0).array(24, 16, 3, 3)
    conv, streams = pc.Conv2d(gpu.put(weight), padding=1), real_cupy.cuda.Stream
    real_cupy.cuda.Device().synchronize()
    cache.resize(3)

    def work(seed):
        inputs = [Draw([seed, n]).array(2, 16, 30 + n, 40) for n in range(4)]
        with {"shared": streams.null, "per thread": streams.ptds}.get(stream) or streams(
            non_blocking=True
        ):
            arrays = [gpu.put(x) for x in inputs]
            results = [[pc.sum(conv(x), 2) for x in arrays] for _ in range(25)]
            for x, column in zip(inputs, zip(*results, strict=True), strict=True):
                expected = reference.conv2d(x, weight, padding=1).sum(2)
                for result in column:
                    gpu.check(result, expected)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert pc.stats().evictions > 100
