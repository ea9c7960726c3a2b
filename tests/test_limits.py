import mmap

import psutil
import pytest

from primitive_cache import limits
from support import python


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/pod/app", {"pod/memory.max": "4096", "pod/app/memory.max": "max"}, 4096),
        ("0::/pod/app", {"pod/memory.max": "4096", "pod/app/memory.high": "2048"}, 2048),
        ("0::/pod/app", {"pod/memory.high": "512", "pod/app/memory.max": "4096"}, 512),
        ("0::/pod", {"pod/memory.high": "max", "pod/memory.max": "4096"}, 4096),
        ("0::/outside/the/container", {"memory.max": "8192\n"}, 8192),
        ("5:cpu:/a\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "1024"}, 1024),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_the_limit_is_the_tightest_cgroups(tmp_path, groups, files, expected):
    texts = {"proc/self/cgroup": groups} | {
        f"sys/fs/cgroup/{name}": text for name, text in files.items()
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.memory_limit(tmp_path) == expected


def test_what_the_cgroup_would_not_grant_is_refused(monkeypatch):
    resident = limits.anonymous_bytes()
    monkeypatch.setattr(limits, "memory_limit", lambda: resident + (100 << 20))
    limits.require(16 << 20, "a little")
    with pytest.raises(MemoryError, match="the job needs about 300 MiB"):
        limits.require(300 << 20, "the job")


def test_the_pages_of_a_mapped_file_do_not_count(monkeypatch, tmp_path):
    (path := tmp_path / "data").write_bytes(bytes(120 << 20))
    limit = limits.anonymous_bytes() + (100 << 20)
    monkeypatch.setattr(limits, "memory_limit", lambda: limit)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        assert not any(data[:: mmap.PAGESIZE]) and limits.resident_bytes() > limit
        limits.require(16 << 20, "a little")


def test_what_ulimit_would_not_grant_is_refused():
    done = python(
        """
        import psutil, resource
        from primitive_cache import limits
        limit = psutil.Process().memory_info().data + (100 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        limits.require(16 << 20, "a little")
        limits.require(300 << 20, "the job")
    """,
        status=1,
    )
    assert "MemoryError: the job needs" in done.stderr
