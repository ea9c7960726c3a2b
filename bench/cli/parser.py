"""The command line's arguments, and how its errors end."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from primitive_cache.bench import text
from primitive_cache.bench.cli import advise, bench, info, record, tune
from primitive_cache.bench.cli.output import say
from primitive_cache.envconfig import warn_of_unknown_variables
from primitive_cache.errors import (
    ConfigError,
    InputError,
    LibraryError,
    PolicyError,
    UnsupportedError,
)

# Each has `add_arguments` and `run`, and its docstring is its help.
_COMMANDS = {"bench": bench, "advise": advise, "record": record, "tune": tune, "info": info}
_EXPECTED = (
    InputError,
    ConfigError,
    LibraryError,
    PolicyError,
    UnsupportedError,
    OSError,
    MemoryError,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(text.printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="primitive-cache",
        description="Measure and size caches of oneDNN primitives.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=metadata.version("primitive-cache"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    for name, module in _COMMANDS.items():
        sub = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        sub.set_defaults(run=module.run, parser=sub)
        module.add_arguments(sub.add_argument)
    return parser


def _open_closed_streams() -> None:
    """Put the null device on any closed standard stream, whose number a file would else get."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w", closefd=False)  # noqa: SIM115


def main(argv: Sequence[str] | None = None) -> int:
    _open_closed_streams()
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
    warn_of_unknown_variables()
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _EXPECTED as error:
        say(f"primitive-cache: error: {' '.join(str(error).split(chr(10)))}")
        return 2
    except KeyboardInterrupt:
        return 130
    return status
