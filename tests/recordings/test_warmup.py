import json

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.bench.streams import readers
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


def test_warm_builds_the_most_valuable_that_fit(tmp_path, cache):
    with pc.record(path := tmp_path / "run.jsonl"):
        for request in range(300):
            pc.relu(ones(1000 if request % 50 == 0 else request + 1))
    header, *batches = map(json.loads, path.read_text().splitlines())
    for batch in batches:  # Equal costs leave the visits to decide.
        batch["misses"] = [
            (position, 1e-3, nbytes) for position, _, nbytes in batch.get("misses", [])
        ]
    path.write_text("".join(json.dumps(line) + "\n" for line in (header, *batches)))
    each = max(entry.nbytes for entry in cache.entries())
    for bounds, count in (({"size": 1}, 1), ({"max_bytes": each * 5 // 2}, 2), ({}, 295)):
        with pc.use(pc.PrimitiveCache(**bounds)) as cache:
            assert pc.warm(path) == len(cache) == count
            pc.relu(ones(1000))
            assert (cache.stats().hits, cache.stats().evictions) == (1, 0)


def test_a_newer_version_and_other_files_are_refused_by_name(tmp_path):
    (path := tmp_path / "new").write_text(
        VERSION_1.read_text().replace('"version":1', '"version":3')
    )
    for read in (readers.read, pc.warm):
        with pytest.raises(ValueError, match="format version 3"):
            read(path)
    with pytest.raises(ValueError, match="not a recording"):
        pc.warm(__file__)
    with pytest.raises(FileNotFoundError):
        pc.warm(tmp_path / "none-{pid}")


def test_huge_keys_are_passed_over_with_a_warning(tmp_path):
    with pc.record(path := tmp_path / "run"):
        (
            pc.interpolate(ones(1, 1, 7), size=12345, mode="linear"),
            pc.relu(ones(54321)),
            pc.tanh(ones(2)),
        )
    text = path.read_text().replace("[12345,", "[150000000,").replace("[54321]", f"[{10**13}]")
    path.write_text(text)
    done = python(
        f"""
        import psutil, resource
        pc.relu(rand(1))
        limit = psutil.Process().memory_info().data + (200 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        print(pc.warm({str(path)!r}))
    """
    )
    assert done.stdout == "1\n" and "2 entries cannot be built here" in done.stderr
