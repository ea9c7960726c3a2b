import gzip
import json
import os
import threading

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.bench.streams import readers
from primitive_cache.observe import profiler
from primitive_cache.observe.metrics import Collector
from primitive_cache.recordings.writer import Writer
from support import ROOT, python

VERSION_1 = ROOT / "tests/releases/e5c9e04/network.jsonl"


def ones(*shape):
    return np.ones(shape, np.float32)


def workload():
    """What `VERSION_1` recorded."""
    conv, linear = (
        pc.Conv2d(ones(8, 3, 3, 3), ones(8), padding=1, activation="relu"),
        pc.Linear(ones(4, 8)),
    )
    for size in (6, 7, 6):
        pc.softmax(linear(pc.mean(pc.max_pool2d(conv(ones(1, 3, size, size)), 2), (2, 3))))
    return conv, linear


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".xz", ".bz2"])
def test_a_recording_holds_what_the_cache_saw(tmp_path, cache, suffix):
    with pc.record(path := tmp_path / f"run{suffix}"):
        workload()
        cache.get_or_create(("mine", "\udc80" * 10**6), int, cost_seconds=2, nbytes=5)
    stream, stats = readers.read(path), cache.stats()
    assert (len(stream), stream.missed.sum(), stream.distinct) == (
        stats.hits + stats.misses,
        stats.misses,
        stats.entries,
    )
    assert stream.costs[stream.missed].sum() == pytest.approx(stats.creation_seconds)
    assert stream.nbytes[stream.missed].sum() == stats.nbytes
    assert stream.kernels[:-1].all() and stream.rss and not stream.warnings


def test_version_1_opens_whole_and_warms(cache):
    stream = readers.read(VERSION_1)
    assert (len(stream), stream.distinct, stream.missed.sum(), stream.warnings) == (15, 7, 7, [])
    assert pc.warm(VERSION_1) == 7
    workload()
    assert (cache.stats().misses, cache.stats().hits) == (7, 15)


def test_warm_packs_the_weights_of_layers_made_before_and_after(cache):
    early = pc.Linear(ones(4, 8))
    pc.warm(VERSION_1)
    assert early._weights.packed and pc.Linear(ones(4, 8))._weights.packed


def test_warm_builds_the_most_valuable_that_fit(tmp_path):
    with pc.record(path := tmp_path / "run.jsonl"):
        for request in range(300):
            pc.relu(ones(1000 if request % 50 == 0 else request + 1))
    header, *batches = map(json.loads, path.read_text().splitlines())
    for batch in batches:  # Equal costs leave the visits to decide.
        batch["misses"] = [
            (position, 1e-3, nbytes) for position, _, nbytes in batch.get("misses", [])
        ]
    path.write_text("".join(json.dumps(line) + "\n" for line in (header, *batches)))
    for bounds, count in (({"size": 1}, 1), ({"max_bytes": 70_000}, 2), ({}, 295)):
        with pc.use(pc.PrimitiveCache(**bounds)) as cache:
            assert pc.warm(path) == len(cache) == count
            pc.relu(ones(1000))
            assert (cache.stats().hits, cache.stats().evictions) == (1, 0)


def test_a_newer_version_and_other_files_are_refused_by_name(tmp_path):
    (path := tmp_path / "new").write_text(
        VERSION_1.read_text().replace('"version":1', '"version":2')
    )
    for read in (readers.read, pc.warm):
        with pytest.raises(ValueError, match="format version 2"):
            read(path)
    with pytest.raises(ValueError, match="not a recording"):
        pc.warm(__file__)
    with pytest.raises(FileNotFoundError):
        pc.warm(tmp_path / "none-{pid}")


@pytest.mark.parametrize("suffix", [".jsonl", ".gz"])
def test_a_cut_loses_only_the_tail(tmp_path, suffix):
    writer, ends = Writer(path := tmp_path / f"run{suffix}"), []
    for batch in range(4):
        writer.lookup(f"key {batch}", 0.5)
        writer.flush()
        ends.append(path.stat().st_size)
    writer.close()
    data = path.read_bytes()
    for length in range(ends[0], len(data) - 1):
        path.write_bytes(data[:length])
        stream = readers.read(path)
        assert len(stream) >= sum(end <= length for end in ends)
        assert any("cut short" in warning for warning in stream.warnings)


def test_numbers_start_anew_after_many_keys(tmp_path):
    writer = Writer(path := tmp_path / "run")
    for key in [*range(40_000), 0]:
        writer.lookup(key, 0.5)
    writer.close()
    assert len(writer._numbers) < 25_000
    assert readers.read(path).ids.tolist() == [*range(40_000), 0]


