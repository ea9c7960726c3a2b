"""Read text that may be compressed, in any of the ways it gets saved, with bounded memory."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from primitive_cache.errors import InputError

#: In characters. A longer line is skipped without being held.
LONGEST_LINE = 1 << 20
_CHUNK = _HEAD = 1 << 16


class Block(NamedTuple):
    """Whole lines, each ending in a newline but for the file's last, and the first one's number."""

    text: str
    line: int


def blocks(path: str | os.PathLike[str], warnings: list[str]) -> Iterator[Block]:
    """Yield the text of a file, or of standard input for "-"."""
    import webencodings

    # Escapes, unlike a replacement character, keep two keys apart that differ in a stray byte.
    pieces, _ = webencodings.iter_decode(_chunks(path, warnings), "utf-8", "backslashreplace")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    rest, line, skipping, skipped = "", 1, False, 0
    for piece in pieces:
        head, newline, tail = newlines.decode(piece).partition("\n")
        if not skipping and len(rest) + len(head) > LONGEST_LINE:
            skipping, skipped = True, skipped + 1
            if skipped <= 3:
                warnings.append(f"line {line:,} is longer than 1 MiB, and was skipped")
        rest = "" if skipping else rest + head
        if newline:
            end = tail.rfind("\n") + 1
            text, rest, skipping = f"{rest}\n{tail[:end]}", tail[end:], False
            yield Block(text, line)
            line += text.count("\n")
    if skipped > 3:
        warnings.append(f"{skipped - 3:,} more lines above 1 MiB were skipped")
    if rest:
        yield Block(rest, line)


def peek(blocks: Iterator[Block]) -> tuple[str, Iterator[Block]]:
    """Return the file's start, which is enough to show its format, and all its blocks."""
    head, text = [], ""
    while len(text) < _HEAD and (block := next(blocks, None)):
        head.append(block)
        text += block.text
    return text, itertools.chain(head, blocks)


def lines(blocks: Iterator[Block]) -> Iterator[tuple[int, str]]:
    for block in blocks:
        yield from enumerate(io.StringIO(block.text), block.line)


def _chunks(path: str | os.PathLike[str], warnings: list[str]) -> Iterator[bytes]:
    from xopen import xopen

    buffer, total = bytearray(), 0
    try:
        # Opened by number, a file has no name, so xopen goes by its content.
        with (
            open(0, "rb", closefd=False) if path == "-" else Path(path).open("rb") as named,
            open(named.fileno(), "rb", closefd=False) as raw,
            xopen(raw, "rb", threads=0) as file,
        ):
            # The read that meets a cut returns nothing, so each is a thousandth of those before it.
            while piece := file.read1(min(total // 1000 + 1, _CHUNK)):  # type: ignore[attr-defined]
                buffer += piece
                total += len(piece)
                if len(buffer) >= _CHUNK:
                    yield bytes(buffer)
                    buffer.clear()
    except EOFError:
        warnings.append("the compressed data is cut short; what came before the cut was read")
    except Exception as error:  # Each decompressor has an error class of its own.
        reason = getattr(error, "strerror", None) or f"its data is damaged ({error})"
        raise InputError(f"cannot be read: {reason}") from None
    yield bytes(buffer)
