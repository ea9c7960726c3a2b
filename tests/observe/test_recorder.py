import gzip

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.bench.streams import readers
from support import python


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".xz", ".bz2"])
def test_a_recording_holds_what_the_cache_saw(tmp_path, cache, suffix):
    with pc.record(path := tmp_path / f"run{suffix}"):
        for size in (6, 7, 6):
            pc.softmax(pc.Linear(ones(4, 8))(ones(size, 8)))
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


def test_kill_9(tmp_path):
    python(
        """
        import time
        from primitive_cache.bench.streams import readers
        for n in range(1, 30):
            pc.relu(rand(n))
        path, deadline = os.environ["PRIMITIVE_CACHE_RECORD"], time.monotonic() + 30
        while True:  # The program does nothing to have them written.
            time.sleep(0.1)
            try:
                if len(readers.read(path)) == 29:
                    os.kill(os.getpid(), 9)
            except ValueError:
                pass
            assert time.monotonic() < deadline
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


def test_a_second_writer_cannot_empty_a_recording(tmp_path):
    with pc.record(path := tmp_path / "run"):
        pc.relu(ones(1))
        assert "{pid}" in python("pc.relu(rand(5))", PRIMITIVE_CACHE_RECORD=str(path)).stderr
    assert len(readers.read(path)) == 1


def test_an_earlier_recording_goes_with_the_first_lookup_or_a_clean_end(tmp_path):
    with pc.record(path := tmp_path / "run"):
        pc.relu(ones(1)), pc.relu(ones(2))
    earlier = path.read_bytes()
    with pytest.raises(ZeroDivisionError), pc.record(path):
        pc.relu(ones(1 // 0))
    assert path.read_bytes() == earlier
    with pc.use(pc.PrimitiveCache()), pc.record(path):
        assert pc.warm(path) == 2
        pc.relu(ones(1))
    assert readers.read(path).missed.tolist() == [True, True, False]
    with pc.record(path):
        pass
    with pytest.raises(ValueError, match="no lookups"):
        readers.read(path)


def test_a_forked_child_without_pid_in_the_path_writes_nothing(tmp_path):
    done = python(
        """
        pc.relu(rand(1))
        if not os.fork():
            pc.tanh(rand(2))
            sys.exit()
        os.wait()
    """,
        PRIMITIVE_CACHE_RECORD=str(path := tmp_path / "run"),
        PYTHONWARNINGS="ignore",
    )
    stream = readers.read(path)
    assert (len(stream), stream.warnings, done.stderr) == (1, [], "")
