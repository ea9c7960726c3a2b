import functools

import cachetools
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from primitive_cache.bench import simulate
from primitive_cache.bench.results import Setup
from primitive_cache.bench.simulation import simulator, sweep
from primitive_cache.bench.simulation.distances import Curve, reuse_distances
from primitive_cache.bench.streams import catalog, readers
from primitive_cache.bench.streams.stream import Stream
from support import shared
from support.logs import as_json


def stream_of(keys):
    return Stream("", np.array(keys), np.array(keys) + 1.0, np.ones(len(keys), int), [])


@given(st.lists(st.integers(0, 25), min_size=1, max_size=200))
def test_the_curve_equals_cachetools_at_every_size(keys):
    stream = stream_of(keys)
    curve = Curve.of(reuse_distances(stream.ids), stream.costs)
    for size in range(28):
        spent = []
        lookup = cachetools.cached(cachetools.LRUCache(size))(
            lambda key, spent=spent: spent.append(key + 1)
        )
        for key in keys:
            lookup(key)
        assert curve.at(size) == (len(spent), sum(spent))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=14), st.integers(1, 3))
def test_belady_has_the_fewest_misses_of_any_choice(keys, size):
    @functools.cache
    def fewest(at, held):
        if at == len(keys):
            return 0
        if keys[at] in held:
            return fewest(at + 1, held)
        rooms = [held] if len(held) < size else [held - {victim} for victim in held]
        return 1 + min(fewest(at + 1, room | {keys[at]}) for room in rooms)

    assert simulator.run(stream_of(keys), Setup("belady", size)).misses == fewest(0, frozenset())


@pytest.mark.parametrize(
    ("policy", "published"),
    [
        ("lru", [93374, 89783, 83572, 81722, 72494, 72104, 71972, 71704]),
        ("fifo", [93403, 89386, 84387, 84025, 72498, 72228, 72182, 72140]),
    ],
)
def test_libcachesims_published_misses(policy, published):
    stream = readers.read(shared("outside/cloudphysics.csv.xz"))
    assert [
        simulator.run(stream, Setup(policy, -1, n << 27)).misses for n in range(1, 9)
    ] == published


def test_a_users_real_log():
    stream = readers.read(shared("outside/logs/v3.7-pytorch-yolo.log.xz"))
    assert [simulator.run(stream, Setup("lru", size)).misses for size in (8, 32, 64, 66)] == [
        1435,
        1209,
        651,
        105,
    ]


def counts(rows):
    return [
        (row["policy"], row["size"], row["hits"], row["misses"], row["evictions"])
        for row in rows
        if row["policy"] != "belady"
    ]


def test_live_counts_equal_simulated_ones(capsys):
    arguments = [
        "bench",
        "vision-detect",
        "--limit",
        "400",
        "--size",
        "12",
        "--policy",
        "evict-one",
        "--policy",
        "lru",
        "--policy",
        "adaptive",
    ]
    live, simulated = as_json(capsys, *arguments), as_json(capsys, *arguments, "--simulate")
    assert counts(live) == counts(simulated)
    assert [row["policy"] for row in simulated] == [
        "off",
        "evict-one",
        "lru",
        "adaptive",
        "belady",
        "unbounded",
    ]
    assert (live[0]["misses"], live[-1]["misses"]) == (400, live[0]["distinct"])
    for row in live:
        assert (row["mode"], row["unbuilt_lookups"]) == ("live", 0)
        assert 0 < row["creation_seconds"] < row["total_seconds"] and row["peak_rss_bytes"] > 0
        assert 0 < row["p50_seconds"] <= row["p99_seconds"]


def test_processes_and_a_dask_cluster_give_equal_results(capsys, monkeypatch):
    distributed = pytest.importorskip("distributed")
    arguments = [
        "bench",
        "zipf",
        "speech",
        "--simulate",
        "--limit",
        "3000",
        "--size",
        "16",
        "--size",
        "auto",
        "--max-bytes",
        "2MiB",
    ]

    def rows(*more):
        return [row | {"bookkeeping_seconds": 0} for row in as_json(capsys, *arguments, *more)]

    inline = rows()
    monkeypatch.setattr(sweep, "_WORTH_PROCESSES", 1)
    assert rows() == inline
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **options) as cluster:
        assert rows("--scheduler", cluster.scheduler_address) == inline
        assert cluster.scheduler.n_tasks == len(inline) == 36


def test_smoothing_gives_each_family_one_cost():
    stream = catalog.load("text-embed")
    assert len(np.unique(stream.smoothed().costs)) == 3 < len(np.unique(stream.costs))


@pytest.mark.parametrize(
    "setup",
    [
        ("off", 8, None),
        ("off", "auto", None),
        ("unbounded", 8, None),
        ("unbounded", -1, 1000),
        ("belady", "auto", None),
        ("belady", 0, None),
        ("belady", 8, 1000),
    ],
    ids=str,
)
def test_a_reference_rows_name_is_not_given_to_another_run(setup):
    policy, size, max_bytes = setup
    with pytest.raises(ValueError, match=f"policy '{policy}' needs"):
        simulate("loop", policy=policy, size=size, max_bytes=max_bytes)


def test_the_reference_rows_are_what_their_names_say(tmp_path):
    (path := tmp_path / "keys").write_text("key\n" + "a\nb\nc\n" * 2)
    setups = ("off", 0), ("unbounded", -1), ("belady", 2), ("belady", -1)
    rows = [simulate(path, policy=policy, size=size) for policy, size in setups]
    assert [(row["misses"], row["evictions"]) for row in rows] == [(6, 0), (3, 0), (4, 2), (3, 0)]


def test_any_iterable_of_keys_is_a_stream():
    shapes = [(1, 3, side, side) for side in np.random.default_rng(0).integers(1, 40, 900).tolist()]
    cache = cachetools.LRUCache(16)
    misses = sum(cache.setdefault(shape, at) == at for at, shape in enumerate(shapes))
    for keys in (shapes, iter(shapes), map(str, shapes), np.array(shapes)[:, 2]):
        assert simulate(keys, policy="lru", size=16)["misses"] == misses
    for keys, error in (([[1, 3]], TypeError), (5, TypeError), ([], ValueError)):
        with pytest.raises(error, match="key"):
            simulate(keys, policy="lru", size=16)
