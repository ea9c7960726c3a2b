"""The recording format: JSON Lines, a header and then batches. See docs/recordings.md.

Every release must open what earlier ones wrote. To change the format, raise `VERSION` and
convert older batches in `read`.
"""

from __future__ import annotations

import bz2
import gzip
import hashlib
import json
import logging
import lzma
import os
import stat
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, Json, TypeAdapter, ValidationError

from primitive_cache.observe.textfile import Block, InputError, lines

FORMAT, VERSION = "primitive-cache-recording", 1

# Together these keep a line far below the readers' limit of 1 MiB.
_MOST_EVENTS, _MOST_NAME_BYTES, _LONGEST_NAME = 4096, 1 << 18, 1 << 14
# Then the writer forgets its keys and numbers them anew, so that its memory stays flat.
_MOST_KEYS = 1 << 14

_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": lambda data: gzip.compress(data, 6, mtime=0),
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=1),
}

Count = Annotated[int, Field(ge=0, lt=2**53)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]


class Batch(BaseModel, strict=True):
    """One line after the header. A key's number holds until a later batch defines it again."""

    source: str | None = None
    keys: list[tuple[Count, str]] = []
    lookups: list[Count] = []
    #: The position in `lookups`, the creation time, and the size if it is known.
    misses: list[tuple[Count, Seconds, Count | None]] = []
    kernels: list[tuple[Count, Seconds]] = []
    rss: Count | None = None
    end: bool = False


def is_header(line: str) -> bool:
    return line.lstrip().startswith("{") and f'"{FORMAT}"' in line


def read(blocks: Iterator[Block], warnings: list[str]) -> Iterator[tuple[Batch, dict[int, str]]]:
    """Yield each batch, with the name of every key that it mentions. Recordings may be joined."""
    names: dict[int, str] | None = None
    ended, was_cut = True, False
    for number, line in lines(blocks):
        if not line.strip():
            continue
        try:
            if line.lstrip().startswith('{"format"') or (names is None and is_header(line)):
                _check_version(TypeAdapter(Json[dict[str, Any]]).validate_python(line))
                names, was_cut, ended = {}, was_cut or not ended, False
                continue
            if names is None:
                break
            batch = Batch.model_validate_json(line)
        except ValidationError as error:
            if not line.endswith("\n"):
                ended = False
                break
            problem = error.errors()[0]
            raise InputError(f"line {number} is damaged: {problem['msg']}") from None
        names.update(batch.keys)
        if not names.keys() >= {*batch.lookups, *(key for key, _ in batch.kernels)}:
            raise InputError(f"line {number} uses a key that no line defines")
        if any(position >= len(batch.lookups) for position, _, _ in batch.misses):
            raise InputError(f"line {number} has a miss beyond its lookups")
        ended = batch.end
        yield batch, names
    if names is None:
        raise InputError(
            "is not a recording: make one with pc.record() or `primitive-cache record`"
        )
    if was_cut or not ended:
        warnings.append("the recording is cut short (its program was killed, or still runs)")


def _check_version(header: dict[str, Any]) -> None:
    version = header.get("version")
    if header.get("format") != FORMAT or type(version) is not int or version < 1:
        raise InputError("has a damaged header: it names no format version")
    if version > VERSION:
        raise InputError(
            f"has format version {version}, but this primitive-cache reads up to {VERSION}: "
            "upgrade it"
        )


class Writer:
    """Appends each batch with one write, compressed on its own, so a crash costs only the tail.

    Opening may raise `OSError`. After that, a failed write logs a warning and ends the recording.
    """

    def __init__(self, path: Path, name_of: Callable[[Any], str] = str) -> None:
        self._path = path
        self._name_of = name_of
        self._compress = _COMPRESSORS.get(path.suffix, bytes)
        self._numbers: dict[Hashable, int] = {}
        self._length = 0
        self._begin()
        self._file: int | None = _open_alone(path)
        self._write({"format": FORMAT, "version": VERSION})

    def source(self, name: str) -> None:
        self._batch["source"] = name

    def lookup(
        self, key: Hashable, miss_seconds: float | None = None, nbytes: int | None = None
    ) -> None:
        number = self._number(key)
        lookups = self._batch.setdefault("lookups", [])
        if miss_seconds is not None:
            miss = len(lookups), min(round(miss_seconds, 9), 1e9), nbytes and min(nbytes, 2**53 - 1)
            self._batch.setdefault("misses", []).append(miss)
        lookups.append(number)

    def kernel(self, key: Hashable, seconds: float) -> None:
        number = self._number(key)
        self._kernels[number] = self._kernels.get(number, 0.0) + seconds

    def flush(self, rss: int | None = None) -> None:
        if self._kernels:
            self._batch["kernels"] = [(n, min(round(t, 9), 1e9)) for n, t in self._kernels.items()]
        if rss is not None:
            self._batch["rss"] = rss
        if self._batch:
            self._write(self._batch)
        self._begin()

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
            with suppress(OSError):
                os.ftruncate(self._file, self._length)
            self.abandon()
            logging.getLogger("primitive_cache").warning(
                "recording to %s stopped: %s", self._path, error
            )


def _open_alone(path: Path) -> int:
    """Open and empty a file, unless a recording is being written to it."""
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
        os.ftruncate(file, 0)
    return file
