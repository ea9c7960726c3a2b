import gzip
import json
import os
import re
import resource
import subprocess

import pytest

from primitive_cache.bench.cli import main
from primitive_cache.bench.results import Setup
from primitive_cache.bench.simulation import simulator
from primitive_cache.bench.streams import catalog
from primitive_cache.envconfig import child_environment
from support import ROOT, python
from support.logs import COMMAND, as_json, command, log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench nowhere.log", "no such file"),
        ("bench . --simulate", "Is a directory"),
        ("bench --size -2", "auto"),
        ("bench --policy best", "choose from"),
        ("bench --max-bytes lots", "256MiB"),
        ("bench --limit 0", "from 1 up"),
        ("bench --policy belady", "needs --simulate"),
        ("bench --scheduler tcp://127.0.0.1:1", "needs --simulate"),
        ("bench --simulat", "unrecognized"),
        ("advise loop --price nan", "percentage"),
        ("advise loop --report no/such/folder.html", "folder"),
        ("advise keys.csv --report keys.csv", "overwrite"),
        ("bench keys.csv", "Use --simulate"),
        ("bench keys.csv --model vgg", "choose from image"),
        ("bench loop --model text", "no table of shapes"),
        ("advise keys.csv --rows 5", "no table of shapes"),
        ("bench --columns a,b", "need a table"),
        ("record -o run", "name a command"),
        ("record -o no/such/run -- true", "No such file"),
    ],
)
def test_bad_input_exits_2_and_says_why(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys.csv").write_text("key\na\n")
    with pytest.raises(SystemExit) as ending:
        raise SystemExit(main(arguments.split()))
    out, err = capsys.readouterr()
    assert (ending.value.code, out) == (2, "") and message in err


def test_standard_input_may_be_compressed():
    done = command(
        "bench",
        "-",
        "--simulate",
        "--size",
        "1",
        "--policy",
        "LRU",
        "--json",
        input=gzip.compress(log([1, 1, 2, 1]).encode()),
    )
    rows = [
        (r["policy"], r["size"], r["max_bytes"], r["misses"], r["mode"])
        for r in json.loads(done.stdout)
    ]
    assert rows == [
        (*row, "simulated")
        for row in (
            ("off", 0, None, 4),
            ("lru", 1, None, 3),
            ("belady", 1, None, 3),
            ("unbounded", -1, None, 2),
        )
    ]


def test_the_table_ends_with_the_winner(capsys):
    assert (
        main(
            [
                "bench",
                "--simulate",
                "loop",
                "--policy",
                "lru",
                "--policy",
                "evict-one",
                "--limit",
                "9000",
            ]
        )
        == 0
    )
    assert "At size 256, evict-one wins" in capsys.readouterr().out.splitlines()[-1]


def test_the_default_run_shows_every_stream_and_ends_with_the_variables(capsys):
    assert main(["bench", "--limit", "700"]) == 0
    out, err = capsys.readouterr()
    lines = {
        line.split()[0]: line.split() for line in out.split("Simulated")[1].splitlines() if line
    }
    assert lines["stream"][-4:] == ["evict-one", "clear-all", "lru", "adaptive"]
    assert catalog.DESCRIPTIONS.keys() <= lines.keys()
    lru, best = simulate_loop("lru"), min(map(simulate_loop, lines["stream"][-4:]))
    assert lines["loop"][-2] == f"{lru / best:.2f}" != "1.00"
    assert re.search(
        r"\nexport PRIMITIVE_CACHE_POLICY=[a-z-]+\nexport PRIMITIVE_CACHE_SIZE=auto\n$", out
    )
    assert err == ""  # No progress bar, since this is no terminal.


def simulate_loop(policy):
    return simulator.run(catalog.load("loop", 700), Setup(policy, 256)).creation_seconds


def test_a_policy_entered_twice_runs_twice_at_the_same_prices(capsys):
    _, first, second, _ = as_json(
        capsys, *["bench", "zipf", "--limit", "99", "--policy", "lru", "--policy", "lru"]
    )
    assert first["pooled_creation_seconds"] == second["pooled_creation_seconds"] > 0
    assert first["creation_seconds"] != second["creation_seconds"]
    assert first["differences"][0]["seconds"] == -second["differences"][0]["seconds"]


def test_list(capsys):
    assert main(["bench", "--list"]) == 0
    lines = [line.removeprefix("--model ") for line in capsys.readouterr().out.splitlines()]
    models = ["image", "text", "speech", "decoder"]
    assert [line.split()[0] for line in lines] == [*catalog.DESCRIPTIONS, *models]


def test_info_shows_the_settings_and_touches_no_recording(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "run").write_text("precious")
    monkeypatch.setenv("PRIMITIVE_CACHE_RECORD", str(path))
    facts = as_json(capsys, "info")
    assert (facts["cache"]["size"], facts["cache"]["present_size"], path.read_text()) == (
        "auto",
        256,
        "precious",
    )
    assert facts["onednn"]["own_cache_capacity"] == 0 and facts["onednn"]["version"].startswith(
        "3."
    )
    monkeypatch.setenv("PRIMITIVE_CACHE_SIZE", "big")
    assert main(["info"]) == 2
    assert "PRIMITIVE_CACHE_SIZE='big'" in capsys.readouterr().err


def test_a_live_run_ignores_the_variables_that_name_files(tmp_path):
    recording = (ROOT / "tests/releases/e5c9e04/network.jsonl").read_text()
    (path := tmp_path / "run").write_text(recording)
    variables = {f"PRIMITIVE_CACHE_{name}": str(path) for name in ("WARM", "RECORD", "PROFILE")}
    done = command("bench", path, "--policy", "off", "--json", env=child_environment(**variables))
    assert [row["misses"] for row in json.loads(done.stdout)] == [15, 7]
    assert path.read_text() == recording


def test_a_report_does_not_overwrite_standard_input(tmp_path):
    (path := tmp_path / "keys").write_text("key\na\n")
    with path.open() as keys:
        done = command("advise", "-", "--report", path, stdin=keys)
    assert (done.returncode, path.read_text()) == (2, "key\na\n") and b"overwrite" in done.stderr


@pytest.mark.parametrize("closed", [(1,), (2,), (0, 1, 2)], ids=str)
def test_closed_streams_are_no_error_and_take_no_file(tmp_path, closed):
    (source := tmp_path / "log").write_text(log([8, 9]) + "the command's own\n")
    done = command(
        *("record", "-o", path := tmp_path / "run", "--", "cat", source),
        preexec_fn=lambda: [os.close(number) for number in closed],
    )
    assert done.returncode == 0 and b"Traceback" not in done.stderr
    assert b"Recorded" not in done.stdout and len(catalog.load(path)) == 2


def test_a_reader_that_has_left_ends_it_quietly():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([*COMMAND, "bench", "--list"], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


def test_on_windows_the_operators_say_so_and_suggest_no_install():
    done = python(
        """
        from types import SimpleNamespace
        from primitive_cache.backends.onednn.binding import discovery
        from primitive_cache.bench.cli import main
        discovery.sys = SimpleNamespace(platform="win32")
        assert main(["bench"]) == 2
        pc.relu(rand(3))
    """,
        status=1,
    )
    messages = [line for line in done.stderr.splitlines() if "rror: " in line]
    assert [("on Windows" in line, "install" in line) for line in messages] == [(True, False)] * 2


def test_a_report_that_cannot_be_written_leaves_the_earlier_one(tmp_path):
    (path := tmp_path / "report.html").write_text("earlier")
    done = command(
        *("advise", "loop", "--limit", "50", "--report", path),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert (done.returncode, path.read_text(), len(list(tmp_path.iterdir()))) == (2, "earlier", 1)


def test_a_tie_keeps_the_default_and_a_long_temporary_folder_is_no_obstacle(tmp_path):
    (folder := tmp_path / ("long" * 20)).mkdir()
    done = command("bench", "--limit", "1", env=child_environment(TMPDIR=str(folder)), text=True)
    assert (
        "a tie" in done.stdout and "tied live" in done.stdout and "POLICY=adaptive" in done.stdout
    )


@pytest.mark.parametrize(
    "mode", [["--simulate", "--report", "r.html"], []], ids=["simulated", "live"]
)
def test_what_a_users_policy_prints_stays_out_of_the_json(tmp_path, mode):
    (tmp_path / "mine.py").write_text(
        "from primitive_cache.policies.lru import LeastRecentlyUsed\n"
        "print('imported')\n"
        "class Mine(LeastRecentlyUsed):\n"
        "    def on_resize(self, size): print('resized')\n"
    )
    arguments = "bench", "loop", "--limit", "9", "--policy", "mine:Mine", "--json", *mode
    done = subprocess.run([*COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout)[0]["misses"] == 9
    assert "imported" in done.stderr and "resized" in done.stderr
    variables = {**os.environ, "PRIMITIVE_CACHE_POLICY": "mine:Mine"}
    info = subprocess.check_output([*COMMAND, "info", "--json"], cwd=tmp_path, env=variables)
    assert "Mine" in str(json.loads(info))
