import contextlib
import subprocess
import sys
import time

import psutil
import pytest

PRELUDE = """
import os, sys, time
from primitive_cache.bench.replay import live
from primitive_cache.bench.results import Setup
from primitive_cache.bench.simulation import sweep
from primitive_cache.bench.streams import catalog
from primitive_cache.policies.lru import LeastRecentlyUsed

class Stuck(LeastRecentlyUsed):
    def on_resize(self, size):
        print("working", file=sys.__stdout__, flush=True)
        time.sleep(200)

if __name__ == "__main__":
    stream, setups = catalog.load("loop", 10), [Setup(Stuck(), 4)]
    sweep._WORTH_PROCESSES, os.sched_getaffinity = 1, lambda pid: {0, 1}
"""


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@contextlib.contextmanager
def working(tmp_path, call):
    """Yield a program whose worker is busy, and its children."""
    (script := tmp_path / "program.py").write_text(f"{PRELUDE}    {call}\n")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], **pipes, text=True) as parent:
        assert parent.stdout.readline() == "working\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        try:
            yield parent, children
        finally:
            for child in filter(is_alive, children):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()


@pytest.mark.parametrize(
    "call", ["sweep.run([stream], setups)", "live.run(stream, setups, 'idle', id)"]
)
def test_a_busy_worker_ends_when_its_parent_is_killed(tmp_path, call):
    with working(tmp_path, call) as (parent, children):
        parent.kill()
        deadline = time.monotonic() + 30
        while any(map(is_alive, children)) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert children and not any(map(is_alive, children))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("sweep.run([stream], setups)", "a worker was killed"),
        ("live.run(stream, setups, 'idle', id)", "ended with status -9"),
    ],
)
def test_a_killed_worker_is_an_error_with_a_message(tmp_path, call, message):
    with working(tmp_path, call) as (parent, children):
        for child in children:
            if child.ppid() != parent.pid:  # The fork server's children are the workers.
                child.kill()
        last = parent.communicate(timeout=60)[1].splitlines()[-1]
        assert "InputError" in last and message in last
