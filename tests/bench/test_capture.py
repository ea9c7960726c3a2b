import json
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from primitive_cache.bench.streams import readers
from primitive_cache.bench.streams.capture import Splitter
from primitive_cache.envconfig import child_environment
from support.logs import COMMAND, command, log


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
    assert (stream.ids.tolist(), stream.source, stream.warnings) == ([0, 1, 0], "onednn", [])
    assert max(nbytes for _, nbytes in stream.rss) > 1 << 20


def test_ctrl_c_keeps_what_was_recorded(tmp_path):
    code = f"import time; print({log([8, 9])!r} + 'ready', flush=True); time.sleep(60)"
    arguments = "record", "-o", (path := tmp_path / "run.gz"), "--", sys.executable, "-c", code
    with subprocess.Popen(
        [*COMMAND, *arguments], stdout=subprocess.PIPE, start_new_session=True
    ) as recorder:
        assert recorder.stdout.readline() == b"ready\n"
        recorder.send_signal(signal.SIGINT)
        assert recorder.wait(30) == 130
    assert (len(readers.read(path)), readers.read(path).warnings) == (2, [])


def test_a_missing_command_leaves_the_earlier_recording(tmp_path):
    (path := tmp_path / "run").write_text("precious")
    done = command("record", "-o", path, "--", "no-such-command")
    assert (done.returncode, path.read_text()) == (
        2,
        "precious",
    ) and b"no-such-command" in done.stderr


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


def test_the_advice_holds_on_pytorch(tmp_path):
    pytest.importorskip("torch")
    program = (
        sys.executable,
        "-c",
        """if True:
        import random, torch
        model = torch.nn.Sequential(torch.nn.Conv1d(16, 32, 5), torch.nn.GELU(), torch.nn.Conv1d(32, 32, 3))
        rng = random.Random(0)
        with torch.inference_mode():
            for _ in range(600):
                model(torch.ones(2, 16, 200 + int(rng.expovariate(1 / 25))))
    """,
    )

    def advise(**variables):
        assert (
            command(
                "record", "-o", tmp_path / "run", "--", *program, env=child_environment(**variables)
            ).returncode
            == 0
        )
        return json.loads(command("advise", tmp_path / "run", "--json", "--price", "1000").stdout)[
            0
        ]

    first = advise()
    assert first["advised"]["misses"] > 1.1 * first["distinct"]  # The capacity binds.
    second = advise(**{first["variable"]: str(first["capacity"])})
    assert second["logged_misses"] == pytest.approx(first["advised"]["misses"], rel=0.05)
