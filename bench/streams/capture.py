"""`primitive-cache record`: run a command, and turn its oneDNN log into a recording."""

from __future__ import annotations

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from primitive_cache.bench import frameworks
from primitive_cache.bench.processes import TICK_SECONDS, Tree, handling, successor
from primitive_cache.bench.streams import splitter
from primitive_cache.bench.streams.tape import Tape
from primitive_cache.envconfig import child_environment, file_settings
from primitive_cache.errors import InputError
from primitive_cache.recordings import warmup
from primitive_cache.recordings.jsonl import VERSION, is_header
from primitive_cache.recordings.textfile import blocks
from primitive_cache.recordings.writer import Writer

STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class Captured(NamedTuple):
    status: int
    lookups: int
    #: Whether the command failed, and was not merely told to stop.
    has_crashed: bool
    #: The framework that the lookups seem to come from, and all that were loaded.
    framework: str
    loaded: set[str]
    #: The most processes whose lookups were mixed.
    processes: int
    #: Whether a process that the command started still has its output.
    has_left_a_process: bool
    other_lines: Counter[str]


@contextmanager
def _forwarding_signals(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """Let the command decide how to end, and go on recording until it has. Yield the signals."""
    received = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
            if number == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return  # The terminal has sent Ctrl-C to the command as well.
        child.send_signal(number)

    with handling(STOPS, forward):
        yield received


@contextmanager
def _outliving(pipe: IO[bytes], output: int) -> Iterator[subprocess.Popen[bytes]]:
    """If the pipe has writers after the block or our death, another process reads it for them."""
    code = f"import {splitter.__name__} as s; s.pass_on()"
    words = sys.executable, "-P", "-c", code, str(pipe.fileno())
    reader = successor('exec "$@"', *words, stdout=output, pass_fds=[pipe.fileno()])
    assert reader.stdin is not None
    with reader.stdin:
        yield reader
    threading.Thread(target=reader.wait, daemon=True).start()


def _follow(child: subprocess.Popen[bytes], tree: Tree, tape: Tape, output: int) -> bool:
    """Pass output through and record until the command ends. Return whether it left a writer."""
    assert child.stdout is not None
    parts, pipe = splitter.Splitter(), child.stdout
    next_tick, ended_at = 0.0, None
    with _outliving(pipe, output) as reader:
        # A daemon that the command left behind may hold the pipe open for good.
        while ended_at is None or (not pipe.closed and time.monotonic() < ended_at + 1):
            if ended_at is None and child.poll() is not None:
                ended_at = time.monotonic()
            is_over, own = False, b""
            if not select.select([] if pipe.closed else [pipe], [], [], TICK_SECONDS)[0]:
                own = parts.release()
            elif data := pipe.read(1 << 20):
                own, log = parts.feed(data)
                if log and tape.is_silent:
                    tree.scan()
                tape.add_log(log.decode(errors="backslashreplace"), tree.loaded)
                if len(data) < 4096:  # Waking for every line would take a core from the command.
                    time.sleep(0.002)
            else:
                is_over, own = True, parts.release()
            try:
                splitter.write(output, own)
            except BrokenPipeError:
                is_over = True  # The command learns of it as it would have without us.
            if is_over:
                reader.kill()
                pipe.close()
            if time.monotonic() >= next_tick:
                tape.flush(tree.sample())
                next_tick = time.monotonic() + TICK_SECONDS
    return not pipe.closed


def is_file_at(name: str, path: Path) -> bool:
    try:
        return path.is_file() and path.samefile(Path(name).expanduser())
    except (OSError, RuntimeError):
        return False


def holds_recording(path: Path) -> bool:
    first = next(blocks(path, []), None) if path.is_file() else None
    return bool(first and is_header(first.text))


def _check(command: Sequence[str], path: Path) -> None:
    names = *command, *(word.partition("=")[2] for word in command)
    is_named = any(is_file_at(name, path) for name in names)
    if is_named and next(blocks(path, []), None) and not holds_recording(path):
        raise InputError(f"-o {path}: that would overwrite a file that the command names")


def _environment(path: Path, folder: str, framework: str) -> dict[str, str]:
    # Level 2 means creation and execution in every version. The names for it came with 3.2.
    changes = dict.fromkeys(("ONEDNN_VERBOSE", "DNNL_VERBOSE", "MKLDNN_VERBOSE"), "2")
    if framework == "openvino":  # Timing an execution on its thread pool makes that fail.
        changes["ONEDNN_VERBOSE"] = "profile_create"
    changes["_PRIMITIVE_CACHE_SILENCED"] = "1"
    warm = warmup.matching(file_settings().warm or "")
    if any(is_file_at(str(file), path) for file in warm):  # It may be replaced before it is read.
        for number, file in enumerate(warm):
            shutil.copyfile(file, f"{folder}/warm{number}")
        changes["PRIMITIVE_CACHE_WARM"] = f"{folder}/warm{{pid}}"
    return child_environment(**changes, PRIMITIVE_CACHE_RECORD=f"{folder}/{{pid}}.jsonl")


def capture(
    command: Sequence[str], path: Path, framework: str = "", input: int = 0, output: int = 1
) -> Captured:
    """Run `command` without a shell. It reads the file `input`, and writes to `output`."""
    _check(command, path)
    with tempfile.TemporaryDirectory() as folder:
        environment, writer = _environment(path, folder, framework), Writer(path, version=VERSION)
        with closing(tape := Tape(writer, Path(folder), framework)):
            child = subprocess.Popen(
                command, bufsize=0, stdin=input or None, stdout=subprocess.PIPE, env=environment
            )
            with _forwarding_signals(child) as received, child:  # This waits, after an error too.
                has_left = _follow(child, tree := Tree(child.pid), tape, output)
            status = 128 - child.returncode if child.returncode < 0 else child.returncode
            if has_crashed := bool(status and not received and status - 128 not in STOPS):
                writer.note(crash=status)
    if tape.failure:
        raise InputError(
            f"{path}: the recording is incomplete, because a write failed ({tape.failure}). "
            f"The command ended with status {status}"
        )
    framework = tape.framework or frameworks.likeliest(tree.loaded)
    return Captured(
        status,
        tape.lookups,
        has_crashed,
        framework,
        tree.loaded,
        tape.processes,
        has_left,
        tape.other_lines,
    )
