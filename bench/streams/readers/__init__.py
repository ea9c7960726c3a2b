"""Read a stream from a file. Its content decides the format."""

from __future__ import annotations

import os
from dataclasses import replace

from primitive_cache.bench.shapes import expansion, tables
from primitive_cache.bench.shapes.rows import NO_CHOICE, NO_TABLE, Choice, Table
from primitive_cache.bench.streams.collector import Collector
from primitive_cache.bench.streams.readers import recording, table, verbose
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.errors import InputError
from primitive_cache.recordings import jsonl, textfile


def read(path: str | os.PathLike[str], limit: int | None = None, name: str = "") -> Stream:
    return first_of(read_all(path, limit, name))


def first_of(streams: list[Stream]) -> Stream:
    """Of a recording with two caches, return ours."""
    first, *others = streams
    if others:
        first.warnings.append("it also holds a framework's own lookups, which only `advise` reads")
    return first


def read_all(
    path: str | os.PathLike[str],
    limit: int | None = None,
    name: str = "",
    framework: str = "",
    choice: Choice = NO_CHOICE,
) -> list[Stream]:
    """Return a stream for each cache in the file. `framework` overrules what a recording says."""
    warnings: list[str] = []
    collector = Collector(name or os.fspath(path), limit, warnings, framework)
    try:
        text, blocks = textfile.peek(textfile.blocks(path, warnings))
        is_recording = jsonl.is_header(text.lstrip().partition("\n")[0])
        is_log = not is_recording and bool(verbose.events(text)[0])
        header = None if is_recording or is_log else table.find_header(text)
        is_known = is_log or jsonl.FORMAT in text or verbose.marker(text)
        has_keys = header and not (choice.columns or choice.model)
        if not (is_known or has_keys) and (layout := tables.layout_of(text)):
            stream = expansion.stream_of(Table(blocks, layout, warnings), choice, limit)
            framework = framework or "pytorch"
            return [replace(stream, name=collector.name, warnings=warnings, framework=framework)]
        if choice != NO_CHOICE:
            raise InputError(NO_TABLE)
        if is_recording:
            return recording.read(blocks, collector)
        if header:
            return [table.read(blocks, header, collector)]
        if jsonl.FORMAT in text and not is_log:
            raise InputError("is an edited recording: it must be JSON Lines, with its header first")
        if text.startswith("PK\x03\x04"):
            raise InputError("is a zip archive or a spreadsheet: unpack it, or save it as CSV")
        if text.count("\0") > len(text) // 3:
            raise InputError("is binary, or UTF-16 without a byte order mark: save it as UTF-8")
        return [verbose.read(blocks, collector)]
    except InputError as error:
        raise InputError("; ".join([f"{collector.name}: {error}", *warnings])) from None
