"""`primitive-cache record`: run a command, and turn its oneDNN log into a recording."""

from __future__ import annotations

import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from primitive_cache.bench.readers import verbose
from primitive_cache.envconfig import child_environment
from primitive_cache.observe import recordings, textfile
from primitive_cache.observe.textfile import LONGEST_LINE, InputError

_TICK_SECONDS = 0.1
_MARKERS = b"onednn_verbose,", b"mkldnn_verbose,", b"dnnl_verbose,"
_MARKER = re.compile(b"|".join(_MARKERS))
_LOG_LINE = re.compile(b"((?:%b)[^\n]*\n)" % _MARKER.pattern)


class Splitter:
    """Parts oneDNN's lines from the command's own output, which they may interrupt anywhere."""

    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """Return the command's output and the log lines. What may begin a log line is held back."""
        parts = _LOG_LINE.split(self._held + data)
        tail = parts.pop()
        if (begun := _MARKER.search(tail)) and len(tail) - begun.start() < LONGEST_LINE:
            cut = begun.start()
        else:
            starts = range(max(len(tail) - len(_MARKERS[0]), 0), len(tail) + 1)
            cut = next(at for at in starts if any(m.startswith(tail[at:]) for m in _MARKERS))
        self._held = tail[cut:]
        return b"".join((*parts[::2], tail[:cut])), b"".join(parts[1::2])

    def release(self) -> bytes:
        """In a pause, give up what only looked like the start of a marker, such as a final "o"."""
        if _MARKER.match(self._held):
            return b""
        held, self._held = self._held, b""
        return held


def _tree_rss(pid: int) -> int | None:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total or None


@contextmanager
def _forwarding_signals(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """Let the command decide how to end, and go on recording until it has."""

    def forward(number: int, frame: object) -> None:
        with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
            if number == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return  # The terminal has sent Ctrl-C to the command as well.
        child.send_signal(number)

    previous = {
        n: signal.signal(n, forward) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _show(data: bytes) -> None:
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]


def _follow(child: subprocess.Popen[bytes], writer: recordings.Writer) -> int:
    """Pass output through and record until the command ends. Return the number of lookups."""
    assert child.stdout is not None
    splitter, pipe, lookups = Splitter(), child.stdout, 0
    next_tick, ended_at = 0.0, None
    # A daemon that the command left behind may hold the pipe open for good.
    while ended_at is None or (not pipe.closed and time.monotonic() < ended_at + 1):
        if ended_at is None and child.poll() is not None:
            ended_at = time.monotonic()
        output = b""
        if not select.select([] if pipe.closed else [pipe], [], [], _TICK_SECONDS)[0]:
            output = splitter.release()
        elif data := pipe.read(1 << 20):
            output, log = splitter.feed(data)
            text = log.decode(errors="backslashreplace")
            if not lookups and text:
                writer.source(verbose.marker(text))
            for _, operation, identity, milliseconds in verbose.events(text):
                seconds = float(milliseconds) / 1e3
                if operation == "exec":
                    writer.kernel(identity, seconds)
                else:
                    writer.lookup(identity, None if operation == "create:cache_hit" else seconds)
                    lookups += 1
            if len(data) < 4096:  # Waking for every line would take a core from the command.
                time.sleep(0.002)
        else:
            output = splitter.release()
            pipe.close()
        try:
            _show(output)
        except BrokenPipeError:
            pipe.close()  # The command learns of it as it would have without us.
        if time.monotonic() >= next_tick:
            writer.flush(_tree_rss(child.pid))
            next_tick = time.monotonic() + _TICK_SECONDS
    pipe.close()
    return lookups


def _own_batches(folder: Path) -> Iterator[tuple[recordings.Batch, dict[int, str]]]:
    for path in sorted(folder.iterdir(), key=lambda path: int(path.stem)):
        with suppress(InputError):  # The process was killed before it wrote its header.
            yield from recordings.read(textfile.blocks(path, []), [])


def _adopt_own(folder: Path, path: Path) -> int:
    """Replace the recording by those of the command's own caches, whose hits oneDNN never sees."""
    lookups = sum(len(batch.lookups) for batch, _ in _own_batches(folder))
    if lookups:
        writer = recordings.Writer(path)
        writer.source("primitive-cache")
        for batch, names in _own_batches(folder):
            misses = {position: (seconds, nbytes) for position, seconds, nbytes in batch.misses}
            for position, number in enumerate(batch.lookups):
                writer.lookup(names[number], *misses.get(position, (None, None)))
            for number, seconds in batch.kernels:
                writer.kernel(names[number], seconds)
            writer.flush(batch.rss)
        writer.close()
    return lookups


def capture(command: Sequence[str], path: Path) -> tuple[int, int]:
    """Run `command` without a shell. Return its exit status and the number of lookups recorded."""
    if shutil.which(command[0]) is None:  # Found out first, so that no earlier recording is lost.
        raise InputError(f"{command[0]}: no such command, or it is not executable")
    writer = recordings.Writer(path)
    with tempfile.TemporaryDirectory() as folder:
        # Level 2 means creation and execution in every version. The names for it came with 3.2.
        levels = dict.fromkeys(("ONEDNN_VERBOSE", "DNNL_VERBOSE", "MKLDNN_VERBOSE"), "2")
        environment = child_environment(**levels, PRIMITIVE_CACHE_RECORD=f"{folder}/{{pid}}.jsonl")
        child = subprocess.Popen(command, bufsize=0, stdout=subprocess.PIPE, env=environment)
        with _forwarding_signals(child):
            try:
                lookups = _follow(child, writer)
            finally:
                writer.close()
            lookups = _adopt_own(Path(folder), path) or lookups
    status = child.wait()
    return 128 - status if status < 0 else status, lookups
