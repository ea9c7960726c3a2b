"""CSV files with a `key` column, and optionally `nbytes` and `cost_seconds`."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from primitive_cache.bench import numbers
from primitive_cache.bench.streams.collector import Collector
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.errors import InputError
from primitive_cache.recordings.textfile import Block, lines

_COLUMNS = ("key", "nbytes", "cost_seconds")
_LARGEST = {"nbytes": 2**53, "cost_seconds": 1e9}
_TITLE_LINES = 50


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]+", "_", cell.strip().lower()) for cell in cells]


def find_header(text: str) -> Header | None:
    """Return the line near the top that names the most of our columns, `key` among them."""
    found = []
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            with suppress(csv.Error):
                names = _names(
                    next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                )
                if "key" in names:
                    found.append(Header(number, delimiter, names))
    return max(found, key=lambda header: len(set(header.names) & set(_COLUMNS)), default=None)


def read(blocks: Iterator[Block], header: Header, collector: Collector) -> Stream:
    names = header.names
    for column in _COLUMNS:
        if names.count(column) > 1:
            raise InputError(f"line {header.line} has two columns named {column}")
    if others := [name for name in names if name and name not in _COLUMNS]:
        collector.warnings.append(
            f"only {', '.join(_COLUMNS)} are read, not {', '.join(others)}. "
            "To take sizes as the shape, name them with --columns"
        )
    key_at, size_at, cost_at = (names.index(c) if c in names else -1 for c in _COLUMNS)
    body = (
        "\n" if line.strip() == "```" else line  # The fence of a table pasted from a chat.
        for _, line in itertools.islice(lines(blocks), header.line, None)
    )
    rows = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for row in rows:
            cells = [cell.strip() for cell in row] + [""] * (len(names) - len(row))
            if any(cells[len(names) :]):
                raise ValueError(
                    f"{len(row)} cells under a header of {len(names)}. "
                    f"Put quotes around a value that has {header.delimiter!r} in it"
                )
            cells.append("")  # What a column that the file lacks reads.
            if key := cells[key_at]:
                if key.lower() != "key" or len(names) == 1 or _names(cells[: len(names)]) != names:
                    collector.nbytes.append(
                        int(_number(cells[size_at], "nbytes", header.delimiter))
                    )
                    collector.costs.append(
                        _number(cells[cost_at], "cost_seconds", header.delimiter)
                    )
                    collector.lookups.append(collector.number(key))
            elif any(cells):
                raise ValueError("the key is empty")
            line = header.line + rows.line_num + 1
            if not rows.line_num % 4096 and collector.has_enough():
                break
    except InputError:
        raise
    except (csv.Error, ValueError) as error:
        raise InputError(f"line {line}: {error}") from None
    _drop_totals(collector)
    return collector.finish(per_lookup=True)


def _drop_totals(collector: Collector) -> None:
    """Leave out a spreadsheet's last row of sums, which is no lookup."""
    name, number = next(reversed(collector.numbers.items()), ("", 0))
    is_named = name.lower().rstrip(":") in ("total", "totals", "sum", "grand total")
    if is_named and collector.lookups.index(number) == len(collector.lookups) - 1:
        del (
            collector.numbers[name],
            collector.lookups[-1],
            collector.costs[-1],
            collector.nbytes[-1],
        )
        collector.warnings.append(f"the last row, {name!r}, was taken for a sum and left out")


def _number(text: str, column: str, delimiter: str) -> float:
    """An empty cell gives -1."""
    if not text:
        return -1
    try:
        value = numbers.number(text, delimiter, is_whole=column == "nbytes")
    except numbers.AmbiguousError as error:
        raise ValueError(f"{column} {error}") from None
    if value is None or not 0 <= value < _LARGEST[column]:
        raise ValueError(
            f"{column} must be a number from 0 to {_LARGEST[column]:.0e}, not {text[:40]!r}"
        )
    if column == "nbytes" and not value.is_integer():
        raise ValueError(f"nbytes must be a whole number, not {text[:40]!r}")
    return value
