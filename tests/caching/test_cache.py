import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import cachetools
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import primitive_cache as pc
from primitive_cache import PrimitiveCache
from primitive_cache.dispatch.rules import OPERATORS


@given(
    size=st.integers(1, 40),
    keys=st.integers(1, 80),
    seed=st.integers(0, 99),
    by_bytes=st.booleans(),
)
def test_lru_counts_equal_cachetools(size, keys, seed, by_bytes):
    weigh = (lambda key: 1 + key % 7) if by_bytes else (lambda key: 1)
    oracle = cachetools.cached(cachetools.LRUCache(size, weigh), info=True)(lambda key: key)
    bounds = {"size": -1, "max_bytes": size} if by_bytes else {"size": size}
    cache = PrimitiveCache(**bounds, policy="lru")
    for key in np.random.default_rng(seed).integers(0, keys, 1500).tolist():
        assert cache.get_or_create(key, lambda key=key: key, nbytes=weigh) == oracle(key)
    stats, info = cache.stats(), oracle.cache_info()
    assert (stats.hits, stats.misses, stats.nbytes) == (info.hits, info.misses, info.currsize)
    assert all(key in cache for (key,) in oracle.cache)


def test_statistics_resize_and_clear():
    cache = PrimitiveCache(size=3, policy="lru")
    for key in "abcad":
        cache.get_or_create(key, lambda: None, cost_seconds=0.5, nbytes=10)
    assert ("b" in cache, "a" in cache, len(cache)) == (False, True, 3)
    s = cache.stats()
    assert (s.hits, s.misses, s.evictions, s.nbytes, s.peak_nbytes, s.creation_seconds) == (
        1,
        4,
        1,
        30,
        30,
        2,
    )
    with pytest.raises(AttributeError):
        s.hits = 0
    assert "c" in cache  # Asking is not a use.
    cache.resize(2)
    assert ("c" in cache, cache.stats().evictions, cache.stats().size) == (False, 2, 2)
    cache.clear()
    assert (len(cache), cache.stats().nbytes, cache.stats().evictions) == (0, 0, 2)


def test_off_and_oversized_return_the_value_uncached():
    off, small = PrimitiveCache(size=0), PrimitiveCache(size=4, max_bytes=100)
    assert [off.get_or_create(1, lambda: 7) for _ in range(2)] == [7, 7]
    assert (len(off), off.stats().misses) == (0, 2)
    small.get_or_create("kept", int, nbytes=100)
    assert small.get_or_create("large", lambda: 7, nbytes=101) == 7
    assert ("kept" in small, "large" in small) == (True, False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", -2),
        ("size", 1.5),
        ("size", True),
        ("size", "8"),
        ("size", None),
        ("max_bytes", 0),
        ("max_bytes", "lots"),
        ("policy", "best"),
        ("policy", object),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        PrimitiveCache(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("nbytes", -1),
        ("nbytes", 0.5),
        ("nbytes", lambda value: -1),
        ("cost_seconds", -1),
        ("cost_seconds", float("nan")),
        ("cost_seconds", "1"),
    ],
)
def test_bad_costs_are_named_and_leave_the_key_usable(cache, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        cache.get_or_create("key", int, **{name: value})
    assert cache.get_or_create("key", lambda: 3) == 3


def test_a_finalizer_may_use_the_cache():
    cache, seen = PrimitiveCache(size=1, policy="lru"), []

    class Value:
        def __del__(self):
            seen.append(cache.get_or_create("from finalizer", lambda: 5))

    cache.get_or_create(1, Value)
    cache.get_or_create(2, int)
    assert (seen, len(cache)) == ([5], 1)


@pytest.mark.parametrize("size", [4, "auto"])
def test_nothing_evicted_stays_alive(size):
    class Thing:
        pass

    cache, alive = PrimitiveCache(size=size), weakref.WeakSet()
    for _ in range(1000):
        alive.add(key := Thing())
        for _ in range(2):
            alive.add(cache.get_or_create((key, 1), Thing))
    del key
    gc.collect()
    assert len(alive) == 2 * len(cache) <= 512


def test_use_is_for_this_context_and_set_default_for_every_thread(cache):
    x = np.ones(3, np.float32)
    with pc.use(PrimitiveCache()) as local, ThreadPoolExecutor(1) as pool:
        pc.relu(x)
        pool.submit(pc.tanh, x).result()
        assert pc.stats() == local.stats()
    assert (local.stats().misses, cache.stats().misses, pc.stats()) == (1, 1, cache.stats())
    with pytest.raises(TypeError, match="PrimitiveCache"):
        pc.set_default({})


def test_a_creations_cost_includes_the_operators_rule(cache, monkeypatch):
    def slowly(*args):
        time.sleep(0.1)
        return operator.rule(*args)

    operator = OPERATORS["unary"]
    monkeypatch.setitem(OPERATORS, "unary", operator._replace(rule=slowly))
    pc.relu(np.ones(3, np.float32))
    assert cache.stats().creation_seconds >= 0.1


def test_entries_are_listed_and_discarded():
    cache = PrimitiveCache(size=2, policy="lru")
    for key, cost in (("a", 0.5), ("b", 2)):
        cache.get_or_create(key, list, cost_seconds=cost, nbytes=7)
    assert [(e.key, e.cost_seconds, e.nbytes) for e in cache.entries()] == [
        ("a", 0.5, 7),
        ("b", 2, 7),
    ]
    assert (cache.discard("a"), cache.discard("a")) == (True, False)
    with pytest.raises(TypeError, match="unhashable"):
        cache.discard([])
    stats = cache.stats()
    assert (stats.entries, stats.nbytes, stats.evictions, stats.hits) == (1, 7, 0, 0)


def test_a_key_that_is_discarded_during_its_creation_is_not_stored():
    cache = PrimitiveCache()
    assert cache.get_or_create("key", lambda: cache.discard("key")) is False
    assert "key" not in cache


def test_the_operators_entries_are_listed_and_discarded(cache):
    pc.relu(np.ones(3, np.float32))
    (entry,) = pc.entries()
    assert (entry.key.operator, entry.nbytes) == ("unary", pc.stats().nbytes)
    assert cache.discard(entry.key) and not pc.entries()


def test_max_bytes_as_a_text():
    assert PrimitiveCache(max_bytes="256MiB").stats().max_bytes == 256 << 20
    with pytest.raises(ValueError, match=r"max_bytes='1,5GB'.*256MiB"):
        PrimitiveCache(max_bytes="1,5GB")
