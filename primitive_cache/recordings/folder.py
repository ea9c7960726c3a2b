"""The folder that `PRIMITIVE_CACHE_DIR` names: whole files, bounded in bytes, and shared."""

from __future__ import annotations

import hashlib
import os
import stat
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from primitive_cache.errors import InputError

CAPTURE, PLANS, _PARTIAL = ".capture", ".plans", ".partial"
_MARK = b"primitive-cache\n"
_NAME = f"{'[0-9a-f]' * 16}-*"  # Nothing else in the folder is ours to count or to delete.


def _exposure(status: os.stat_result) -> str:
    if status.st_uid not in (0, os.geteuid()):
        return "belongs to another user"
    return "can be written by other users" * bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


class Folder(NamedTuple):
    path: Path
    max_bytes: int

    def obstacle(self) -> str:
        """Return why it must not be used. Opening a capture runs the code in it."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return ""
        except OSError as error:
            return f"cannot be opened ({error.strerror})"
        return _exposure(status) if stat.S_ISDIR(status.st_mode) else "is no folder"

    def files(self, pattern: str = _NAME) -> list[tuple[Path, os.stat_result]]:
        """Return the most recently used first."""
        found = []
        for path in self.path.glob(pattern):
            with suppress(OSError):  # Another process has deleted it.
                if path.suffix in (CAPTURE, PLANS, _PARTIAL) and path.is_file():
                    found.append((path, path.stat()))
        return sorted(found, key=lambda each: -each[1].st_mtime_ns)

    def read(self, path: Path) -> bytes:
        """Raise `InputError` unless the file is whole and as it was written."""
        with path.open("rb") as file:
            if reason := self.obstacle() or _exposure(os.fstat(file.fileno())):
                raise InputError(reason)
            if file.read(len(_MARK)) != _MARK:
                raise InputError("is no file of primitive-cache's")
            digest, data = file.read(32), file.read()
        if hashlib.sha256(data).digest() != digest:
            raise InputError("is cut or damaged")
        return data

    def write(self, path: Path, data: bytes) -> None:
        """Make room by deleting the files that were used longest ago."""
        data = _MARK + hashlib.sha256(data).digest() + data
        if len(data) > self.max_bytes:
            raise InputError(f"its {len(data):,} bytes exceed PRIMITIVE_CACHE_DIR_MAX_BYTES")
        self.path.mkdir(0o755, parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4().hex}{_PARTIAL}")
        try:
            partial.touch(0o644, exist_ok=False)
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        total = len(data)
        for other, status in self.files():
            total += status.st_size * (other != path)
            if total > self.max_bytes and other != path:
                other.unlink(missing_ok=True)


def configured() -> Folder | None:
    from primitive_cache.envconfig import folder_settings

    settings = folder_settings()
    if settings.dir is None:
        return None
    return Folder(Path(settings.dir).expanduser().absolute(), settings.dir_max_bytes)
