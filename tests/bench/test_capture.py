import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import primitive_cache as pc
from primitive_cache.bench.cli import main
from primitive_cache.bench.streams import readers
from primitive_cache.bench.streams.splitter import Splitter
from primitive_cache.envconfig import child_environment
from support import ROOT
from support.logs import COMMAND, as_json, command, log


@given(
    st.lists(st.sampled_from([b"hello", b"\n", b"\xff\r", b"one", b"d", None])), st.integers(1, 200)
)
def test_output_and_log_are_parted_however_they_arrive(pieces, step):
    line = log([8]).encode()
    data, splitter = b"".join(line if piece is None else piece for piece in pieces), Splitter()
    parts = [splitter.feed(data[at : at + step]) for at in range(0, len(data), step)]
    assert b"".join(output for output, _ in parts) + splitter.release() == b"".join(
        filter(None, pieces)
    )
    assert b"".join(logged for _, logged in parts) == line * pieces.count(None)


def test_output_arguments_and_status_pass_through(tmp_path):
    code = f"import sys, time; print(sys.argv[1], end={log([8, 9, 8])!r}); print(input(), file=sys.stderr); time.sleep(0.3); print('no', end=''); sys.exit(3)"
    done = command(
        "record",
        "-o",
        path := tmp_path / "run.gz",
        "--",
        sys.executable,
        "-c",
        code,
        "$HOME; *",
        input=b"typed\n",
    )
    assert (done.returncode, done.stdout) == (3, b"$HOME; *no") and done.stderr.startswith(
        b"typed\n"
    )
    stream = readers.read(path)
    assert (stream.ids.tolist(), stream.source) == ([0, 1, 0], "onednn")
    assert len(stream.warnings) == 1 and "failed with status 3" in stream.warnings[0]
    assert max(nbytes for _, nbytes in stream.rss) > 1 << 20


def test_ctrl_c_keeps_what_was_recorded(tmp_path):
    code = f"import time; print({log([8, 9])!r} + 'ready', flush=True); time.sleep(60)"
    arguments = "record", "-o", (path := tmp_path / "run.gz"), "--", sys.executable, "-c", code
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A runner may ignore it.
    ) as recorder:
        assert recorder.stdout.readline() == b"ready\n"
        recorder.send_signal(signal.SIGINT)
        assert recorder.wait(30) == 130
    assert (len(readers.read(path)), readers.read(path).warnings) == (2, [])


@pytest.mark.parametrize("setup", ["pass", "pc.set_default(pc.PrimitiveCache(size=4))"])
def test_one_of_ours_is_recorded_with_its_hits(tmp_path, setup):
    code = f"import numpy, primitive_cache as pc; {setup}; [pc.relu(numpy.ones(n, 'f4')) for n in (1, 2, 1, 1)]"
    assert (
        command("record", "-o", path := tmp_path / "run", "--", sys.executable, "-c", code).stdout
        == b""
    )
    stream = readers.read(path)
    assert (stream.missed.tolist(), stream.source) == (
        [True, True, False, False],
        "primitive-cache",
    )


def record(path, *words):
    return main(["record", "-o", str(path), "--", *map(str, words)])


def ours(code):
    return sys.executable, "-c", f"import os, sys, time, numpy as np, primitive_cache as pc\n{code}"


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("no-such-command", 2, "no-such-command: no such command"),
        ("./without-shebang", 2, "without-shebang"),
        ("false", 1, "left as it was"),
    ],
)
def test_a_command_that_makes_no_lookup_leaves_the_earlier_file(
    tmp_path, monkeypatch, capfd, program, status, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "without-shebang").write_text("echo\n")
    (tmp_path / "without-shebang").chmod(0o755)
    (path := tmp_path / "run").write_text("precious")
    assert (record(path, program), path.read_text()) == (status, "precious")
    assert message in capfd.readouterr().err


@pytest.mark.parametrize("form", ["{}", "--input={}"])
def test_the_commands_own_input_is_not_overwritten(tmp_path, capfd, form):
    (path := tmp_path / "app.log").write_text(log([8, 9]))
    assert (record(path, "cat", form.format(path)), path.read_text()) == (2, log([8, 9]))
    assert "would overwrite" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["run1", "run{pid}"])
def test_a_late_warm_start_still_finds_the_recording_that_is_being_replaced(
    tmp_path, monkeypatch, name
):
    (path := tmp_path / "run1").write_text(
        (ROOT / "tests/releases/e5c9e04/network.jsonl").read_text()
    )
    monkeypatch.setenv("PRIMITIVE_CACHE_WARM", str(tmp_path / name))
    code = f"""
print({log([8])!r}, flush=True)
while "reorder" not in open(sys.argv[1]).read():
    time.sleep(0.01)
sys.exit(pc.stats().entries)"""
    assert record(path, *ours(code), path) == 7


