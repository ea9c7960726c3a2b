"""Arguments that several commands take."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
AddArgument = Callable[..., object]

STREAM_HELP = (
    "a bundled name (bench --list), a recording, an ONEDNN_VERBOSE log, a CSV of keys, or -"
)


def reading(parse: Callable[[str], T]) -> Callable[[str], T]:
    def read(value: str) -> T:
        try:
            return parse(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{value!r}: {error}") from None

    return read


def _count(value: str) -> int:
    if not value.strip().replace("_", "").isdecimal() or int(value) < 1:
        raise ValueError("expected a whole number from 1 up")
    return int(value)


def add_json(add: AddArgument) -> None:
    add("--json", action="store_true", help="print JSON")


def add_stream_options(add: AddArgument) -> None:
    add("--limit", type=reading(_count), metavar="N", help="read only the first N lookups")
    add("--report", type=Path, metavar="FILE.html", help="also write a page with plots")
    add_json(add)
