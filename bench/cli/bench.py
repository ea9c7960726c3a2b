"""Replay streams under each eviction policy, and say which won."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from primitive_cache.backends.cuda import backend as cuda
from primitive_cache.backends.onednn.binding import library
from primitive_cache.bench import advice, comparison, text
from primitive_cache.bench.cli import arguments, overview
from primitive_cache.bench.cli.arguments import AddArgument
from primitive_cache.bench.cli.output import (
    check_report,
    progress_bar,
    say,
    show,
    wrapped,
    write_report,
)
from primitive_cache.bench.replay import live
from primitive_cache.bench.report import ranking
from primitive_cache.bench.results import BELADY, REFERENCES, Setup
from primitive_cache.bench.simulation import sweep
from primitive_cache.bench.streams import catalog
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.envconfig import parse_bytes, parse_size
from primitive_cache.errors import InputError
from primitive_cache.policies import registry

# A whole bundled stream holds minutes of kernel time, so live runs take its start by default.
_LIVE_STREAM, _LIVE_LOOKUPS, _LIVE_SIZE = "vision-detect", 3000, 32
_LIVE_RSS = 110 << 20
_LIVE_POLICIES = "evict-one", "clear-all", "lru", "adaptive"
_SIMULATED_SIZE = 256


def _policy(name: str) -> str:
    with redirect_stdout(sys.stderr):  # A user's policy may print.
        return name.lower() if name.lower() in REFERENCES else registry.checked(name)


def add_arguments(add: AddArgument) -> None:
    repeat = {"action": "append", "default": []}
    add("streams", nargs="*", metavar="STREAM", help=arguments.STREAM_HELP)
    add(
        "--policy",
        **repeat,
        type=arguments.reading(_policy),
        metavar="P",
        help="a name that `info` lists, or module:Class; repeatable",
    )
    add(
        "--size",
        **repeat,
        type=arguments.reading(parse_size),
        metavar="N",
        help="entries, auto or -1; repeatable",
    )
    add(
        "--max-bytes",
        **repeat,
        type=arguments.reading(parse_bytes),
        metavar="B",
        help="such as 256MiB; repeatable",
    )
    add("--simulate", action="store_true", help="take costs from the stream, and run no kernel")
    add("--smooth", action="store_true", help="give each key the median cost of its kind")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where live kernels run")
    add("--scheduler", metavar="ADDRESS", help="simulate on this Dask cluster")
    add("--list", action="store_true", help="describe the bundled streams")
    arguments.add_stream_options(add)


def _load(a: Namespace, name: str) -> Stream:
    excerpt = a.limit is None and not a.simulate and name in catalog.DESCRIPTIONS
    stream = catalog.load(name, _LIVE_LOOKUPS if excerpt else a.limit)
    for warning in stream.warnings:
        say(f"warning: {name}: {warning}")
    return stream.smoothed() if a.smooth else stream


def _heading(a: Namespace, stream: Stream) -> str:
    about = f" ({catalog.DESCRIPTIONS[stream.name]})" if stream.name in catalog.DESCRIPTIONS else ""
    part = (
        "the first "
        if len(stream) == (a.limit or (about and not a.simulate and _LIVE_LOOKUPS))
        else ""
    )
    how = (
        "simulated, with costs from the stream" if a.simulate else f"live on the {a.device.upper()}"
    )
    counts = f"{len(stream):,} lookups of {stream.distinct:,} primitives"
    return f"{stream.name}{about}: {part}{counts}, {how}"


def _check_live(a: Namespace) -> None:
    if a.scheduler or BELADY in a.policy:
        raise InputError(f"{'--scheduler' if a.scheduler else '--policy belady'} needs --simulate")
    if a.device == "cuda":
        cuda.gpus()
        return
    try:
        library.load()
    except ImportError as error:
        raise InputError(f"{error} (--simulate works without oneDNN)") from None


def run(a: Namespace) -> int:
    if a.list:
        listed = [
            {"stream": name, "description": about} for name, about in catalog.DESCRIPTIONS.items()
        ]
        show(
            [json.dumps(listed)]
            if a.json
            else [f"{n:<17} {d}" for n, d in catalog.DESCRIPTIONS.items()]
        )
        return 0
    check_report(a)
    if not a.simulate:
        _check_live(a)
    streams = [
        _load(a, name) for name in a.streams or (catalog.REAL if a.simulate else [_LIVE_STREAM])
    ]
    asked = a.policy or (registry.names() if a.simulate else _LIVE_POLICIES)
    sizes = a.size or [-1 if a.max_bytes else _SIMULATED_SIZE if a.simulate else _LIVE_SIZE]
    setups = sweep.setups(
        [p for p in asked if p not in REFERENCES], sizes, a.max_bytes or [None], belady=a.simulate
    )

    with progress_bar(sum(map(len, streams)) * len(setups)) as bar, redirect_stdout(sys.stderr):
        if a.simulate:
            rows = sweep.run(streams, setups, a.scheduler, bar.update)
        else:
            rss = 0 if a.streams or a.limit or a.device != "cpu" else _LIVE_RSS
            rows = [row for s in streams for row in live.run(s, setups, a.device, bar.update, rss)]

    count = len(setups)
    results = [comparison.compared(rows[at : at + count]) for at in range(0, len(rows), count)]
    for index, (stream, own) in enumerate(zip(streams, results, strict=True)):
        for warning in ranking.unbuilt(own):
            say(f"warning: {stream.name}: {warning}")
        if not a.json:
            show([""] * bool(index) + wrapped(_heading(a, stream)))
            show(["", *text.table(ranking.cells(own)), ""])
            show(line for verdict in ranking.verdicts(own) for line in wrapped(verdict))
    if not (a.json or a.simulate or a.streams or a.policy or a.size or a.max_bytes):
        overview.show_streams([Setup(p, _SIMULATED_SIZE) for p in _LIVE_POLICIES], a.limit)
        overview.show_variables(ranking.winners(ranking.contests(results[0])[0]))
    if a.json:
        print(json.dumps([row.as_dict() for own in results for row in own], indent=2))
    if a.report:
        write_report(
            a.report,
            [(s, advice.advise(s), own) for s, own in zip(streams, results, strict=True)],
            a.scheduler,
        )
    return 0
