import psutil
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


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/pod/app", {"pod/memory.max": "4096", "pod/app/memory.max": "max"}, 4096),
        ("0::/outside/the/container", {"memory.max": "8192\n"}, 8192),
        ("5:cpu:/a\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "1024"}, 1024),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_the_limit_is_the_tightest_cgroups(tmp_path, groups, files, expected):
    texts = {"proc/self/cgroup": groups} | {
        f"sys/fs/cgroup/{name}": text for name, text in files.items()
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.memory_limit(tmp_path) == expected
