"""A table's names and cells, from CSV or JSON Lines."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from primitive_cache.bench import numbers
from primitive_cache.bench.shapes import roles
from primitive_cache.errors import InputError
from primitive_cache.recordings.textfile import Block, lines

_TITLE_ROWS, _SAMPLED_ROWS = 50, 200
_MOST_ITEMS = 8  # Of a list of objects, such as the inputs of a request.
_DELIMITERS = ",;\t| "
_TOTALS = "total", "totals", "sum", "grand total", "average", "mean"
# A rule or a fence of Markdown.
_DECORATION = re.compile(r"[-=+|: ]*--[-=+|: ]*|```\w*")

#: A row's line, and its cells. Those are None if the row does not fit the header.
Record = tuple[int, list[str] | None]


class Layout(NamedTuple):
    #: Empty for JSON Lines.
    delimiter: str
    names: list[str]
    #: The lines before the first row.
    skipped: int


def layout_of(text: str) -> Layout | None:
    """Return how a file that begins with `text` is laid out, or None if it is no table."""
    first = [line for line in text.split("\n")[:_SAMPLED_ROWS] if _may_be_record(line)]
    objects = list(filter(None, map(_object, first)))
    if objects and (2 * len(objects) > len(first) or first[0].lstrip().startswith("{")):
        return Layout("", list({name: None for found in objects for name in found}), 0)
    if re.match(r"\s*(\[\s*\{|\{\s*\n)", text):
        raise InputError(
            "is one JSON document: write it as JSON Lines, with an object on each line"
        )
    rated = [each for delimiter in _DELIMITERS for each in _layouts(text, delimiter)]
    return max(rated, key=lambda each: each[0])[1] if rated else None


def _is_size(cell: str, delimiter: str) -> bool:
    try:
        return numbers.integer(cell, delimiter) is not None or numbers.shape(cell) is not None
    except numbers.AmbiguousError:
        return True


def _layouts(text: str, delimiter: str) -> Iterator[tuple[tuple[int, ...], Layout]]:
    """Rate each row near the top as the header, by its names and by the sizes below it."""
    rows: list[tuple[int, list[str]]] = []
    with suppress(InputError):
        for _, last, cells in itertools.islice(_split(io.StringIO(text), delimiter), _SAMPLED_ROWS):
            rows.append((last, cells))
    sizes = [sum(_is_size(cell, delimiter) for cell in cells) for _, cells in rows]

    def rating(start: int, width: int) -> tuple[bool, int]:
        below = zip(rows[start:], sizes[start:], strict=True)
        fitting = [n for (_, c), n in below if n and len(c) >= width and not any(c[width:])]
        misfits = len(rows) - start - len(fitting)
        return len(fitting) > misfits, sum(fitting) - misfits

    for at, (line, cells) in enumerate(rows[:_TITLE_ROWS]):
        # `numpy.savetxt` writes its header as a comment.
        is_mark = cells[0] == "#" and delimiter == " "
        names = _trimmed(cells[1:] if is_mark else [cells[0].removeprefix("# "), *cells[1:]])
        if sizes[at] or not any(map(str.isalpha, "".join(names))):
            continue
        fits, score = rating(at + 1, len(names))
        known = sum(role in roles.LARGEST for role in roles.of_columns(names))
        if fits or (known and not at and delimiter != " "):
            yield (fits, 1, known, score), Layout(delimiter, names, line)
    first = next((at for at, count in enumerate(sizes[:_TITLE_ROWS]) if count), None)
    if first is not None:
        line, width = rows[first][0], len(_trimmed(rows[first][1]))
        fits, score = rating(first, width)
        if fits and (delimiter != " " or sizes[first] == width):
            names = [str(position) for position in range(1, width + 1)]
            yield (fits, 0, 0, score), Layout(delimiter, names, line - 1)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _split(
    text: Iterable[str], delimiter: str, skipped: int = 0
) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the first and last line, and the cells, of each row that is not empty."""
    kept = ("" if _DECORATION.fullmatch(line.strip()) else line for line in text)
    reader = csv.reader(kept, delimiter=delimiter, skipinitialspace=True, strict=bool(skipped))
    first = skipped + 1
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield first, skipped + reader.line_num, _rejoined(cells, delimiter)
            first = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {first}: {error}") from None


def _rejoined(cells: list[str], delimiter: str) -> list[str]:
    """Put together a shape that has no quotes around it, such as `[1, 3]`."""
    whole = "".join(cells)
    if "[" not in whole and "(" not in whole:
        return cells
    joined, at = [], 0
    while at < len(cells):
        ends = range(at + 2, min(at + 9, len(cells) + 1)) if {"[", "("} & {*cells[at]} else ()
        end = next((e for e in ends if numbers.shape(delimiter.join(cells[at:e]))), at + 1)
        joined.append(delimiter.join(cells[at:end]))
        at = end
    return joined


def _flat(value: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, item in value.items():
        if isinstance(item, dict):
            yield from _flat(item, f"{prefix}{name}.")
        elif isinstance(item, list) and item and isinstance(item[0], dict):
            yield from _flat(dict(enumerate(item[:_MOST_ITEMS])), f"{prefix}{name}.")
        elif isinstance(item, list):
            yield prefix + name, f"[{', '.join(map(str, item))}]"
        elif item is not None:
            yield prefix + name, str(item).strip()


def _may_be_record(line: str) -> bool:
    line = line.strip()
    return line not in ("", "[", "]") and not line.startswith(("#", "//", "```"))


def _object(line: str) -> dict[str, str] | None:
    try:
        value = json.loads(line.rstrip().removesuffix(","))
        return dict(_flat(value)) if isinstance(value, dict) else None
    except (ValueError, RecursionError):
        return None


def records(blocks: Iterator[Block], layout: Layout, warnings: list[str]) -> Iterator[Record]:
    names, width = layout.names, len(layout.names)
    numbered = itertools.islice(lines(blocks), layout.skipped, None)
    if not layout.delimiter:
        for line, text in numbered:
            if _may_be_record(text):
                found = _object(text)
                yield line, None if found is None else [found.get(name, "") for name in names]
        return
    body = ("" if text.startswith("# ") else text for _, text in numbered)
    for line, _, cells in _split(body, layout.delimiter, layout.skipped):
        if len(cells) != width:
            cells = _trimmed(cells)
            cells += [""] * (width - len(cells))
        if cells[0].lower().rstrip(":") in _TOTALS:
            warnings.append(f"line {line:,}, {cells[0]!r}, was taken for a sum and left out")
        elif cells != names:  # Joined files repeat their header.
            yield line, cells if len(cells) == width else None
