"""Tell oneDNN's log from a program's own output, in one pipe."""

from __future__ import annotations

import os
import re
import select
import sys
from contextlib import suppress

from primitive_cache.recordings.textfile import LONGEST_LINE

_MARKERS = b"onednn_verbose,", b"mkldnn_verbose,", b"dnnl_verbose,"
_MARKER = re.compile(b"|".join(_MARKERS))
_LOG_LINE = re.compile(b"((?:%b)[^\n]*\n)" % _MARKER.pattern)
_PAUSE = 0.1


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


def write(file: int, data: bytes) -> None:
    while data:
        data = data[os.write(file, data) :]


def pass_on() -> None:
    """Copy the pipe whose number is the first argument to stdout, without oneDNN's lines."""
    pipe, splitter = int(sys.argv[1]), Splitter()
    with suppress(OSError):  # The writers learn of a closed stdout as they would have without us.
        while data := os.read(pipe, 1 << 20):
            write(1, splitter.feed(data)[0])
            if not select.select([pipe], [], [], _PAUSE)[0]:
                write(1, splitter.release())
        write(1, splitter.release())
