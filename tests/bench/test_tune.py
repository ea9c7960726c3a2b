"""`tune`. What depends on time is tested on given figures, and the rest on real processes."""

import json
import os
import select
import signal
import subprocess
import sys

import psutil
import pytest

from primitive_cache.bench.cli import main
from primitive_cache.bench.tuning import candidates, running, verdict
from primitive_cache.bench.tuning.candidates import Candidate
from primitive_cache.bench.tuning.verdict import Noise, Trial
from support.logs import COMMAND, log


def choose(**figures):
    trials = [
        Trial(Candidate(name, {}), times, [mebibytes << 20 for mebibytes in peaks])
        for name, (times, peaks) in figures.items()
    ]
    return verdict.best(trials[0], trials, Noise.of(trials)).candidate.name


def test_the_leanest_wins_unless_it_is_slow():
    base, lean = ([10, 10], [900, 900]), ([10.8, 10.8], [400, 400])
    assert choose(base=base, lean=lean, leaner=([12, 12], [300, 300])) == "lean"
    assert choose(base=base, lean=lean, quick=([7, 7], [440, 440])) == "quick"
    assert choose(base=base, lean=lean, quick=([7, 7], [600, 600])) == "lean"


def test_noise_is_a_tie_and_the_command_stays_as_it_is():
    assert choose(base=([10, 12, 11], [900] * 3), other=([9, 11, 10], [890] * 3)) == "base"
    assert choose(base=([11] * 3, [900] * 3), other=([10] * 3, [890] * 3)) == "other"


def test_neither_one_fast_run_nor_a_few_pages_win():
    assert choose(base=([10], [900]), other=([7], [900])) == "base"
    assert choose(base=([1] * 3, [3] * 3), other=([1] * 3, [0] * 3)) == "base"


def test_an_instant_command_is_left_as_it_is(capsys):
    assert main(["tune", "--rounds", "1", "--", "true"]) == 0
    text = capsys.readouterr().out
    assert "no work on oneDNN" in text and "export" not in text


def test_allocators_add_to_what_is_set(monkeypatch):
    monkeypatch.setattr("ctypes.util.find_library", {"jemalloc": "libjemalloc.so.2"}.get)
    found = candidates.of_allocators({"LD_PRELOAD": "/a b.so", "GLIBC_TUNABLES": "x=1"})
    assert [c.exports for c in found] == [
        {"GLIBC_TUNABLES": "x=1:glibc.malloc.tcache_count=0"},
        {"LD_PRELOAD": "libjemalloc.so.2:/a b.so"},
    ]
    assert candidates.of_allocators(found[0].exports | found[1].exports) == []


def test_the_best_two_run_together_and_a_failure_is_dropped(monkeypatch, capsys):
    calls = []

    def run(command, exports, patience=None):
        calls.append(exports)
        saved = 300 * ("LRU_CACHE_CAPACITY" in exports) + 200 * ("GLIBC_TUNABLES" in exports)
        return running.Run(1.0, 900 - saved << 20, "it broke" * ("LD_PRELOAD" in exports), set())

    monkeypatch.setattr(running, "run", run)
    monkeypatch.setattr("ctypes.util.find_library", {"jemalloc": "libjemalloc.so.2"}.get)
    monkeypatch.setenv("GLIBC_TUNABLES", "a='$x'")
    assert main(["tune", "--", "true"]) == 0
    shown = capsys.readouterr()
    assert "400 MiB in place of 900 MiB, in the same time" in shown.out
    assert "Dropped jemalloc, because it broke" in shown.out
    assert sum("LD_PRELOAD" in exports for exports in calls) == 1
    assert len(calls) <= int(shown.err.split("at most ")[1].split()[0])
    script = shown.out[shown.out.index("    export") :] + "echo $LRU_CACHE_CAPACITY $GLIBC_TUNABLES"
    pasted = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout
    assert pasted == "16 a='$x':glibc.malloc.tcache_count=0\n"


def test_a_real_command_is_recorded_and_run_with_the_advised_capacity(tmp_path, capsys):
    (source := tmp_path / "log").write_text(log([*range(1, 101)] * 20))
    script = 'cat "$0"; [ "$ONEDNN_PRIMITIVE_CACHE_CAPACITY" != 16 ] || { echo no >&2; exit 3; }'
    assert main(["tune", "--rounds", "1", "--json", "--", "sh", "-c", script, str(source)]) == 0
    tried = {c["name"]: c for c in json.loads(capsys.readouterr().out)["candidates"]}
    assert tried["capacity 126, as advised"]["runs"] == 1
    assert tried["capacity 16"]["failure"] == "it ended with status 3: no"
    assert tried["TensorFlow without oneDNN"]["exports"] == {"TF_ENABLE_ONEDNN_OPTS": "0"}


def test_the_peak_counts_every_process():
    code = "import os, time; os.fork(); os.fork(); x = b'x' * (50 << 20); time.sleep(2)"
    assert running.run([sys.executable, "-c", code], {}).peak > 200 << 20


def test_a_run_that_hangs_is_stopped():
    assert "was stopped" in running.run(["sleep", "100"], {}, patience=0.1).failure


def test_a_command_that_fails_as_it_is_runs_once(tmp_path, capsys):
    script = 'echo run >> "$0"; echo "no such model" >&2; exit 1'
    assert main(["tune", "--", "sh", "-c", script, str(tmp_path / "runs")]) == 2
    assert "no such model" in capsys.readouterr().err
    assert (tmp_path / "runs").read_text() == "run\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_prints_what_there_is_and_ends_the_command(tmp_path, number):
    script = '[ -z "$TF_ENABLE_ONEDNN_OPTS" ] || { echo $$ > "$0"; sleep 100; }'
    os.mkfifo(pipe := tmp_path / "pid")
    with subprocess.Popen(
        [*COMMAND, "tune", "--json", "--", "sh", "-c", script, pipe],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A runner may ignore it.
    ) as tuner:
        pid = int(pipe.read_text())
        tuner.send_signal(number)
        result = json.loads(tuner.stdout.read())
    assert (tuner.returncode, result["complete"], psutil.pid_exists(pid)) == (130, False, False)
    assert result["candidates"][0]["runs"] == 1 and result["best"]


def test_an_ignored_signal_stays_ignored(tmp_path):
    script = "kill -HUP $$ $PPID"
    done = subprocess.run(
        ["nohup", *COMMAND, "tune", "--rounds", "1", "--json", "--", "sh", "-c", script],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    result = json.loads(done.stdout)
    assert result["complete"] and not any(c["failure"] for c in result["candidates"])


@pytest.mark.parametrize("kill", [os.killpg, os.kill])
def test_killing_it_kills_the_command_and_its_children(tmp_path, kill):
    os.mkfifo(pipe := tmp_path / "pid")
    script = 'sleep 100 & echo $! > "$0"; wait'
    with subprocess.Popen(
        [*COMMAND, "tune", "--", "sh", "-c", script, pipe], start_new_session=True
    ) as tuner:
        ended = os.pidfd_open(int(pipe.read_text()))
        kill(tuner.pid, signal.SIGKILL)
    assert select.select([ended], [], [], 30)[0]
    os.close(ended)
