"""What the variables do at a program's first use of the cache."""

import json

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.bench.streams import readers
from support import python


@pytest.fixture
def path(tmp_path):
    """A recording of 20 keys."""
    with pc.record(path := tmp_path / "run.jsonl"):
        for size in range(1, 21):
            pc.relu(np.ones(size, np.float32))
    return path


PROGRAMS = {
    "default": "pc.tanh(rand(3))",
    "set_default": "pc.set_default(pc.PrimitiveCache(size=64)); pc.tanh(rand(3))",
    "use": "with pc.use(pc.PrimitiveCache()): pc.tanh(rand(3))",
    "use and set_default": "with pc.use(pc.PrimitiveCache()): pc.set_default(pc.PrimitiveCache()); pc.tanh(rand(3))",
    "set_default of the cache in use": "with pc.use(c := pc.PrimitiveCache()): pc.set_default(c); pc.tanh(rand(3))",
    "cached": "pc.cached()(int)()",
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_one_path_serves_to_warm_and_to_record(path, program):
    done = python(
        f"{program}\nbefore = pc.stats().misses; pc.relu(rand(20)); print(before >= 20, pc.stats().misses - before)",
        PRIMITIVE_CACHE_WARM=str(path),
        PRIMITIVE_CACHE_RECORD=str(path),
    )
    assert (done.stdout, done.stderr) == ("True 0\n", "")
    assert readers.read(path).missed.tolist() == [True, False]


def test_a_record_block_comes_after_the_warm_start(path):
    python(
        f"with pc.record({str(path)!r}): pc.PrimitiveCache().get_or_create(1, int)\nassert pc.stats().entries == 20",
        PRIMITIVE_CACHE_WARM=str(path),
    )
    assert len(readers.read(path)) == 1


def test_a_program_may_warm_from_the_file_that_it_records_to(path):
    python(f"pc.stats(); assert pc.warm({str(path)!r}) == 20", PRIMITIVE_CACHE_RECORD=str(path))
    assert len(readers.read(path)) == 20


def test_a_program_without_lookups_leaves_the_recording(path):
    earlier = path.read_bytes()
    python("pc.stats()", PRIMITIVE_CACHE_WARM=str(path), PRIMITIVE_CACHE_RECORD=str(path))
    assert path.read_bytes() == earlier


def test_a_profile_gives_way_to_a_recording_at_its_path(path):
    variables = {f"PRIMITIVE_CACHE_{name}": str(path) for name in ("WARM", "RECORD", "PROFILE")}
    done = python("pc.relu(rand(1)); assert pc.stats().entries == 20", **variables)
    assert "PRIMITIVE_CACHE_PROFILE" in done.stderr and len(readers.read(path)) == 1


def test_files_that_cannot_be_used_are_warnings(tmp_path):
    names = [f"PRIMITIVE_CACHE_{name}" for name in ("WARM", "RECORD", "PROFILE")]
    done = python("pc.relu(rand(1))", **{name: f"{tmp_path}/no/{name.lower()}" for name in names})
    assert [line.partition(":")[0] for line in done.stderr.splitlines()] == names


def test_every_thread_waits_for_the_warm_start(path):
    python(
        """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda _: pc.stats().entries, range(4))) == [20] * 4
    """,
        PRIMITIVE_CACHE_WARM=str(path),
    )


def test_an_interrupted_warm_start_is_taken_up_again_before_anything_is_recorded(path):
    python(
        """
        from primitive_cache.recordings import textfile
        def interrupted(*args):
            textfile.blocks = blocks
            raise KeyboardInterrupt
        blocks, textfile.blocks = textfile.blocks, interrupted
        try:
            pc.stats()
        except KeyboardInterrupt:
            pc.relu(rand(1))
        assert (pc.stats().entries, pc.stats().hits) == (20, 1)
    """,
        PRIMITIVE_CACHE_WARM=str(path),
        PRIMITIVE_CACHE_RECORD=str(path),
    )
    assert len(readers.read(path)) == 1


def test_a_program_with_its_own_cache_needs_no_valid_settings():
    python("with pc.use(pc.PrimitiveCache()): pc.relu(rand(1))", PRIMITIVE_CACHE_SIZE="big")
    assert "SIZE='big'" in python("pc.stats()", status=1, PRIMITIVE_CACHE_SIZE="big").stderr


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


def test_a_profile_does_not_replace_the_recording_that_warms(path):
    done = python(
        "pc.relu(rand(3))", PRIMITIVE_CACHE_WARM=str(path), PRIMITIVE_CACHE_PROFILE=str(path)
    )
    assert "would replace the recording" in done.stderr and len(readers.read(path)) == 20
