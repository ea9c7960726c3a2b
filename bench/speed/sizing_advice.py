"""Whether `advise` holds on a real program: a PyTorch Conv1d stack over audio lengths."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from primitive_cache.bench import advice
from primitive_cache.bench.speed.requests import Sizes
from primitive_cache.bench.speed.timing import show
from primitive_cache.bench.streams import readers
from primitive_cache.bench.text import mebibytes, seconds
from primitive_cache.envconfig import child_environment

_REQUESTS, _ROUNDS = 400, 1
_PROGRAM = """
import sys, time, torch
from primitive_cache.bench.replay.live import peak_rss
width = int(sys.argv[1])
layers = [torch.nn.Conv1d(1, width, 10, 5)]
layers += [torch.nn.Conv1d(width, width, 3, 2) for _ in range(4)]
model = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.GELU())))
start = time.perf_counter()
with torch.inference_mode():
    for length in sys.argv[2:]:
        model(torch.ones(1, 1, int(length)))
print(time.perf_counter() - start, peak_rss())
"""


def check(sizes: Sizes, width: int) -> None:
    numbers = width, *sizes["samples_16khz"][:_REQUESTS]
    program = [sys.executable, "-c", _PROGRAM, *map(str, numbers)]

    def run(command: list[str], capacity: int, tunables: str = "") -> list[float]:
        environment = child_environment(
            ONEDNN_PRIMITIVE_CACHE_CAPACITY=str(capacity), GLIBC_TUNABLES=tunables
        )
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        return list(map(float, done.stdout.split()))

    def advise(capacity: int) -> advice.Advice:
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "run.jsonl"))
            run(
                [sys.executable, "-m", "primitive_cache", "record", "-o", path, "--", *program],
                capacity,
            )
            return advice.advise(readers.read(path))

    first = advise(advice.ONEDNN_DEFAULT)
    logged = advise(first.capacity).logged_misses
    print(f"Predicted misses: {first.advised.misses:,}. oneDNN's own count: {logged:,}.")
    setups = {
        "default": (advice.ONEDNN_DEFAULT, ""),
        "advised": (first.capacity, ""),
        "advised, with the tunable": (first.capacity, "glibc.malloc.tcache_count=0"),
        "no cache": (0, ""),
    }
    rounds = [[run(program, *setup) for setup in setups.values()] for _ in range(_ROUNDS)]
    rows = []
    for (name, setup), results in zip(setups.items(), zip(*rounds, strict=True), strict=True):
        spent, peak = map(median, zip(*results, strict=True))
        rows.append((name, str(setup[0]), seconds(spent), mebibytes(peak)))
    title = f"Five Conv1d layers of {width} channels, on {_REQUESTS} recordings"
    show(title, ("", "capacity", "time", "peak RSS"), rows)
