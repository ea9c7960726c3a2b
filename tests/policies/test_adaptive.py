"""The default against LRU. These are simulated costs, so they do not vary from run to run."""

import functools
import gc
import statistics

import cachetools
import numpy as np
import pytest

from primitive_cache import PrimitiveCache
from primitive_cache.bench.results import Setup
from primitive_cache.bench.simulation import simulator
from primitive_cache.bench.simulation.distances import Curve, reuse_distances
from primitive_cache.bench.streams import catalog, synthetic
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.policies.adaptive import Adaptive, shadows
from primitive_cache.policies.adaptive import policy as adaptive
from primitive_cache.policies.adaptive.shadows import Trace
from support import python

SIZES = 64, 256, 1024


@functools.cache
def load(name):
    stream = catalog.load(name).smoothed() if name in catalog.REAL else catalog.load(name)
    return stream, Curve.of(reuse_distances(stream.ids), stream.costs)


def test_it_avoids_32_percent_of_what_lru_could_on_the_real_streams():
    ratios = []
    for stream, lru in map(load, catalog.REAL):
        for size in SIZES:
            row = simulator.run(stream, Setup("adaptive", size))
            assert row.creation_seconds <= 1.05 * lru.at(size)[1]
            if avoidable := lru.at(size)[1] - lru.at(-1)[1]:
                ratios.append(row.avoidable_seconds / avoidable)
    assert statistics.mean(ratios) <= 0.68


@pytest.mark.parametrize("name", synthetic.PATTERNS)
def test_it_stays_within_5_percent_of_lru_on_the_synthetic_streams(name):
    stream, lru = load(name)
    for size in SIZES:
        assert (
            simulator.run(stream, Setup("adaptive", size)).creation_seconds
            <= 1.05 * lru.at(size)[1]
        )


@pytest.mark.parametrize(("keys", "size"), [(55, 64), (230, 256)])
def test_a_new_phase_of_a_loop_costs_no_extra_pass(keys, size):
    ids = np.concatenate([np.arange(8 * keys) % keys + keys * phase for phase in range(3)])
    stream = Stream("", ids, np.ones(len(ids)), np.ones(len(ids), int), [])
    assert simulator.run(stream, Setup("adaptive", size)).misses <= 1.05 * 3 * keys


@pytest.mark.parametrize("spread", [0, 0.1])
@pytest.mark.parametrize(("keys", "size"), [(20, 8), (100, 64), (300, 256), (1000, 256)])
def test_it_beats_random_eviction_on_a_loop_of_like_costs(keys, size, spread):
    ids = np.arange(30 * keys) % keys
    costs = 1 + spread * np.random.default_rng(0).random(keys)
    stream = Stream("", ids, costs[ids], np.ones(len(ids), int), [])
    ours, random = (simulator.run(stream, Setup(p, size)).misses for p in ("adaptive", "evict-one"))
    assert ours < 0.95 * random


@pytest.mark.parametrize("name", catalog.REAL)
def test_auto_creates_no_more_than_lru_at_1024(name):
    stream, lru = load(name)
    row = simulator.run(stream, Setup("adaptive", "auto", 768 << 20))
    assert row.creation_seconds <= lru.at(1024)[1] * (1 + 1e-9)


def test_it_keeps_what_is_costly_and_under_a_byte_limit_what_is_small():
    def favoured(cache, **options):
        for key in np.random.default_rng(0).integers(0, 200, 20_000).tolist():
            cache.get_or_create(key, int, **{name: pair[key % 2] for name, pair in options.items()})
        return sum(key in cache for key in range(0, 200, 2)) / len(cache)

    assert favoured(PrimitiveCache(size=60), cost_seconds=(1, 0.01)) > 0.8
    assert (
        favoured(PrimitiveCache(size=-1, max_bytes=3000), cost_seconds=(1, 1), nbytes=(10, 100))
        > 0.75
    )


@pytest.mark.parametrize("size", [2, 8, 16])
def test_a_few_huge_costs_do_no_harm(size):
    for rng in map(np.random.default_rng, range(12)):
        cache, costs = PrimitiveCache(size=size), np.where(rng.random(1500) < 0.005, 10, 1e-4)
        for key, cost in zip(rng.integers(0, 3 * size, 1500).tolist(), costs, strict=True):
            cache.get_or_create(key, int, cost_seconds=cost)
        assert len(cache) == size


def test_what_it_remembers_is_bounded():
    gc.collect()
    cache = PrimitiveCache(size=20)
    for key in np.random.default_rng(0).zipf(1.1, 20_000).tolist():
        cache.get_or_create(key, int, cost_seconds=1)
    for key in range(-2000, 0):
        cache.get_or_create(key, int, cost_seconds=1)
        cache.discard(key)
    traces = sum(type(thing) is Trace for thing in gc.get_objects())
    assert 20 < traces < 40 * 20 < cache.stats().misses / 10


def run(keys, size=20, cost=1e-3):
    """Return the cache, and after each lookup whether the contest was running."""
    cache, awake = PrimitiveCache(size=size, policy=(policy := Adaptive())), []
    for key in keys:
        cache.get_or_create(key, int, cost_seconds=cost)
        awake.append(policy._contest is not None)
    return cache, np.array(awake)


def test_with_cheap_entries_it_is_lru():
    keys, peer = np.random.default_rng(0).zipf(1.2, 5000).tolist(), cachetools.LRUCache(20)
    for key in keys:
        peer[key] = peer.get(key, 0)
    cache, awake = run(keys, cost=1e-6)
    assert not awake.any() and {entry.key for entry in cache.entries()} == set(peer)


def test_it_rests_while_it_gains_nothing_and_comes_back():
    zipf = (-np.random.default_rng(0).zipf(1.1, 30_000)).tolist()
    _, awake = run([*range(10_000), *zipf])
    assert awake[100:2900].all() and not awake[4000:10_000].any() and awake[-15_000:].all()


def test_it_starts_anew_before_its_weights_overflow(monkeypatch):
    monkeypatch.setattr(shadows, "_HALF_LIFE", 5)
    monkeypatch.setattr(shadows, "_HALF_LIFE_PER_ENTRY", 0)
    monkeypatch.setattr(adaptive, "_SHORTEST_TRIAL", 10**9)
    cache, awake = run(np.random.default_rng(0).zipf(1.1, 15_000).tolist(), cost=1e300)
    assert len(cache) == 20 and awake.mean() > 0.9 and not awake[100:].all()


def test_the_window_widens_to_hold_a_requests_layers():
    """Each request runs 4 layers of the same 30 keys, and its shape is one of 200."""
    shapes = np.minimum(np.random.default_rng(0).zipf(1.2, 600), 200)
    ids = (shapes[:, None] * 30 + np.tile(np.arange(30), 4)).ravel()
    stream = Stream("", ids, np.ones(len(ids)), np.ones(len(ids), int), [])
    ours, lru = (simulator.run(stream, Setup(name, 128)).misses for name in ("adaptive", "lru"))
    assert ours < 0.9 * lru


def test_every_policy_is_deterministic_whatever_the_hash_seed():
    code = """
        from primitive_cache.policies import registry
        for name in registry.names():
            cache = pc.PrimitiveCache(size=30, policy=name)
            for key in np.random.default_rng(0).zipf(1.2, 5000).tolist():
                cache.get_or_create(str(key), int, cost_seconds=1 + key % 3)
            print(cache.stats())
    """
    assert python(code, PYTHONHASHSEED="1").stdout == python(code, PYTHONHASHSEED="2").stdout
