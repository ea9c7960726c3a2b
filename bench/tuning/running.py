"""Run a command once, without its output, and measure it."""

from __future__ import annotations

import os
import signal
import stat
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

from primitive_cache.bench.processes import TICK_SECONDS, Tree, successor
from primitive_cache.envconfig import child_environment

_TAIL = 4096


class Run(NamedTuple):
    seconds: float
    peak: int
    #: Empty if it succeeded.
    failure: str
    loaded: set[str]


def is_input_piped() -> bool:
    return stat.S_ISFIFO(os.fstat(0).st_mode)


def _input() -> int:
    """A file on standard input can be read again. Nothing else could serve every run alike."""
    if not stat.S_ISREG(os.fstat(0).st_mode):
        return subprocess.DEVNULL
    os.lseek(0, 0, os.SEEK_SET)
    return 0


def run(command: Sequence[str], exports: dict[str, str], patience: float | None = None) -> Run:
    """Stop it after `patience` seconds. Without any, also look for the frameworks that it loads."""
    # The command has a session of its own, which a kill of our process group would not reach.
    killer = successor('[ "$said" ] && kill -s KILL -- "-$said"', stdout=subprocess.DEVNULL)
    with killer, tempfile.TemporaryFile() as errors:
        assert killer.stdin is not None
        pipe = killer.stdin.fileno()
        start, ends = perf_counter(), []
        child = subprocess.Popen(
            command,
            stdin=_input(),
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=child_environment(**exports),
            start_new_session=True,
            preexec_fn=lambda: os.write(pipe, b"%d\n" % os.getpid()),  # We may be killed at once.
        )
        try:
            tree = Tree(child.pid)
            waiter = threading.Thread(target=lambda: ends.append((child.wait(), perf_counter())))
            waiter.start()
            pause = TICK_SECONDS / 16  # A short command needs samples too.
            while not ends and (patience is None or perf_counter() - start < patience):
                tree.sample(looks_for_frameworks=patience is None)
                waiter.join(pause := min(1.25 * pause, TICK_SECONDS))
            status, end = ends[0] if ends else (None, perf_counter())
        finally:
            with suppress(OSError):  # What it left behind would disturb the next run.
                os.killpg(child.pid, signal.SIGKILL)
            killer.kill()
            child.wait()
        errors.seek(max(errors.seek(0, os.SEEK_END) - _TAIL, 0))
        said = errors.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
    if status is None:
        failure = f"it was stopped after {end - start:.0f} s"
    elif status < 0:
        failure = f"it was killed: {signal.strsignal(-status)}"
    else:
        failure = (f"it ended with status {status}" + f": {said}" * bool(said)) * bool(status)
    return Run(end - start, tree.peak, failure, tree.loaded)