def test_kill_9(tmp_path):
    python(
        """
        import time
        for n in range(1, 30):
            pc.relu(rand(n))
        time.sleep(1.5)
        os.kill(os.getpid(), 9)
    """,
        status=-9,
        PRIMITIVE_CACHE_RECORD=str(path := tmp_path / "run.jsonl.gz"),
    )
    with pytest.warns(UserWarning, match="cut short"):
        assert pc.warm(path) == 29


def test_a_full_disk_does_not_break_the_program(tmp_path):
    done = python(
        """
        import resource
        pc.stats()
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
        cache = pc.PrimitiveCache()
        print(sum(cache.get_or_create(n, lambda: 1) for n in range(50_000)))
    """,
        PRIMITIVE_CACHE_RECORD=str(path := tmp_path / "run.gz"),
        PYTHONWARNINGS="error",
    )
    assert done.stdout == "50000\n" and done.stderr.count("recording to") == 1
    assert 0 < len(readers.read(path)) < 50_000 and gzip.decompress(path.read_bytes())


def test_the_variables_with_forked_workers_and_a_restart(tmp_path):
    pattern = str(tmp_path / "run-{pid}.jsonl")
    variables = {"PRIMITIVE_CACHE_RECORD": pattern, "PRIMITIVE_CACHE_WARM": pattern}
    python(
        """
        import multiprocessing
        pc.relu(rand(1))
        worker = multiprocessing.get_context("fork").Process(target=pc.tanh, args=(rand(2),))
        worker.start()
        worker.join()
    """,
        **variables,
        PRIMITIVE_CACHE_PROFILE=str(tmp_path / "trace-{pid}.json"),
    )
    streams = [readers.read(path) for path in tmp_path.glob("run-*")]
    assert [(len(stream), stream.warnings) for stream in streams] == [(1, []), (1, [])]
    for trace in (traces := list(tmp_path.glob("trace-*"))):
        assert {
            f"trace-{event['pid']}" for event in json.loads(trace.read_text())["traceEvents"]
        } == {trace.stem}
    assert len(traces) == 2
    (tmp_path / "run-1.jsonl").write_text("damaged")
    assert "run-1.jsonl" in python("assert pc.stats().entries == 2", **variables).stderr


def test_a_second_writer_cannot_empty_a_recording(tmp_path):
    with pc.record(path := tmp_path / "run"):
        pc.relu(ones(1))
        assert "{pid}" in python("pc.relu(rand(5))", PRIMITIVE_CACHE_RECORD=str(path)).stderr
    assert len(readers.read(path)) == 1


def test_profile(tmp_path, cache):
    cache.resize(1)
    with pc.profile(path := tmp_path / "trace.json"):
        pc.relu(ones(1)), pc.relu(ones(1))
        (thread := threading.Thread(target=pc.softmax, args=(ones(2),))).start()
        thread.join()
    events = json.loads(path.read_text())["traceEvents"]
    main, other = threading.get_native_id(), thread.native_id
    assert [(e["name"], e["ph"], e["tid"]) for e in events if e["ph"] != "C"] == [
        ("create unary", "X", main),
        *[("execute unary", "X", main)] * 2,
        ("evict unary", "i", other),
        ("create softmax", "X", other),
        ("execute softmax", "X", other),
    ]
    assert {event["pid"] for event in events} == {os.getpid()}
    assert all(event["dur"] > 0 for event in events if event["ph"] == "X")
    assert events[-1]["args"]["primitives"] == pc.memory().primitives.current


def test_the_profile_keeps_the_latest_events(tmp_path, monkeypatch):
    monkeypatch.setattr(profiler, "CAPACITY", 10)
    with pc.profile(path := tmp_path / "trace.json"):
        for _ in range(50):
            pc.relu(ones(1))
    trace = json.loads(path.read_text())
    assert (len(trace["traceEvents"]), trace["otherData"]["dropped_events"]) == (11, 41)


def test_metrics(cache):
    from prometheus_client import CollectorRegistry

    (registry := CollectorRegistry()).register(Collector())
    layers = workload()
    assert registry.get_sample_value("primitive_cache_hits_total") == 8
    assert registry.get_sample_value("primitive_cache_bytes") == cache.stats().nbytes
    weights = registry.get_sample_value("primitive_cache_memory_bytes", {"kind": "weights"})
    assert weights == pc.memory().weights.current > layers[0].weight.nbytes
