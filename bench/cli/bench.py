"""Replay streams under each eviction policy, and say which won."""

from __future__ import annotations

import json
import math
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from primitive_cache.backends.cuda import backend as cuda
from primitive_cache.backends.onednn.binding import library
from primitive_cache.bench import advice, comparison, text
from primitive_cache.bench.cli import answer, arguments, overview
from primitive_cache.bench.cli.arguments import AddArgument
from primitive_cache.bench.cli.output import (
    check_report,
    progress_bar,
    say,
    show,
    tell,
    wrapped,
    write_report,
)
from primitive_cache.bench.replay import live
from primitive_cache.bench.report import ranking
from primitive_cache.bench.results import BELADY, REFERENCES, Row, Setup
from primitive_cache.bench.shapes.networks import NETWORKS
from primitive_cache.bench.shapes.rows import NO_CHOICE
from primitive_cache.bench.simulation import sweep
from primitive_cache.bench.streams import catalog
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.envconfig import parse_bytes, parse_size
from primitive_cache.errors import InputError
from primitive_cache.policies import registry
from primitive_cache.recordings import keys
from primitive_cache.recordings.jsonl import SOURCE

# A whole bundled stream holds minutes of kernel time, so live runs take its start by default.
_LIVE_STREAM, _LIVE_LOOKUPS, _LIVE_SIZE = "vision-detect", 3000, 32
_LIVE_RSS = 110 << 20
_LIVE_POLICIES = "evict-one", "clear-all", "lru", "adaptive"
_SIMULATED_SIZE = 256
# A table's rows can be many, and its inputs large. The slowest replay is the one without a cache.
_TABLE_LOOKUPS, _TABLE_SECONDS, _TABLE_BYTES = 60_000, 4.0, 128 << 20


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
    add(
        "--list", action="store_true", help="describe the bundled streams and the built-in networks"
    )
    arguments.add_stream_options(add)


def _load(a: Namespace, name: str) -> Stream:
    excerpt = a.limit is None and not a.simulate and name in catalog.DESCRIPTIONS
    stream = catalog.load(name, _LIVE_LOOKUPS if excerpt else a.limit, arguments.choice(a))
    for warning in stream.warnings:
        say(f"warning: {name}: {warning}")
    return stream.smoothed() if a.smooth else stream


def _heading(a: Namespace, stream: Stream, row: Row) -> str:
    about = f" ({catalog.DESCRIPTIONS[stream.name]})" if stream.name in catalog.DESCRIPTIONS else ""
    if stream.origin:
        part = f"{stream.origin.part(row.lookups)}, which make "
    else:
        part = "the first " * (
            len(stream) == (a.limit or (about and not a.simulate and _LIVE_LOOKUPS))
        )
    how = "simulated, with costs from the stream"
    if row.mode == "live":
        how = f"live on the {a.device.upper()}"
    elif stream.origin:
        how = f"simulated, with {'measured' if stream.origin.is_measured else 'typical'} costs"
    return (
        f"{stream.name}{about}: {part}{row.lookups:,} lookups of {row.distinct:,} primitives, {how}"
    )


def _has_own_keys(stream: Stream) -> bool:
    """Whether a user's function cached values that only it can create."""
    is_users = stream.origin is not None and stream.source == SOURCE
    return is_users and not all(name.startswith("[") and keys.decode(name) for name in stream.names)


def _live(a: Namespace, stream: Stream, setups: list[Setup], progress: live.Progress) -> list[Row]:
    if _has_own_keys(stream):
        return sweep.run([stream], setups, None, progress)
    if not stream.origin:
        rss = 0 if a.streams or a.limit or a.device != "cpu" else _LIVE_RSS
        return live.run(stream, setups, a.device, progress, rss)
    budget = live.Budget(math.inf if a.rows or a.limit else _TABLE_SECONDS, _TABLE_BYTES)
    return live.run(_excerpt(a, stream), setups, a.device, progress, budget=budget)


def _excerpt(a: Namespace, stream: Stream) -> Stream:
    is_whole = a.simulate or a.rows or a.limit or not stream.origin or _has_own_keys(stream)
    return stream if is_whole else stream.head(_TABLE_LOOKUPS)


def _list(a: Namespace) -> None:
    models = {
        name: f"{network.about}, for {' and '.join(network.positional[:2])}"
        for name, network in NETWORKS.items()
    }
    if a.json:
        streams = [{"stream": n, "description": d} for n, d in catalog.DESCRIPTIONS.items()]
        print(json.dumps(streams))
        return
    show(f"{name:<17} {about}" for name, about in catalog.DESCRIPTIONS.items())
    show(f"{'--model ' + name:<17} {about}" for name, about in models.items())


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
        _list(a)
        return 0
    if not a.streams and arguments.choice(a) != NO_CHOICE:
        raise InputError("--columns, --model and --rows need a table, as in: bench sizes.csv")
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

    total = sum(len(_excerpt(a, stream)) for stream in streams) * len(setups)
    with progress_bar(total) as bar, redirect_stdout(sys.stderr):
        if a.simulate:
            rows = sweep.run(streams, setups, a.scheduler, bar.update)
        else:
            rows = [row for stream in streams for row in _live(a, stream, setups, bar.update)]

    is_default = not (a.json or a.policy or a.size or a.max_bytes)
    count = len(setups)
    results = [comparison.compared(rows[at : at + count]) for at in range(0, len(rows), count)]
    for index, (stream, own) in enumerate(zip(streams, results, strict=True)):
        for warning in ranking.unbuilt(own):
            say(f"warning: {stream.name}: {warning}")
        heading = _heading(a, stream, own[0])
        if not a.json:
            show([""] * bool(index) + wrapped(heading))
        if stream.origin:
            if a.json:
                say(heading)
            tell(stream.name, stream.origin.note, a.json)
        if not a.json:
            show(["", *text.table(ranking.cells(own)), ""])
            show(line for verdict in ranking.verdicts(own) for line in wrapped(verdict))
        is_own = stream.name not in catalog.DESCRIPTIONS
        if is_default and (stream.origin or (is_own and not a.simulate)):
            answer.show_for(stream, _LIVE_POLICIES, (_LIVE_SIZE, _SIMULATED_SIZE), a.scheduler)
    if is_default and not (a.simulate or a.streams):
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
