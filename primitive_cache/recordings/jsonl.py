"""Read a recording: JSON Lines, a header and then batches. See docs/recordings.md.

Every release must open what earlier ones wrote. To change the format, raise `VERSION` and
convert older batches in `read`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, Field, Json, TypeAdapter, ValidationError

from primitive_cache.errors import InputError
from primitive_cache.recordings.textfile import Block, lines

FORMAT, VERSION = "primitive-cache-recording", 2
#: The `source` of a recording that our own caches made.
SOURCE = "primitive-cache"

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
    #: For each of our caches that missed: its policy, whether under `auto`, its bytes and its size.
    caches: list[
        tuple[str, bool, Annotated[int, Field(gt=0)] | None, Annotated[int, Field(ge=-1)]]
    ] = []
    rss: Count | None = None
    end: bool = False
    #: Why the writer could not go on, if there was room left to say so.
    failure: str | None = None

    # From version 2 on, which only the command `record` writes:
    #: Whether this batch is of one of our caches, in a recording that also holds oneDNN's log.
    own: bool = False
    #: The keys that oneDNN executed, in order.
    runs: list[Count] = []
    framework: str | None = None
    uncached: bool = False
    processes: Count = 0
    crash: Count = 0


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
        if not names.keys() >= {*batch.lookups, *batch.runs, *(key for key, _ in batch.kernels)}:
            raise InputError(f"line {number} uses a key that no line defines")
        if any(position >= len(batch.lookups) for position, _, _ in batch.misses):
            raise InputError(f"line {number} has a miss beyond its lookups")
        if batch.failure:
            warnings.append(f"the recording stopped early: {batch.failure}")
        ended = batch.end or bool(batch.failure)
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
