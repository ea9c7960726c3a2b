import numpy as np
import pytest

from primitive_cache import PrimitiveCache, limits
from primitive_cache.policies import registry


def misses_of(cache, keys, **options):
    before = cache.stats().misses
    for key in keys:
        cache.get_or_create(key, int, **options)
    return cache.stats().misses - before


@pytest.mark.parametrize("make", [lambda n: n, lambda n: (object(), 1)], ids=["numbers", "objects"])
def test_keys_that_never_return_do_not_grow_it(make):
    cache = PrimitiveCache(policy="lru")
    for start in range(0, 100_000, 1000):
        misses_of(cache, map(make, range(start, start + 1000)))
        assert cache.stats().size <= 256


@pytest.mark.parametrize("policy", registry.BUILT_IN)
def test_it_grows_to_hold_a_loop_and_shrinks_when_that_ends(policy):
    cache = PrimitiveCache(policy=policy)
    assert [misses_of(cache, range(3000)) for _ in range(6)][3:] == [0, 0, 0]
    assert misses_of(cache, list(range(10)) * 5000) == 0
    assert len(cache) == cache.stats().size == 64


@pytest.mark.parametrize("keys", [35_000, 75_000])
def test_keys_that_seldom_return_do_not_grow_it(keys):
    cache = PrimitiveCache(policy="lru")
    misses_of(cache, np.random.default_rng(0).integers(0, keys, 100_000).tolist(), nbytes=1)
    assert cache.stats().peak_nbytes <= 300


def test_it_stays_under_max_bytes():
    cache = PrimitiveCache(max_bytes=500_000)
    for _ in range(4):
        misses_of(cache, range(3000), nbytes=1000)
    assert (cache.stats().peak_nbytes, len(cache)) == (500_000, 500)


def test_only_auto_has_a_default_byte_limit():
    cache = PrimitiveCache()
    assert cache.stats().max_bytes == limits.memory_limit() // 32
    cache.resize(10)
    assert cache.stats().max_bytes is None
