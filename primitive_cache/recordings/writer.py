"""Write a recording so that neither it nor the one before it is lost by accident."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import json
import lzma
import os
import stat
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from primitive_cache.recordings.jsonl import FORMAT

# Together these keep a line far below the readers' limit of 1 MiB.
_MOST_EVENTS, _MOST_NAME_BYTES, _LONGEST_NAME = 4096, 1 << 18, 1 << 14
# Then the writer forgets its keys and numbers them anew, so that its memory stays flat.
_MOST_KEYS = 1 << 14

_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": lambda data: gzip.compress(data, 6, mtime=0),
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=1),
}


class Writer:
    """Appends each batch with one write, compressed on its own, so a crash costs only the tail.

    What the file held stays until there is a lookup to write. So a program can still read it,
    and one that fails to start destroys nothing.

    Opening may raise `OSError`. After that, a failed write ends the recording, and sets `failure`.
    """

    def __init__(
        self, path: Path, source: str = "", name_of: Callable[[Any], str] = str, version: int = 1
    ) -> None:
        self.path = path
        self.failure: OSError | None = None
        #: Whether the file still holds what it held before.
        self.is_untouched = True
        self._name_of = name_of
        self._compress = _COMPRESSORS.get(path.suffix, bytes)
        self._numbers: dict[Hashable, int] = {}
        self._version = version
        self._notes: dict[str, Any] = {"source": source} if source else {}
        #: Fields that every batch gets. Flush before changing them.
        self.marks: dict[str, Any] = {}
        self._length = 0
        self._begin()
        self._file: int | None = open_alone(path)
        if not os.fstat(self._file).st_size:
            self.start_over()
        if self.failure:
            raise OSError(self.failure.errno, self.failure.strerror, str(path))

    def note(self, **fields: Any) -> None:
        """Give these fields to the next batch that is written."""
        self._notes |= fields

    def lookup(
        self, key: Hashable, miss_seconds: float | None = None, nbytes: int | None = None
    ) -> None:
        number = self._number(key)
        lookups = self._batch.setdefault("lookups", [])
        if miss_seconds is not None:
            miss = len(lookups), min(round(miss_seconds, 9), 1e9), nbytes and min(nbytes, 2**53 - 1)
            self._batch.setdefault("misses", []).append(miss)
        lookups.append(number)

    def kernel(self, key: Hashable, seconds: float, keeps_order: bool = False) -> None:
        number = self._number(key)
        if keeps_order:
            self._batch.setdefault("runs", []).append(number)
        self._kernels[number] = self._kernels.get(number, 0.0) + seconds

    def flush(self, rss: int | None = None) -> None:
        if self.is_untouched:
            if not self._batch.keys() & {"lookups", "runs"}:
                self._numbers.clear()  # The batch that would have defined them is not written.
                return self._begin()
            self._empty()
        if self._kernels:
            self._batch["kernels"] = [(n, min(round(t, 9), 1e9)) for n, t in self._kernels.items()]
        if rss is not None:
            self._batch["rss"] = rss
        if self._batch or self._notes:
            self._write(self._batch | self._notes | self.marks)
            self._notes = {}
        return self._begin()

    def start_over(self) -> None:
        """Replace all that the file holds, and all that was given so far, by an empty recording."""
        self._numbers.clear()
        self._begin()
        self._empty()

    def close(self) -> None:
        self._batch["end"] = True
        self.flush()
        self.abandon()

    def abandon(self) -> None:
        """Let go of the file without writing, as a forked child must."""
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _begin(self) -> None:
        self._batch: dict[str, Any] = {}
        self._kernels: dict[int, float] = {}
        self._events = self._name_bytes = 0
        if len(self._numbers) >= _MOST_KEYS:
            self._numbers.clear()

    def _number(self, key: Hashable) -> int:
        if self._events >= _MOST_EVENTS or self._name_bytes >= _MOST_NAME_BYTES:
            self.flush()
        self._events += 1
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = len(self._numbers)
            data = self._name_of(key).encode(errors="backslashreplace")
            if len(data) > _LONGEST_NAME:
                data = data[:256] + b"..." + hashlib.sha256(data).hexdigest().encode()
            name = data.decode(errors="ignore")
            self._batch.setdefault("keys", []).append((number, name))
            self._name_bytes += len(json.dumps(name))
        return number

    def _empty(self) -> None:
        self.is_untouched = False
        self._cut(0)
        self._write({"format": FORMAT, "version": self._version})

    def _cut(self, length: int) -> None:
        with suppress(OSError):  # A pipe or a device cannot be cut.
            if self._file is not None:
                os.ftruncate(self._file, length)
                self._length = os.lseek(self._file, length, os.SEEK_SET)

    def _write(self, record: dict[str, Any]) -> None:
        if self._file is None:
            return
        data = self._compress(json.dumps(record, separators=(",", ":")).encode() + b"\n")
        try:
            written = 0
            while written < len(data):
                written += os.write(self._file, data[written:])
            self._length += written
        except OSError as error:
            self._cut(self._length)
            if self.failure is None:
                self.failure = error
                if self._length:
                    self._write({"failure": error.strerror})
            self.abandon()


def open_alone(path: Path) -> int:
    """Open a file as it is, unless a recording is being written to it."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
    if stat.S_ISREG(os.fstat(file).st_mode):
        try:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(file)
            raise FileExistsError(
                f"another recording is writing to {path}: put {{pid}} in the path"
            ) from None
        except (ImportError, OSError):
            pass  # This system or file system has no locks.
    return file