def test_a_process_that_takes_anothers_id_loses_nothing(tmp_path):
    second = ours("[pc.tanh(np.ones(n, 'f4')) for n in range(1, 10)]")
    first = f"""
pc.relu(np.ones(1, 'f4'))
while "relu\\\\" not in open({str(path := tmp_path / "run")!r}).read():
    time.sleep(0.01)
os.execv(sys.executable, {second!r})"""
    assert record(path, *ours(first)) == 0
    assert readers.read(path).distinct == 10


def test_the_files_of_processes_that_ended_are_closed(tmp_path):
    code = f"""
import contextlib, psutil
pc.stats()
for n in range(5):
    if not os.fork():
        pc.cached()(int)(n)
        sys.exit()
    os.wait()
deadline, parent = time.monotonic() + 30, f"/proc/{{os.getppid()}}/fd"
def held():
    count = 0
    for name in os.listdir(parent):
        with contextlib.suppress(FileNotFoundError):  # It was closed meanwhile.
            count += ".jsonl" in os.readlink(f"{{parent}}/{{name}}")
    return count
while open({str(path := tmp_path / "run")!r}).read().count("lookups") < 5 or held() > 1:
    assert time.monotonic() < deadline
    time.sleep(0.01)"""
    done = command("record", "-o", path, "--", *ours(code))
    assert done.returncode == 0, done.stderr.decode()
    assert len(readers.read(path)) == 5


def test_kill_9_of_the_whole_group_keeps_the_hits(tmp_path):
    program = ours("for _ in range(1000): pc.relu(np.ones(3, 'f4'))\ntime.sleep(100)")
    with subprocess.Popen(
        [*COMMAND, "record", "-o", path := tmp_path / "run.gz", "--", *program],
        start_new_session=True,
        env=child_environment(TMPDIR=str(tmp_path), OMP_NUM_THREADS="1"),
    ) as recorder:
        count, deadline = 0, time.monotonic() + 60
        while count < 1000 and time.monotonic() < deadline:
            time.sleep(0.05)
            with contextlib.suppress(ValueError):
                count = len(readers.read(path))
        os.killpg(recorder.pid, signal.SIGKILL)
    stream = readers.read(path)
    assert (len(stream), stream.missed.sum()) == (1000, 1) and "cut short" in stream.warnings[0]


def test_a_full_disk_is_found_before_the_command_starts(tmp_path, capfd):
    assert record("/dev/full", "touch", tmp_path / "started") == 2
    assert "No space left" in capfd.readouterr().err and not (tmp_path / "started").exists()


