"""Read a stream from a file. Its content decides the format."""

from __future__ import annotations

import itertools
import os

from primitive_cache.bench.streams.collector import Collector
from primitive_cache.bench.streams.readers import recording, table, verbose
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.errors import InputError
from primitive_cache.recordings import jsonl, textfile

_HEAD = 1 << 16  # The format shows within this many characters.


def read(path: str | os.PathLike[str], limit: int | None = None, name: str = "") -> Stream:
    """Of a recording with two caches, return ours."""
    first, *others = read_all(path, limit, name)
    if others:
        first.warnings.append("it also holds a framework's own lookups, which only `advise` reads")
    return first


def read_all(
    path: str | os.PathLike[str], limit: int | None = None, name: str = "", framework: str = ""
) -> list[Stream]:
    """Return a stream for each cache in the file. `framework` overrules what a recording says."""
    warnings: list[str] = []
    collector = Collector(name or os.fspath(path), limit, warnings, framework)
    try:
        blocks = textfile.blocks(path, warnings)
        head, text = [], ""
        while len(text) < _HEAD and (block := next(blocks, None)):
            head.append(block)
            text += block.text
        blocks = itertools.chain(head, blocks)
        if jsonl.is_header(text.lstrip().partition("\n")[0]):
            return recording.read(blocks, collector)
        is_log = bool(verbose.events(text)[0])
        if not is_log and (header := table.find_header(text)):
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
