"""Write small logs, and run the command line."""

import json
import subprocess
import sys

from primitive_cache.bench.cli import main

PREFIX = "onednn_verbose,v1,primitive,"


def identity(size):
    return f"cpu,reorder,jit:uni,undef,src:f32::blocked:a::f0 dst:f32::blocked:a::f0,attr-scratchpad:user,,{size}"


def log(sizes, kernel_ms=2.5):
    lines, seen = [], set()
    for size in sizes:
        outcome = f"hit,{identity(size)},0.002" if size in seen else f"miss,{identity(size)},0.25"
        lines += [
            f"{PREFIX}create:cache_{outcome}\n",
            f"{PREFIX}exec,{identity(size)},{kernel_ms}\n",
        ]
        seen.add(size)
    return "".join(lines)


def as_json(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


COMMAND = sys.executable, "-m", "primitive_cache"


def command(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, timeout=200, **options)
