"""Watch a command's processes from outside, and leave their lives as they would be."""

from __future__ import annotations

import re
import signal
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from primitive_cache.bench import frameworks

#: The time between two samples.
TICK_SECONDS = 0.1
_EARLY_SAMPLES, _SAMPLES_PER_SCAN = 100, 10
_PEAK = re.compile(rb"VmHWM:\s*(\d+)")


@contextmanager
def handling(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    """A signal that is ignored, as under `nohup`, stays ignored, for us and for the command."""
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def successor(script: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run a shell script once its stdin is closed, which `kill -9` of this process does too.

    `$said` is then a line that was written there. No signal to our group or terminal reaches it.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", f"read said; read rest; {script}", "sh", *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )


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
