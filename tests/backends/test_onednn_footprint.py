"""The estimates of what entries hold, which the byte limit rests on."""

import pytest

from primitive_cache.bench import workers
from primitive_cache.bench.speed import footprints
from support import python


@pytest.mark.parametrize(
    "name",
    [
        "conv2d 3x3, 64",
        "conv1d 3 over 100,000",
        "conv_transpose1d 100",
        "Linear 384 to 1,536",
        "softmax over 100",
        "layer_norm over 16,000",
        "max_pool1d 200",
        "interpolate linear, 480,000",
    ],
)
def test_estimates_are_within_a_factor_of_two_of_rss(name):
    with workers.pool(1) as pool:
        _, estimate, growth = pool.submit(footprints.measure, name).result()
    assert 0.5 < growth / estimate < 2


def test_the_byte_limit_bounds_rss():
    python("""
        from primitive_cache.limits import resident_bytes
        pc.set_default(pc.PrimitiveCache(size=-1, max_bytes=32 << 20))
        x = rand(1, 1, 160_100)
        pc.interpolate(x, None, 3, "linear")
        before = resident_bytes()
        for n in range(1, 60):
            pc.interpolate(x[..., :-n], None, 3, "linear")
        assert pc.stats().evictions > 40 and resident_bytes() - before < 64 << 20
    """)


LIMIT = """
    import psutil, resource
    pc.softmax(rand(64, 4096))
    room = psutil.Process().memory_info().vms + (400 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
"""


@pytest.mark.parametrize(
    "call",
    [
        "pc.avg_pool1d(rand(1, 1, 200_000), 100_000, 1, 50_000)",
        "pc.adaptive_avg_pool1d(rand(1, 1, 100_000), 30_001)",
        "pc.conv_transpose1d(rand(1, 16, 4), rand(16, 16, 3), stride=4096)",
        "pc.conv_transpose1d(rand(1, 16, 1), rand(16, 16, 4000))",
        "pc.layer_norm(rand(1, 4_000_000), 4_000_000)",
        "pc.conv1d(rand(1, 16, 3000), rand(16, 16, 1001), padding=1000)",
    ],
)
def test_a_small_job_needs_little_memory(call):
    python(f"{LIMIT}\n    assert np.isfinite({call}).all()")


def test_a_primitive_that_does_not_fit_is_refused_before_onednn_aborts():
    done = python(
        f"{LIMIT}\n    pc.interpolate(rand(1, 1, 9), 60_000_000, None, 'linear')", status=1
    )
    assert "MemoryError: oneDNN's resampling_forward primitive needs about" in done.stderr


def test_the_first_wide_convolution_of_a_process_is_counted_like_the_next():
    python("""
        x, w, counted = np.ones((1, 1, 400_000), "f4"), rand(32, 1, 10), []
        for _ in range(2):
            with pc.use(pc.PrimitiveCache()):
                pc.conv1d(x, w, stride=5, padding=5)
                counted.append(pc.stats().nbytes)
        assert abs(counted[0] - counted[1]) < counted[1] / 2 + (256 << 10), counted
    """)
