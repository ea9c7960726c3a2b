"""`primitive-cache record`: run a command, and turn its oneDNN log into a recording."""

from __future__ import annotations

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from primitive_cache.bench.streams.readers import verbose
from primitive_cache.bench.streams.splitter import Splitter
from primitive_cache.envconfig import child_environment, file_settings
from primitive_cache.errors import InputError
from primitive_cache.recordings import warmup
from primitive_cache.recordings.jsonl import SOURCE, Batch, is_header
from primitive_cache.recordings.textfile import blocks
from primitive_cache.recordings.writer import Writer

_TICK_SECONDS = 0.1


def _tree_rss(pid: int) -> int | None:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total or None


@contextmanager
def _forwarding_signals(child: subprocess.Popen[bytes]) -> Iterator[None]:
    """Let the command decide how to end, and go on recording until it has."""

    def forward(number: int, frame: object) -> None:
        with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
            if number == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                return  # The terminal has sent Ctrl-C to the command as well.
        child.send_signal(number)

    previous = {
        n: signal.signal(n, forward) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _show(data: bytes) -> None:
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]


class _Part:
    """What one process of the command records.

    It is taken out of its folder, since a later process with the same id would write over it.
    """

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")
        path.unlink()
        self.names: dict[int, str] = {}

    def new_batches(self) -> Iterator[Batch]:
        """Yield those that were added. Close the file if no more can come."""
        import fcntl

        is_over = False
        if self.file.tell():  # So the writer has its lock, until it ends in whatever way.
            with suppress(OSError):
                fcntl.flock(self.file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_over = True
        while (line := self.file.readline()).endswith(b"\n"):
            yield Batch.model_validate_json(line)
        self.file.seek(-len(line), os.SEEK_CUR)
        if is_over:
            self.file.close()


class _Recording:
    """Takes its lookups from oneDNN's log, until a process of the command records its own caches.

    Those recordings then replace the log, since oneDNN never sees their hits. They are copied as
    they grow, so that a kill costs only their last moment.
    """

    def __init__(self, writer: Writer, folder: Path) -> None:
        self.lookups = 0
        self.failure = ""
        self._writer = writer
        self._folder = folder
        self._parts: list[_Part] = []
        self._is_own = False

    def add_log(self, text: str) -> None:
        if self._is_own or not text:
            return
        if not self.lookups:
            self._writer.source(verbose.marker(text))
        for _, operation, identity, milliseconds in verbose.events(text):
            seconds = float(milliseconds) / 1e3
            if operation == "exec":
                self._writer.kernel(identity, seconds)
            else:
                self._writer.lookup(identity, None if operation == "create:cache_hit" else seconds)
                self.lookups += 1

    def flush(self, rss: int | None) -> None:
        self._parts += map(_Part, sorted(self._folder.glob("*.jsonl")))
        for part in self._parts:
            for batch in part.new_batches():
                self._copy(batch, part.names)
        self._parts = [part for part in self._parts if not part.file.closed]
        self._writer.flush(None if self._is_own else rss)

    def close(self) -> None:
        self.flush(None)
        self._writer.close()
        if error := self._writer.failure:
            self.failure = error.strerror or str(error)
        elif not all(part.file.tell() for part in self._parts):
            self.failure = f"a process could write nothing to {self._folder}"
        for part in self._parts:
            part.file.close()

    def _copy(self, batch: Batch, names: dict[int, str]) -> None:
        writer = self._writer
        names.update(batch.keys)
        if batch.failure:
            self.failure = f"{batch.failure}, in {self._folder}"
        if batch.lookups and not self._is_own:
            self._is_own, self.lookups = True, 0
            writer.start_over()
            writer.source(SOURCE)
        if self._is_own:
            misses = {position: (seconds, nbytes) for position, seconds, nbytes in batch.misses}
            for position, number in enumerate(batch.lookups):
                writer.lookup(names[number], *misses.get(position, (None, None)))
            for number, seconds in batch.kernels:
                writer.kernel(names[number], seconds)
            writer.flush(batch.rss)
            self.lookups += len(batch.lookups)


def _follow(child: subprocess.Popen[bytes], recording: _Recording) -> None:
    """Pass output through and record until the command ends."""
    assert child.stdout is not None
    splitter, pipe = Splitter(), child.stdout
    next_tick, ended_at = 0.0, None
    # A daemon that the command left behind may hold the pipe open for good.
    while ended_at is None or (not pipe.closed and time.monotonic() < ended_at + 1):
        if ended_at is None and child.poll() is not None:
            ended_at = time.monotonic()
        output = b""
        if not select.select([] if pipe.closed else [pipe], [], [], _TICK_SECONDS)[0]:
            output = splitter.release()
        elif data := pipe.read(1 << 20):
            output, log = splitter.feed(data)
            recording.add_log(log.decode(errors="backslashreplace"))
            if len(data) < 4096:  # Waking for every line would take a core from the command.
                time.sleep(0.002)
        else:
            output = splitter.release()
            pipe.close()
        try:
            _show(output)
        except BrokenPipeError:
            pipe.close()  # The command learns of it as it would have without us.
        if time.monotonic() >= next_tick:
            recording.flush(_tree_rss(child.pid))
            next_tick = time.monotonic() + _TICK_SECONDS
    pipe.close()


def is_file_at(name: str, path: Path) -> bool:
    try:
        return path.is_file() and path.samefile(Path(name).expanduser())
    except (OSError, RuntimeError):
        return False


def _check(command: Sequence[str], path: Path) -> None:
    if shutil.which(command[0]) is None:
        raise InputError(f"{command[0]}: no such command, or it is not executable")
    if any(is_file_at(word, path) or is_file_at(word.partition("=")[2], path) for word in command):
        first = next(blocks(path, []), None)
        if first and not is_header(first.text):
            raise InputError(f"-o {path}: that would overwrite a file that the command names")


def _environment(path: Path, folder: str) -> dict[str, str]:
    # Level 2 means creation and execution in every version. The names for it came with 3.2.
    changes = dict.fromkeys(("ONEDNN_VERBOSE", "DNNL_VERBOSE", "MKLDNN_VERBOSE"), "2")
    warm = warmup.matching(file_settings().warm or "")
    if any(is_file_at(str(file), path) for file in warm):  # It may be replaced before it is read.
        for number, file in enumerate(warm):
            shutil.copyfile(file, f"{folder}/warm{number}")
        changes["PRIMITIVE_CACHE_WARM"] = f"{folder}/warm{{pid}}"
    return child_environment(**changes, PRIMITIVE_CACHE_RECORD=f"{folder}/{{pid}}.jsonl")


def capture(command: Sequence[str], path: Path) -> tuple[int, int]:
    """Run `command` without a shell. Return its exit status and the number of lookups recorded."""
    _check(command, path)
    with tempfile.TemporaryDirectory() as folder:
        environment = _environment(path, folder)
        with closing(recording := _Recording(Writer(path), Path(folder))):
            child = subprocess.Popen(command, bufsize=0, stdout=subprocess.PIPE, env=environment)
            with _forwarding_signals(child), child:  # This waits for it, after an error too.
                _follow(child, recording)
    status = 128 - child.returncode if child.returncode < 0 else child.returncode
    if recording.failure:
        raise InputError(
            f"{path}: the recording is incomplete, because a write failed ({recording.failure}). "
            f"The command ended with status {status}"
        )
    return status, recording.lookups
