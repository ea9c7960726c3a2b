"""Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import shutil
import sys
import tempfile
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from primitive_cache.bench import advice, text
from primitive_cache.bench.results import Row
from primitive_cache.bench.streams.capture import holds_recording, is_file_at
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.errors import InputError


def say(message: str) -> None:
    print(text.printable(message), file=sys.stderr)


def show(lines: Iterable[str]) -> None:
    print(*map(text.printable, lines), sep="\n")


def progress_bar(total: int, unit: str = " lookups") -> tqdm[NoReturn]:
    hidden = not sys.stderr.isatty()
    return tqdm(total=total, unit=unit, unit_scale=total > 999, leave=False, disable=hidden)


def wrapped(paragraph: str) -> list[str]:
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    return textwrap.wrap(
        text.printable(paragraph), width, break_on_hyphens=False, break_long_words=False
    )


def tell(name: str, note: str, is_json: bool) -> None:
    """A note belongs to the results, unless those are JSON."""
    if is_json:
        say(f"{name}: {note}")
    else:
        show(wrapped(note))


def check_report(a: Namespace) -> None:
    """Fail before the work, not after it."""
    if a.report is None:
        return
    if a.report.is_dir() or not a.report.parent.is_dir():
        raise InputError(f"--report {a.report}: that is a folder, or its folder does not exist")
    if any(is_file_at("/dev/stdin" if name == "-" else name, a.report) for name in a.streams):
        raise InputError(f"--report {a.report}: that would overwrite a stream")
    if holds_recording(a.report):
        raise InputError(f"--report {a.report}: that would overwrite a recording")


def write_report(
    path: Path,
    parts: Sequence[tuple[Stream, advice.Advice, Sequence[Row]]],
    scheduler: str | None = None,
) -> None:
    from primitive_cache.bench.report import page

    if sys.stderr.isatty():
        say("Plotting...")
    with redirect_stdout(sys.stderr):  # A user's policy may print.
        html = page.render(parts, scheduler)
    if path.is_file():  # A write that fails must leave the earlier report.
        with tempfile.TemporaryDirectory(dir=path.resolve().parent) as folder:
            (draft := Path(folder, "report")).write_text(html, encoding="utf-8")
            shutil.copymode(path, draft)
            draft.replace(path.resolve())
    else:
        path.write_text(html, encoding="utf-8")
    say(f"Wrote {path}")
