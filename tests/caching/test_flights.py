"""Threads that miss one key together."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from primitive_cache import PrimitiveCache
from primitive_cache.caching import flights


def together(count, function):
    barrier = threading.Barrier(count)

    def call(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(call, index) for index in range(count)]


def until_waiting(count):
    deadline = time.monotonic() + 30
    while len(flights._waiting) < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_eight_threads_missing_one_key_create_it_once(cache):
    made = []

    def factory():
        made.append(object())
        until_waiting(7)
        return made[-1]

    futures = together(8, lambda _: cache.get_or_create("k", factory))
    assert [future.result() for future in futures] == made * 8
    assert (cache.stats().misses, cache.stats().hits) == (1, 7)


def test_a_failure_reaches_every_waiter_and_is_not_cached(cache):
    raised = []

    def factory():
        raised.append(OSError("no"))
        if len(raised) == 1:
            until_waiting(7)
        raise raised[-1]

    futures = together(8, lambda _: cache.get_or_create("k", factory))
    assert len(raised) == 1 and [future.exception() for future in futures] == raised * 8
    assert (cache.stats().misses, cache.stats().hits) == (8, 0)
    assert cache.get_or_create("k", lambda: 1) == 1


def test_waiters_take_over_from_an_interrupted_creator(cache):
    def interrupted():
        waiter.append(pool.submit(cache.get_or_create, "k", lambda: 2))
        until_waiting(1)
        raise KeyboardInterrupt

    waiter = []
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        cache.get_or_create("k", interrupted)
    assert waiter[0].result() == 2


def test_a_cache_that_is_off_shares_no_creation():
    cache, both = PrimitiveCache(size=0), threading.Barrier(2, timeout=30)
    futures = together(2, lambda _: cache.get_or_create("k", both.wait))
    assert {future.result() for future in futures} == {0, 1}


def test_other_keys_do_not_wait_and_clear_disowns_a_creation(cache):
    def factory():
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(cache.get_or_create, "other", lambda: 1).result() == 1
        cache.clear()
        return "stale"

    assert cache.get_or_create("k", factory) == "stale"
    assert len(cache) == 0


@pytest.mark.parametrize("route", ["direct", "future", "join"])
def test_a_factory_that_needs_its_own_key_raises(cache, route):
    def ask():
        return cache.get_or_create("k", int)

    def through_pool():
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(ask)
            if route == "future":
                future.result()
        return future.result()  # Leaving the block has joined the thread.

    with pytest.raises(RuntimeError, match="deadlock"):
        cache.get_or_create("k", ask if route == "direct" else through_pool)
    assert ask() == 0


@pytest.mark.parametrize("route", ["join", "future"])
def test_a_wait_with_a_timeout_is_no_deadlock(cache, monkeypatch, route):
    monkeypatch.setattr(flights, "_CHECK_SECONDS", 0.001)  # So that the waiter looks many times.
    got = []
    thread = threading.Thread(target=lambda: got.append(cache.get_or_create("k", str)))

    def factory():
        if route == "join":
            thread.start()
            until_waiting(1)
            thread.join(0.2)
        else:
            future = pool.submit(thread.run)
            until_waiting(1)
            with contextlib.suppress(TimeoutError):
                future.result(0.2)
        return "made"

    with ThreadPoolExecutor(1) as pool:
        assert cache.get_or_create("k", factory) == "made"
    if route == "join":
        thread.join()
    assert got == ["made"]


def test_two_factories_that_need_each_other_raise():
    caches, both = [PrimitiveCache(), PrimitiveCache()], threading.Barrier(2)

    def factory(index):
        both.wait()
        return caches[1 - index].get_or_create("k", int)

    futures = together(2, lambda index: caches[index].get_or_create("k", lambda: factory(index)))
    assert all("deadlock" in str(future.exception()) for future in futures)


def test_counters_are_exact_under_threads():
    cache = PrimitiveCache(size=8)

    def work(seed):
        keys = np.random.default_rng(seed).zipf(1.5, 5000).tolist()
        return all(cache.get_or_create(k, lambda k=k: -k) == -k and len(cache) <= 8 for k in keys)

    assert all(future.result() for future in together(8, work))
    stats = cache.stats()
    assert (stats.hits + stats.misses, stats.misses - stats.evictions) == (40_000, stats.entries)
