"""Run any oneDNN program, or one of ours, and record its lookups and memory."""

from __future__ import annotations

import argparse
import shlex
from argparse import Namespace
from pathlib import Path

from primitive_cache.bench.cli.arguments import AddArgument
from primitive_cache.bench.cli.output import say
from primitive_cache.bench.streams.capture import capture
from primitive_cache.errors import InputError


def add_arguments(add: AddArgument) -> None:
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="such as run.jsonl.gz")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="run without a shell")


def run(a: Namespace) -> int:
    command = a.command[1:] if a.command[:1] == ["--"] else a.command
    if not command:
        raise InputError(
            "name a command, as in: primitive-cache record -o run.jsonl.gz -- python app.py"
        )
    status, lookups = capture(command, a.output)
    if lookups:
        path = shlex.quote(str(a.output))
        say(f"Recorded {lookups:,} lookups. Next: primitive-cache advise {path}")
    else:
        say(
            "warning: no lookups: the command ran nothing on oneDNN, or redirects its output. "
            "Any earlier recording was left as it was"
        )
    return status
