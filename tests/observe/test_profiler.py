import json
import os
import threading

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.bench.streams import readers
from primitive_cache.observe import profiler
from support import python


def ones(*shape):
    return np.ones(shape, np.float32)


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


def test_an_earlier_file_stays_until_the_end_and_a_bad_path_fails_at_once(tmp_path):
    (path := tmp_path / "trace").write_text("earlier")
    with pc.profile(path):
        pc.relu(ones(1))
        assert path.read_text() == "earlier"
    assert json.loads(path.read_text())["traceEvents"]
    with pytest.raises(FileNotFoundError), pc.profile(tmp_path / "no/trace"):
        pytest.fail("the block ran")


def test_a_profile_never_replaces_a_recording_under_way(tmp_path):
    with pc.record(path := tmp_path / "run"):
        pc.relu(ones(1))
        with pytest.raises(FileExistsError, match="both"), pc.profile(path):
            pass
        done = python("pc.relu(rand(5))", PRIMITIVE_CACHE_PROFILE=str(path))
    assert "profile was not written" in done.stderr and len(readers.read(path)) == 1


def test_a_block_that_fails_at_once_leaves_the_earlier_trace(tmp_path):
    (path := tmp_path / "trace").write_text("earlier")
    with pytest.raises(KeyError), pc.profile(path):
        raise KeyError
    assert path.read_text() == "earlier"
