"""Arguments that several commands take."""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from primitive_cache.bench.frameworks import FRAMEWORKS
from primitive_cache.bench.shapes.networks import NETWORKS
from primitive_cache.bench.shapes.rows import Choice
from primitive_cache.errors import InputError

T = TypeVar("T")
AddArgument = Callable[..., object]

STREAM_HELP = (
    "a table of input shapes (CSV or JSON Lines), a recording, an ONEDNN_VERBOSE log, a CSV of "
    "keys, a bundled name (bench --list), or -"
)


def reading(parse: Callable[[str], T]) -> Callable[[str], T]:
    def read(value: str) -> T:
        try:
            return parse(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{value!r}: {error}") from None

    return read


def count(value: str) -> int:
    if not value.strip().replace("_", "").isdecimal() or int(value) < 1:
        raise ValueError("expected a whole number from 1 up")
    return int(value)


def add_json(add: AddArgument) -> None:
    add("--json", action="store_true", help="print JSON")


def _columns(value: str) -> list[str]:
    if not all(names := [name.strip() for name in value.split(",")]):
        raise ValueError("expected names with commas between them, such as batch,seq_len")
    return names


def _model(value: str) -> str:
    if ":" not in value and value.lower() not in NETWORKS:
        raise ValueError(f"choose from {', '.join(NETWORKS)}, or give module:function")
    return value if ":" in value else value.lower()


def _rows(value: str) -> int:
    return -1 if value.lower() == "all" else count(value)


def choice(a: argparse.Namespace) -> Choice:
    return Choice(tuple(a.columns), a.model or "", a.rows)


def add_stream_options(add: AddArgument) -> None:
    add(
        "--columns",
        action="extend",
        default=[],
        type=reading(_columns),
        metavar="A,B",
        help="the columns of a table that make the shape",
    )
    add(
        "--model",
        type=reading(_model),
        metavar="NAME",
        help=f"what a table's shapes go through: {', '.join(NETWORKS)}, or module:function",
    )
    add("--rows", type=reading(_rows), metavar="N", help="use so many rows of a table, or all")
    add("--limit", type=reading(count), metavar="N", help="read only the first N lookups")
    add("--report", type=Path, metavar="FILE.html", help="also write a page with plots")
    add_json(add)


def add_framework(add: AddArgument, help: str) -> None:
    add("--framework", type=str.lower, choices=sorted(FRAMEWORKS), help=help)


def add_command(add: AddArgument) -> None:
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="run without a shell")


def command(a: argparse.Namespace, example: str) -> list[str]:
    words: list[str] = a.command[1:] if a.command[:1] == ["--"] else a.command
    if not words:
        raise InputError(f"name a command, as in: primitive-cache {example} -- python app.py")
    if shutil.which(words[0]) is None:
        raise InputError(f"{words[0]}: no such command, or it is not executable")
    return words
