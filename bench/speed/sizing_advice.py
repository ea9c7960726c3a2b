"""Whether `advise` and `tune` hold on the real frameworks, each in an environment of its own."""

from __future__ import annotations

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from primitive_cache.bench.advice.settings import PADDLE_METHOD
from primitive_cache.bench.speed import programs
from primitive_cache.bench.speed.requests import Sizes
from primitive_cache.bench.speed.timing import show
from primitive_cache.bench.text import mebibytes, seconds
from primitive_cache.bench.tuning import running
from primitive_cache.envconfig import child_environment

_REQUESTS, _ROUNDS = 400, 3
_MOST_BYTES = 16 << 30
_PACKAGES = {
    "tensorflow": ["tensorflow-cpu"],
    "openvino": ["--no-deps", "openvino", "numpy"],  # That leaves its telemetry out.
    "paddle": ["paddlepaddle", "setuptools"],
    "mxnet": ["mxnet==1.9.1", "numpy<1.24"],
}
# MXNet keeps each size's buffers, and would take over 24 GiB at the full lengths.
_SHORTENING = {"mxnet": 32}
_HEADER = "", "setting", "time", "peak RSS", "time over as it is", "growth removed"


def _python(framework: str) -> str:
    """Installs take long, so they are kept."""
    if framework == "pytorch":
        return sys.executable
    folder = Path(tempfile.gettempdir(), "primitive-cache-frameworks", framework)
    if not (done := folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "-q", "install", *_PACKAGES[framework]], check=True)
        done.touch()
    return str(folder / "bin/python")


def _ours(*words: str, **variables: str) -> str:
    command, environment = [sys.executable, "-m", "primitive_cache"], child_environment(**variables)
    done = subprocess.run(
        [*command, *words], env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise OSError(f"{words[0]} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def _advice(framework: str, command: list[str], **variables: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path, named = f"{folder}/run.jsonl", ["--framework", framework] * (framework == "openvino")
        _ours("record", "-o", path, *named, "--", *command, **variables)
        return json.loads(_ours("advise", path, "--json"))[0]


def _check(name: str, lengths: Sequence[int]) -> None:
    framework = name.partition("-")[0]
    command = [_python(framework), "-P", programs.__file__, name]
    command += [str(length // _SHORTENING.get(framework, 1)) for length in lengths]
    advice = _advice(framework, command)
    advised = advice["exports"] or {advice["variable"]: str(advice["capacity"])}
    if shapes := advice["input_shapes"]:
        advised |= {PADDLE_METHOD: str(shapes)}
    if framework == "pytorch":
        counted = _advice(framework, command, **advised)["logged_misses"]
        print(f"Predicted misses: {advice['advised']['misses']:,}. oneDNN's count: {counted:,}.")
    tuned = json.loads(_ours("tune", "--json", "--", *command))
    # The choices run again, since the luck that made one the best would flatter it.
    setups = {"as it is": {}, "advise": advised, "tune": tuned["exports"]}
    rounds = [[running.run(command, s, 600) for s in setups.values()] for _ in range(_ROUNDS)]
    if failure := next(filter(None, (run.failure for runs in rounds for run in runs)), ""):
        raise OSError(f"{name}: {failure}")
    times, peaks = (
        [median(run[at] for run in runs) for runs in zip(*rounds, strict=True)] for at in (0, 1)
    )
    measured = [c for c in tuned["candidates"] if c["peak_rss_bytes"] and not c["failure"]]
    least = min([*(c["peak_rss_bytes"] for c in measured), *peaks])
    rows = []
    for (who, exports), time, peak in zip(setups.items(), times, peaks, strict=True):
        setting = " ".join(f"{variable}={value}" for variable, value in exports.items())
        shares = f"{time / times[0]:.2f}", f"{(peaks[0] - peak) / max(peaks[0] - least, 1):.0%}"
        rows.append((who, setting, seconds(time), mebibytes(peak), *shares))
    rows += [
        ("tried", c["name"], seconds(c["seconds"]), mebibytes(c["peak_rss_bytes"]), "", "")
        for c in measured
    ]
    show(
        f"{name}: {len(lengths)} recordings. The growth is that over the leanest tried",
        _HEADER,
        rows,
    )
    for dropped in (c for c in tuned["candidates"] if c["failure"]):
        print(f"Dropped {dropped['name']}, because {dropped['failure']}")


def check(sizes: Sizes, names: Sequence[str], count: int | None) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    for name in names or programs.PROGRAMS:
        _check(name, sizes["samples_16khz"][: count or _REQUESTS])
