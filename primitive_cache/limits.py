"""How much memory this process has, and may use."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ALWAYS_THERE = 8 << 20  # Less than this is not worth the system calls.


def memory_limit(root: Path = Path("/")) -> int:
    """Return the machine's memory, or the tightest cgroup limit above this process."""
    import psutil

    return min((psutil.virtual_memory().total, *_cgroup_limits(root)))


def resident_bytes() -> int:
    rss: int = _process(os.getpid()).memory_info().rss
    return rss


def anonymous_bytes() -> int:
    """Return RSS without the pages of files, such as libraries. For Linux."""
    memory = _process(os.getpid()).memory_info()
    return int(memory.rss - memory.shared)


def _unreclaimable_bytes() -> int:
    """Return RSS without the pages of files, which a cgroup takes back before it fails."""
    kibibytes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", _read(Path("/proc/self/status")))
    return sum(map(int, kibibytes)) << 10 or resident_bytes()


@functools.lru_cache(1)
def _process(pid: int) -> Any:
    import psutil

    return psutil.Process(pid)


class _Mallinfo(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 10),)


def heap_bytes() -> int:
    """Return what `malloc` has handed out, or 0 without glibc 2.33. It walks the free blocks."""
    if (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return 0
    mallinfo.restype = _Mallinfo
    words = mallinfo().words
    return int(words[4] + words[7])  # hblkhd and uordblks


def require(nbytes: int, what: str) -> None:
    """Raise `MemoryError` unless this process can get `nbytes` more.

    For native code that would abort if an allocation failed, and for memory that the system would
    grant at first, only to kill the process when it is used.
    """
    if nbytes < _ALWAYS_THERE:
        return
    import psutil

    try:
        if nbytes > min(psutil.virtual_memory().available, memory_limit() - _unreclaimable_bytes()):
            raise OverflowError
        mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY).close()  # This meets `ulimit`'s limits.
    except (OSError, OverflowError):
        raise MemoryError(
            f"{what} needs about {nbytes >> 20:,} MiB, which is more than this process can get"
        ) from None


def _cgroup_limits(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            # Above `memory.high` a process is not killed, but slowed until it is below again.
            mount, names = "sys/fs/cgroup", ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount, names = "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
        else:
            continue
        # A container mounts its own group as the root, so the deeper folders may not exist.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            texts = (_read(root / mount / folder / name).strip() for name in names)
            yield from (int(text) for text in texts if text.isdigit())


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
