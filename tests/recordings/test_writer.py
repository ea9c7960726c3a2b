import pytest

from primitive_cache.bench.streams import readers
from primitive_cache.recordings.writer import Writer
from support import python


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


def test_a_failed_write_is_taken_back_and_named_in_the_file(tmp_path):
    python(
        """
        import errno, pathlib, resource
        from primitive_cache.recordings.writer import Writer
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        writer = Writer(pathlib.Path("run"))
        for key in ("fits", "x" * 1000, "too late"):
            writer.lookup(key, 0.5)
            writer.flush()
        writer.close()
        assert writer.failure.errno == errno.EFBIG
    """,
        cwd=tmp_path,
    )
    stream = readers.read(tmp_path / "run")
    assert (stream.names, stream.warnings) == (
        ["fits"],
        ["the recording stopped early: File too large"],
    )


def test_kernel_times_alone_replace_nothing_and_leave_no_key_undefined(tmp_path):
    (path := tmp_path / "run").write_text("earlier" * 100)
    writer = Writer(path)
    writer.kernel("a", 1.0)
    writer.flush(rss=1)
    assert path.read_text() == "earlier" * 100
    writer.lookup("a", 0.5)
    writer.close()
    assert (readers.read(path).names, readers.read(path).warnings) == (["a"], [])
