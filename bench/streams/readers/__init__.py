"""Read a stream from a file. Its content decides the format."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

from primitive_cache.bench.streams.collector import Collector
from primitive_cache.bench.streams.readers import table, verbose
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.errors import InputError
from primitive_cache.recordings import jsonl, textfile
from primitive_cache.recordings.textfile import Block

_HEAD = 1 << 16  # The format shows within this many characters.


def read(path: str | os.PathLike[str], limit: int | None = None, name: str = "") -> Stream:
    warnings: list[str] = []
    collector = Collector(name or os.fspath(path), limit, warnings)
    try:
        blocks = textfile.blocks(path, warnings)
        head, text = [], ""
        while len(text) < _HEAD and (block := next(blocks, None)):
            head.append(block)
            text += block.text
        blocks = itertools.chain(head, blocks)
        if jsonl.is_header(text.lstrip().partition("\n")[0]):
            return _read_recording(blocks, collector)
        if not verbose.LINE.search(text) and (header := table.find_header(text)):
            return table.read(blocks, header, collector)
        if jsonl.FORMAT in text and not verbose.LINE.search(text):
            raise InputError("is an edited recording: it must be JSON Lines, with its header first")
        if text.startswith("PK\x03\x04"):
            raise InputError("is a zip archive or a spreadsheet: unpack it, or save it as CSV")
        if text.count("\0") > len(text) // 3:
            raise InputError("is binary, or UTF-16 without a byte order mark: save it as UTF-8")
        return verbose.read(blocks, collector)
    except InputError as error:
        raise InputError("; ".join([f"{collector.name}: {error}", *warnings])) from None


def _read_recording(blocks: Iterator[Block], collector: Collector) -> Stream:
    for batch, names in jsonl.read(blocks, collector.warnings):
        collector.source = batch.source or collector.source
        mentioned = dict.fromkeys(batch.lookups) | dict(batch.kernels)
        numbers = {number: collector.number(names[number]) for number in mentioned}
        start = len(collector.lookups)
        collector.lookups.extend(map(numbers.__getitem__, batch.lookups))
        collector.costs.extend([-1.0] * len(batch.lookups))
        collector.nbytes.extend([-1] * len(batch.lookups))
        for position, seconds, nbytes in batch.misses:
            collector.costs[start + position] = seconds
            collector.nbytes[start + position] = -1 if nbytes is None else nbytes
        for number, seconds in batch.kernels:
            collector.runs.append(numbers[number])
            collector.run_seconds.append(seconds)
        if batch.rss is not None:
            collector.rss.append((len(collector.lookups), batch.rss))
        if collector.lookups and collector.has_enough():
            break
    if not collector.lookups:
        del collector.runs[:]  # These are sums over a batch, which cannot stand in for lookups.
    return collector.finish()
