"""Run any oneDNN program, or one of ours, and record its lookups and memory."""

from __future__ import annotations

import shlex
from argparse import Namespace
from pathlib import Path

from primitive_cache.bench.cli import arguments
from primitive_cache.bench.cli.arguments import AddArgument
from primitive_cache.bench.cli.output import say
from primitive_cache.bench.frameworks import FRAMEWORKS
from primitive_cache.bench.streams.capture import capture
from primitive_cache.bench.streams.readers import verbose


def add_arguments(add: AddArgument) -> None:
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="such as run.jsonl.gz")
    arguments.add_framework(add, "needed for openvino; any other is recognized")
    arguments.add_command(add)


def run(a: Namespace) -> int:
    done = capture(arguments.command(a, "record -o run.jsonl.gz"), a.output, a.framework or "")
    if done.has_crashed and "openvino" in done.loaded and a.framework != "openvino":
        say(
            "warning: the command loaded OpenVINO, whose inference fails while oneDNN logs "
            "executions. Record it again with --framework openvino"
        )
        return done.status
    if done.has_crashed:
        say(f"warning: the command failed with status {done.status}")
    if done.processes > 1:
        say(f"warning: the lookups of {done.processes} processes are mixed in this recording")
    if done.has_left_a_process:
        say("warning: the command left a process running, which goes on without being recorded")
    known = FRAMEWORKS.get(done.framework, FRAMEWORKS["onednn"])
    if done.lookups:
        path, where = shlex.quote(str(a.output)), f"It uses {known.title}. " * bool(done.framework)
        say(f"Recorded {done.lookups:,} lookups. {where}Next: primitive-cache advise {path}")
    elif done.other_lines:
        say(f"warning: the log has no lookups of primitives. {verbose.silence(done.other_lines)}")
    else:
        cause = "the command ended too early" if done.status else known.silence
        say(
            f"warning: no lookups. The likely cause: {cause}. Or else the command "
            "redirects its output. Any earlier recording was left as it was"
        )
    return done.status
