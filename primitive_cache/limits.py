"""How much memory this process may use."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path


def memory_limit(root: Path = Path("/")) -> int:
    """Return the machine's memory, or the tightest cgroup limit above this process."""
    import psutil

    return min((psutil.virtual_memory().total, *_cgroup_limits(root)))


def _cgroup_limits(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # A container mounts its own group as the root, so the deeper folders may not exist.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if (text := _read(root / mount / folder / name).strip()).isdigit():
                yield int(text)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
