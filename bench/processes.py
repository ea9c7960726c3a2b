"""Watch a command's processes from outside."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

import psutil

from primitive_cache.bench import frameworks

#: The time between two samples.
TICK_SECONDS = 0.1
_EARLY_SAMPLES, _SAMPLES_PER_SCAN = 100, 10
_PEAK = re.compile(rb"VmHWM:\s*(\d+)")


class Tree:
    """A process and those that it has started, even if they outlive their parent."""

    def __init__(self, pid: int) -> None:
        #: The most that all held in one sample, or that one held at any time.
        self.peak = 0
        #: The names of the frameworks that any has loaded.
        self.loaded: set[str] = set()
        self._members: set[psutil.Process] = set()
        self._samples = 0
        self._root = psutil.Process(pid)

    def sample(self, looks_for_frameworks: bool = True) -> int | None:
        """Return the sum of the processes' resident bytes."""
        with suppress(psutil.Error):
            self._members.update((self._root, *self._root.children(recursive=True)))
        self._members = {process for process in self._members if process.is_running()}
        total = 0
        for process in self._members:
            with suppress(psutil.Error, OSError):
                total += process.memory_info().rss
                if found := _PEAK.search(Path(f"/proc/{process.pid}/status").read_bytes()):
                    self.peak = max(self.peak, int(found[1]) << 10)
        self.peak = max(self.peak, total)
        self._samples += 1
        is_due = self._samples < _EARLY_SAMPLES or not self._samples % _SAMPLES_PER_SCAN
        if looks_for_frameworks and is_due:
            self.scan()
        return total or None

    def scan(self) -> None:
        for process in self._members | {self._root}:
            with suppress(OSError):
                text = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
                self.loaded |= frameworks.in_memory_map(text)
