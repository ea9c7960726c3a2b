"""One cache rules the primitives that shapes share."""

import gc
import json

import cachetools
import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.bench.cli import main
from primitive_cache.caching.context import current
from primitive_cache.policies import registry
from support import python
from support.cases import Draw

ROWS = np.ones((3000, 16), np.float32)


def run(sizes, layer=None):
    layer = layer or pc.Linear(np.ones((8, 16), np.float32))
    for size in sizes:
        assert (layer(ROWS[:size]) == 16).all()


def tiled():
    return [plan.implementation.startswith("tile") for plan, _ in current().slots.values()]


def test_only_a_third_size_starts_the_sharing():
    run([100, 200, 100, 200])
    assert pc.stats().shared_misses == 0
    run([300])
    assert tiled() == [False, False, True] and pc.stats().shared_misses == 2


def test_a_shape_that_keeps_coming_back_gets_its_own_primitive():
    run([100, 200, 301])
    before = pc.stats()
    run([301] * 40)
    after = pc.stats()
    assert tiled() == [False] * 3
    assert (after.promotions, after.misses, after.hits, after.evictions) == (1, 3, 40, 0)
    assert after.creation_seconds > before.creation_seconds and after.nbytes > before.nbytes


def test_shared_primitives_outlive_their_shapes(cache):
    cache.resize(4)
    run([100, 200, 301, 17, 100, 200, 18, 20])
    made = pc.stats().shared_misses
    assert (301, 16) not in [entry.key.operands[0].shape for entry in cache.entries()]
    run([299])
    assert pc.stats().shared_misses == made


def test_one_call_is_one_lookup_by_its_exact_shape(cache):
    cache.resize(20)
    sizes, model, misses = Draw(0).ints(1500, 40, 80), cachetools.LRUCache(20), 0
    for size in sizes:
        misses += model.get(size) is None
        model[size] = True
    run(sizes)
    assert (pc.stats().misses, pc.stats().hits, len(cache)) == (misses, 1500 - misses, 20)
    assert pc.stats().shared_hits > misses


@pytest.mark.parametrize("policy", registry.BUILT_IN)
@pytest.mark.parametrize("bounds", [{"size": 12}, {"size": -1, "max_bytes": 400_000}])
def test_bytes_count_once_and_stay_within_the_bounds(policy, bounds):
    gc.collect()
    before, draw = pc.memory().primitives.current, Draw(0)
    with pc.use(pc.PrimitiveCache(policy=policy, **bounds)) as cache:
        for _ in range(60):
            for x in [ROWS[: draw.ints(1, 17, 120)[0]]] * draw.pick(1, 1, 40):
                pc.relu(x)
            stats = cache.stats()
            assert stats.nbytes == pc.memory().primitives.current - before
            assert stats.nbytes == stats.shared_nbytes + sum(e.nbytes for e in cache.entries())
            assert stats.peak_nbytes <= bounds.get("max_bytes", np.inf)
            assert stats.size < 0 or stats.shared_entries <= 3 * stats.size
        assert min(stats.promotions, stats.evictions, stats.shared_hits) > 0
        cache.clear()
        assert cache.stats().nbytes == cache.stats().shared_entries == 0
        assert pc.memory().primitives.current == before


def test_size_0_keeps_nothing(cache):
    gc.collect()
    before = pc.memory().primitives.current
    run(range(40, 60))
    assert pc.stats().shared_entries
    cache.resize(0)
    run(range(60, 70))
    pc.scaled_dot_product_attention(ROWS[:9], ROWS[:9], ROWS[:9])
    assert (pc.stats().nbytes, pc.stats().shared_entries) == (0, 0)
    assert pc.memory().primitives.current == before


def test_a_cache_too_small_for_the_tiles_creates_little_more_than_one_primitive_a_miss():
    log = python(
        "for n in np.random.default_rng(0).permutation(3000)[:400]: pc.relu(rand(n + 40))",
        ONEDNN_VERBOSE="2",
        PRIMITIVE_CACHE_SIZE="1",
    ).stdout
    assert log.count("create:cache_miss") < 450


@pytest.mark.parametrize("policy", ["lru", "fifo", "lfu"])
def test_the_simulator_repeats_a_recorded_run(tmp_path, capsys, policy):
    with pc.use(pc.PrimitiveCache(size=8, policy=policy)) as cache, pc.record(tmp_path / "run"):
        run(size for n in Draw(0).ints(150, 40, 60) for size in [n] * (40 if n % 7 == 0 else 1))
    assert cache.stats().promotions
    main(
        ["bench", str(tmp_path / "run"), "--simulate", "--size", "8", "--policy", policy, "--json"]
    )
    (row,) = (row for row in json.loads(capsys.readouterr().out) if row["policy"] == policy)
    assert (row["misses"], row["hits"]) == (cache.stats().misses, cache.stats().hits)


def test_a_warm_start_serves_sizes_that_it_never_saw(tmp_path, cache):
    with pc.record(tmp_path / "run"):
        run([*range(64, 128, 2), 999, *range(64, 128, 2), 999, *range(129, 256, 2)])
    cache.clear()
    assert pc.warm(tmp_path / "run") == 97
    assert tiled().count(False) in range(33, 36)  # Those that came back, and a family's first.
    made = pc.stats().shared_misses
    run(range(130, 256, 2))
    assert pc.stats().shared_misses == made


def test_tiles_and_exact_primitives_use_one_packed_copy():
    layer = pc.Conv2d(np.ones((16, 16, 1, 1), np.float32))
    held = []
    for width in (100, 200, 301):
        layer(ROWS[:width].reshape(1, 1, width, 16).transpose(0, 3, 1, 2))
        held.append(pc.memory().weights.current)
    assert tiled() == [False, False, True] and held[2] <= held[1]