def test_a_failed_write_is_an_error_once_the_command_has_ended(tmp_path):
    (source := tmp_path / "log").write_text(log(range(1, 200)) + "done")
    done = command(
        *("record", "-o", tmp_path / "run", "--", "cat", source),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert (done.returncode, done.stdout) == (2, b"done") and b"Recorded" not in done.stderr
    assert b"a write failed (File too large). The command ended with status 0" in done.stderr


@pytest.mark.parametrize("limit", [0, 2000])
def test_a_failed_write_in_the_command_is_an_error_too(tmp_path, capfd, limit):
    code = f"""
import resource
sys.stderr = None
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
[pc.cached()(int)(n) for n in range(1000)]"""
    assert record(tmp_path / "run", *ours(code)) == 2
    assert "the recording is incomplete" in capfd.readouterr().err


def test_the_command_is_awaited_when_its_output_cannot_be_passed_on(tmp_path):
    program = "sh", "-c", 'echo hello; exec 2>&-; sleep 0.5; touch "$0"', tmp_path / "ended"
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run(
            [*COMMAND, "record", "-o", tmp_path / "run", "--", *program],
            stdout=full,
            stderr=subprocess.PIPE,
        )
    assert done.returncode == 2 and b"No space left" in done.stderr
    assert (tmp_path / "ended").exists()


def loading(tmp_path, library, code):
    """Return a program that has a file of this name in its memory map."""
    (tmp_path / library).write_text("x")
    load = f"file = open({str(tmp_path / library)!r}); m = mmap.mmap(file.fileno(), 0, prot=1)"
    return sys.executable, "-c", f"import mmap, os, sys, time; {load}\ntime.sleep(0.5)\n{code}"


def test_the_framework_is_noted_and_its_hits_are_kept(tmp_path):
    text = re.sub(".*cache_hit.*\n", "", log([8, 9, 8, 8]))
    program = loading(tmp_path, "libtensorflow_framework.so.2", f"print({text!r})")
    assert record(path := tmp_path / "run", *program) == 0
    stream = readers.read(path)
    assert (stream.framework, stream.ids.tolist()) == ("tensorflow", [0, 1, 0, 0])


def test_silence_gets_its_likely_cause(tmp_path, capfd):
    assert record(tmp_path / "run", *loading(tmp_path, "libtensorflow_framework.so.2", "")) == 0
    assert "TF_ENABLE_ONEDNN_OPTS=1" in capfd.readouterr().err


def test_openvino_needs_its_name_and_is_never_run_again_unasked(tmp_path, capfd):
    code = f"""
print("started")
if os.environ["ONEDNN_VERBOSE"] != "profile_create":
    sys.exit(1)
print({log([8])!r})"""
    program, path = loading(tmp_path, "libopenvino.so.2651", code), tmp_path / "run"
    assert record(path, *program) == 1
    shown = capfd.readouterr()
    assert shown.out == "started\n" and "--framework openvino" in shown.err
    assert main(["record", "-o", str(path), "--framework", "openvino", "--", *program]) == 0
    assert readers.read(path).framework == "openvino"


def test_workers_that_share_the_pipe_get_a_warning(tmp_path, capfd):
    (source := tmp_path / "log").write_text("onednn_verbose,v1,info,oneDNN v3.12.0\n" + log([8]))
    assert record(path := tmp_path / "run", "cat", source, source, source) == 0
    assert "3 processes" in capfd.readouterr().err
    assert "3 processes" in readers.read(path).warnings[0]


def test_a_frameworks_lookups_stand_beside_ours(tmp_path, capfd):
    code = f"print({log([8, 9, 8])!r}, flush=True); pc.relu(np.ones(3, 'f4'))"
    assert record(path := tmp_path / "run", *ours(code)) == 0
    own, theirs = readers.read_all(path)
    assert (own.source, len(own), theirs.ids.tolist()) == ("primitive-cache", 1, [0, 1, 0])
    assert pc.warm(path) == 1
    capfd.readouterr()
    advices = as_json(capfd, "advise", path, "loop")
    assert [advice["lookups"] for advice in advices][::2] == [1, 3]


def test_the_advice_holds_on_pytorch(tmp_path):
    pytest.importorskip("torch")
    code = """if True:
        import random, torch
        from torch import nn
        model = nn.Sequential(nn.Conv1d(16, 32, 5), nn.GELU(), nn.ConvTranspose1d(32, 32, 4, 2))
        rng = random.Random(0)
        with torch.inference_mode():
            for _ in range(600):
                model(torch.ones(2, 16, 200 + int(rng.expovariate(1 / 25))))
    """

    def advise(**variables):
        words = "record", "-o", tmp_path / "run", "--", sys.executable, "-c", code
        assert command(*words, env=child_environment(**variables)).returncode == 0
        advised = command("advise", tmp_path / "run", "--json", "--price", "1000")
        return json.loads(advised.stdout)[0]

    first = advise()
    assert first["framework"] == "pytorch" and len(first["exports"]) == 2
    assert first["advised"]["misses"] > 1.1 * first["distinct"]  # The capacity binds.
    second = advise(**first["exports"])
    assert second["logged_misses"] == pytest.approx(first["advised"]["misses"], rel=0.05)


@pytest.mark.parametrize("ending", ["exit", "kill -9 $PPID"])
def test_a_worker_outlives_it_with_its_output(tmp_path, ending):
    os.mkfifo(gate := tmp_path / "gate")
    script = f'printf %s "$1"; (read go < "$0"; printf %s "$1"; echo working) & sleep 0.5; {ending}'
    words = "record", "-o", tmp_path / "run", "--", "sh", "-c", script, gate, log([8])
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE) as recorder:
        recorder.wait()
        gate.write_text("go\n")
        assert recorder.stdout.read() == b"working\n"
    assert len(readers.read(tmp_path / "run")) == 1


def test_an_ignored_signal_is_not_taken_for_a_request_to_stop(tmp_path):
    script = 'kill -HUP $$ $PPID; printf %s "$0"; sleep 0.3; exit 3'
    words = "record", "-o", tmp_path / "run", "--", "sh", "-c", script, log([8])
    done = subprocess.run(
        ["nohup", *COMMAND, *words], stdin=subprocess.DEVNULL, capture_output=True
    )
    assert done.returncode == 3 and b"failed with status 3" in done.stderr
