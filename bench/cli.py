"""The command line's arguments, and how its errors end."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import NoReturn, TypeVar

from primitive_cache.backends.onednn.discovery import LibraryError
from primitive_cache.bench import advice, commands, text
from primitive_cache.bench.rows import REFERENCES
from primitive_cache.descriptors import UnsupportedError
from primitive_cache.envconfig import ConfigError, parse_bytes, parse_size
from primitive_cache.observe.textfile import InputError
from primitive_cache.policies import registry

T = TypeVar("T")

_STREAM = "a bundled name (bench --list), a recording, an ONEDNN_VERBOSE log, a CSV of keys, or -"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(text.printable(message))


def _reading(parse: Callable[[str], T]) -> Callable[[str], T]:
    def read(value: str) -> T:
        try:
            return parse(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{value!r}: {error}") from None

    return read


def _policy(name: str) -> str:
    if name.lower() in REFERENCES:
        return name.lower()
    registry.create(name)  # A plug-in that fails to load should say so now.
    return registry.canonical(name)


def _count(value: str) -> int:
    if not value.strip().replace("_", "").isdecimal() or int(value) < 1:
        raise ValueError("expected a whole number from 1 up")
    return int(value)


def _price(value: str) -> float:
    if not 0 <= (price := float(value.removesuffix("%"))) < math.inf:
        raise ValueError("expected a percentage from 0 up")
    return price


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="primitive-cache",
        description="Measure and size caches of oneDNN primitives.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=metadata.version("primitive-cache"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int]) -> Callable[..., object]:
        sub = subparsers.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        sub.set_defaults(run=run, parser=sub)
        return sub.add_argument

    bench, advise, record, info = map(
        command, (commands.bench, commands.advise, commands.record, commands.info)
    )
    repeat = {"action": "append", "default": []}
    bench("streams", nargs="*", metavar="STREAM", help=_STREAM)
    bench(
        "--policy",
        **repeat,
        type=_reading(_policy),
        metavar="P",
        help="repeatable; `info` lists them",
    )
    bench(
        "--size",
        **repeat,
        type=_reading(parse_size),
        metavar="N",
        help="entries, auto or -1; repeatable",
    )
    bench(
        "--max-bytes",
        **repeat,
        type=_reading(parse_bytes),
        metavar="B",
        help="such as 256MiB; repeatable",
    )
    bench("--simulate", action="store_true", help="take costs from the stream, and run no kernel")
    bench("--smooth", action="store_true", help="give each key the median cost of its kind")
    bench("--device", choices=("cpu", "cuda"), default="cpu", help="where live kernels run")
    bench("--scheduler", metavar="ADDRESS", help="simulate on this Dask cluster")
    bench("--list", action="store_true", help="describe the bundled streams")
    advise("streams", nargs="+", metavar="STREAM", help=_STREAM)
    advise(
        "--price",
        type=_reading(_price),
        default=advice.DEFAULT_PRICE,
        metavar="PERCENT",
        help="the share of kernel time that 256 entries must save (default: 1)",
    )
    for add in (bench, advise):
        add("--limit", type=_reading(_count), metavar="N", help="read only the first N lookups")
        add("--report", type=Path, metavar="FILE.html", help="also write a page with plots")
    for add in (bench, advise, info):
        add("--json", action="store_true", help="print JSON")
    record("-o", "--output", type=Path, required=True, metavar="FILE", help="such as run.jsonl.gz")
    record("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="run without a shell")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments, unknown = _parser().parse_known_args(argv)
    # argparse takes positional arguments only in one run, but streams may follow a flag.
    if any(word.startswith("-") and word != "-" for word in unknown) or (
        unknown and "streams" not in arguments
    ):
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if unknown:
        arguments.streams += unknown
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, ConfigError, LibraryError, UnsupportedError, OSError) as error:
        commands.say(f"primitive-cache: error: {' '.join(str(error).split(chr(10)))}")
        return 2
    except KeyboardInterrupt:
        return 130
    return status
