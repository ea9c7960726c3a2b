"""The process in which a user's function is called for each row. It reads the table from stdin."""

from __future__ import annotations

import inspect
import os
import pickle
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from tqdm import tqdm

from primitive_cache.bench import numbers, text
from primitive_cache.bench.shapes import columns, roles, tables
from primitive_cache.bench.shapes.columns import Column
from primitive_cache.bench.shapes.rows import NO_TABLE, Choice, Rows, Table
from primitive_cache.caching import context
from primitive_cache.errors import InputError
from primitive_cache.recordings import textfile

_SECONDS_BETWEEN_LINES = 5


class Job(NamedTuple):
    choice: Choice
    #: No row is begun after so many seconds.
    seconds: float


class Done(NamedTuple):
    note: str
    rows: int
    used: int
    has_more: bool
    warnings: list[str]


def _load(name: str) -> Callable[..., object]:
    place, _, inner = name.rpartition(":")
    path = Path(place.removesuffix(".py"))
    sys.path[:0] = dict.fromkeys([str(path.parent.resolve()), str(Path.cwd())])
    try:
        function: Callable[..., object] = pkgutil.resolve_name(f"{path.name}:{inner}")
    except (Exception, SystemExit) as error:
        raise InputError(f"--model {name} failed to load: {error!r}") from None
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isclass
    if not callable(function) or any(is_kind(function) for is_kind in kinds):
        raise InputError(f"--model {name} must be a plain function, which does one request's work")
    return function


def _keywords(function: Callable[..., object], table: Table, choice: Choice) -> dict[str, Column]:
    """Return the column for each keyword that the function gets."""
    parameters = inspect.signature(function).parameters.values()
    own = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    offered = columns.named(table.columns, choice.columns) if choice.columns else table.columns
    keywords = {p.name: found for p in own if (found := columns.find(offered, p.name))}
    if any(p.kind is p.VAR_KEYWORD for p in parameters) and (choice.columns or not keywords):
        for column in offered if choice.columns else columns.likeliest(offered):
            if column not in keywords.values():
                keywords["_".join(roles.words(column.name))] = column
    needed = [p for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    lacking = [p.name for p in needed if p.name not in keywords]
    if lacking or not keywords or (choice.columns and len(keywords) < len(offered)):
        raise InputError(
            f"{choice.model} takes ({', '.join(map(str, parameters))}), but gets the columns as "
            f"keywords: {columns.listed([column for column in offered if column.name])}. Name its "
            "parameters after them"
        )
    return keywords


def _argument(value: Any) -> Any:
    """A cell that is no size may still be a number, such as a time."""
    if not isinstance(value, str) or "," in value:
        return value
    number = numbers.number(value, ",", is_whole=False)
    return value if number is None else number


def _call_each(
    function: Callable[..., object], names: Sequence[str], rows: Rows, job: Job, mark: int
) -> int:
    """Return how many rows were used. The file `mark` holds the row that is under way."""
    model, parent = job.choice.model, os.getppid()
    total = len(rows.values[: job.choice.rows]) if job.choice.rows != -1 else len(rows.values)
    start, lines = monotonic(), 0
    with tqdm(total=total, unit=" rows", leave=False, disable=None) as bar:
        for at, (values, line) in enumerate(zip(rows.values[:total], rows.lines, strict=False)):
            if (seconds := monotonic() - start) > job.seconds or os.getppid() != parent:
                return at
            if bar.disable and seconds >= lines * _SECONDS_BETWEEN_LINES:
                print(text.printable(f"{model}: row {at + 1:,} of {total:,}"), file=sys.stderr)
                lines = int(seconds // _SECONDS_BETWEEN_LINES) + 1
            keywords = dict(zip(names, map(_argument, values), strict=True))
            place = f"row {at + 1:,} (line {line:,})"
            os.pwrite(mark, place.ljust(50).encode(), 0)
            try:
                function(**keywords)
            except (Exception, SystemExit) as error:
                bar.close()
                frames = error.__traceback__ and error.__traceback__.tb_next
                print(*map(text.printable, _frames(frames)), sep="\n", file=sys.stderr)
                given = ", ".join(f"{name}={value!r:.60}" for name, value in keywords.items())
                raise InputError(f"{place}: {model}({given}) raised {error!r:.500}") from None
            bar.update()
    return total


def _frames(frames: Any) -> list[str]:
    return "".join(traceback.format_tb(frames)).splitlines()


def _run(job: Job, mark: int) -> Done:
    warnings: list[str] = []
    head, blocks = textfile.peek(textfile.blocks("-", warnings))
    if (layout := tables.layout_of(head)) is None:
        raise InputError(NO_TABLE)
    context.current()  # This starts the recording, which a cache of the user's own would not.
    table, function = Table(blocks, layout, warnings), _load(job.choice.model)
    keywords = _keywords(function, table, job.choice)
    rows = table.read(chosen := list(keywords.values()), (), job.choice.rows)
    used = _call_each(function, list(keywords), rows, job, mark)
    note = f"{columns.took(table.columns, chosen)} Called {job.choice.model} for each row."
    return Done(note, len(rows.values), used, rows.has_more, warnings)


def main() -> None:
    """The folder in the first argument has the job, and gets a `Done` or an `InputError`."""
    folder = Path(sys.argv.pop(1))  # The user's module may read the arguments.
    job, mark = pickle.loads((folder / "job").read_bytes()), (folder / "row").open("wb")
    try:
        with mark:
            outcome: Done | InputError = _run(job, mark.fileno())
    except InputError as error:
        outcome = error
    except KeyboardInterrupt:
        sys.exit(130)
    (folder / "outcome").write_bytes(pickle.dumps(outcome))
