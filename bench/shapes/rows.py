"""Read the shapes of a table's rows, and leave out the rows that have none."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from primitive_cache.bench import numbers
from primitive_cache.bench.shapes import columns, roles, tables
from primitive_cache.bench.shapes.columns import Column
from primitive_cache.errors import InputError
from primitive_cache.recordings.textfile import Block

#: Unless asked for more, reading stops here.
USUAL_ROWS = 2_000_000
_SAMPLE = 1000
_MOST_ELEMENTS = 1 << 28  # Of one input, which is 1 GiB in float32.


class Choice(NamedTuple):
    """What the user has said about a table. Anything left empty is worked out."""

    columns: tuple[str, ...] = ()
    model: str = ""
    #: How many rows to use. -1 is all.
    rows: int | None = None


NO_CHOICE = Choice()
NO_TABLE = "is no table of shapes, and only those take --columns, --model or --rows"


class Rows(NamedTuple):
    #: For each good row, the value of each chosen column: an integer, a shape or a text.
    values: list[tuple[Any, ...]]
    lines: list[int]
    #: Whether the file has further rows, which were not read.
    has_more: bool


class Table:
    def __init__(self, blocks: Iterator[Block], layout: tables.Layout, warnings: list[str]) -> None:
        records = tables.records(blocks, layout, warnings)
        first = list(itertools.islice(records, _SAMPLE))
        if not first:
            raise InputError("has a header, but no rows")
        self.columns = columns.describe(layout, [cells for _, cells in first if cells])
        self._records = itertools.chain(first, records)
        self._delimiter, self.warnings = layout.delimiter or ",", warnings

    def read(self, chosen: Sequence[Column], axes: Sequence[str], most: int | None) -> Rows:
        """`axes` has the role of each size in a row, if a network fixes those."""
        most = None if most == -1 else max(most or 0, USUAL_ROWS)
        values, lines, known = [], [], dict[Any, tuple[Any, ...] | str]()
        bad, first, positions = 0, "", [column.position for column in chosen]
        for line, cells in itertools.islice(self._records, most):
            texts = cells and tuple([cells[at] for at in positions])
            if (found := known.get(texts)) is None:
                try:
                    found = self._values(chosen, texts, axes)
                except numbers.AmbiguousError as error:
                    raise InputError(f"line {line:,}: {error}") from None
                except ValueError as error:
                    found = str(error)
                known[texts] = found
            if isinstance(found, str):
                bad, first = bad + 1, first or f"line {line:,}: {found}"
            else:
                values.append(found)
                lines.append(line)
        if bad > len(values):
            raise InputError(f"{bad:,} of its {bad + len(values):,} rows have no shape, as {first}")
        if bad:
            count = (
                f"{bad:,} rows have no shape and were" if bad > 1 else "1 row has no shape and was"
            )
            self.warnings.append(
                f"{count} left out. {'See ' * (bad == 1) or 'The first is '}{first}"
            )
        return Rows(values, lines, next(self._records, None) is not None)

    def _values(self, chosen: Sequence[Column], texts: Any, axes: Sequence[str]) -> tuple[Any, ...]:
        if not texts:
            raise ValueError("it has more cells than the header, or is no JSON object")
        values = tuple(map(self._value, chosen, texts))
        sizes = [
            (column, size)
            for column, value in zip(chosen, values, strict=True)
            if axes or (column.kind != "text" and column.role != roles.OTHER)
            for size in (value if isinstance(value, tuple) else (value,))
        ]
        if axes and len(sizes) != len(axes):
            raise ValueError("its shape has another number of axes than most")
        kinds = axes or [column.role * (column.kind != "shape") for column, _ in sizes]
        for (column, size), role in zip(sizes, kinds, strict=True):
            least = int(role != "generated" and bool(role or axes or column.kind == "shape"))
            most = roles.LARGEST.get(role, _MOST_ELEMENTS)
            if not least <= size <= most:
                name = columns.listed([column])
                raise ValueError(
                    f"{name} has {size:,}, where sizes from {least} to {most:,} are read"
                )
        own = zip(sizes, kinds, strict=True)
        spans = (n for (c, n), role in own if role not in ("", "generated") or c.kind == "shape")
        if prod(spans) > _MOST_ELEMENTS:
            raise ValueError(f"its input has more than {_MOST_ELEMENTS:,} elements")
        return values

    def _value(self, column: Column, text: str) -> Any:
        if column.kind == "text":
            return text
        value: Any = numbers.shape(text)
        if column.kind == "integer":
            value = numbers.integer(text.removesuffix(column.zeros), self._delimiter)
        if value is None:
            wanted = "a shape" if column.kind == "shape" else "a whole number"
            problem = f"{text[:40]!r}, not {wanted}" if text else "empty"
            raise ValueError(f"{columns.listed([column])} is {problem}")
        return value
