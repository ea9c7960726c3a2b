"""What each command does. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import json
import shlex
import shutil
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

from primitive_cache.backends.cuda import builder as cuda
from primitive_cache.backends.onednn import library
from primitive_cache.bench import advice, catalog, live, ranking, sweep, text, wording
from primitive_cache.bench import info as facts
from primitive_cache.bench.rows import BELADY, REFERENCES, Row
from primitive_cache.bench.stream import Stream
from primitive_cache.observe.textfile import InputError
from primitive_cache.policies import registry

# A whole bundled stream holds minutes of kernel time, so live runs take its start by default.
_LIVE_STREAM, _LIVE_LOOKUPS, _LIVE_SIZE = "vision-detect", 3000, 32
_LIVE_POLICIES = "evict-one", "clear-all", "lru", "adaptive"
_SIMULATED_SIZE = 256


def say(message: str) -> None:
    print(text.printable(message), file=sys.stderr)


def _show(lines: Iterable[str]) -> None:
    print(*map(text.printable, lines), sep="\n")


def _wrapped(paragraph: str) -> list[str]:
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    return textwrap.wrap(
        text.printable(paragraph), width, break_on_hyphens=False, break_long_words=False
    )


def _check_report(a: Namespace) -> None:
    """Fail before the work, not after it."""
    if a.report is None:
        return
    if a.report.is_dir() or not a.report.parent.is_dir():
        raise InputError(f"--report {a.report}: that is a folder, or its folder does not exist")
    if a.report.exists() and any(Path(s).exists() and a.report.samefile(s) for s in a.streams):
        raise InputError(f"--report {a.report}: that would overwrite a stream")


def _write_report(
    path: Path,
    parts: Sequence[tuple[Stream, advice.Advice, Sequence[Row]]],
    scheduler: str | None = None,
) -> None:
    from primitive_cache.bench import report

    say("Plotting...")
    path.write_text(report.render(parts, scheduler), encoding="utf-8")
    say(f"Wrote {path}")


def _load_for_bench(a: Namespace, name: str) -> Stream:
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


def bench(a: Namespace) -> int:
    """Replay streams under each eviction policy, and say which won."""
    if a.list:
        listed = [
            {"stream": name, "description": about} for name, about in catalog.DESCRIPTIONS.items()
        ]
        _show(
            [json.dumps(listed)]
            if a.json
            else [f"{n:<17} {d}" for n, d in catalog.DESCRIPTIONS.items()]
        )
        return 0
    _check_report(a)
    if not a.simulate:
        _check_live(a)
    streams = [
        _load_for_bench(a, name)
        for name in a.streams or (catalog.REAL if a.simulate else [_LIVE_STREAM])
    ]
    asked = a.policy or (registry.names() if a.simulate else _LIVE_POLICIES)
    sizes = a.size or [-1 if a.max_bytes else _SIMULATED_SIZE if a.simulate else _LIVE_SIZE]
    setups = sweep.setups(
        [p for p in asked if p not in REFERENCES], sizes, a.max_bytes or [None], belady=a.simulate
    )

    total = sum(map(len, streams)) * len(setups)
    pace = 0.1 if sys.stderr.isatty() else 2
    with tqdm(total=total, unit=" lookups", unit_scale=True, leave=False, mininterval=pace) as bar:
        if a.simulate:
            rows = sweep.run(streams, setups, a.scheduler, bar.update)
        else:
            rows = [row for s in streams for row in live.run(s, setups, a.device, bar.update)]

    results = [rows[at : at + len(setups)] for at in range(0, len(rows), len(setups))]
    for index, (stream, own) in enumerate(zip(streams, results, strict=True)):
        for warning in ranking.unbuilt(own):
            say(f"warning: {stream.name}: {warning}")
        if not a.json:
            _show([""] * bool(index) + _wrapped(_heading(a, stream)))
            _show(["", *text.table(ranking.cells(own)), ""])
            _show(line for verdict in ranking.verdicts(own) for line in _wrapped(verdict))
    if a.json:
        print(json.dumps([row.as_dict() for row in rows], indent=2))
    if a.report:
        _write_report(
            a.report,
            [(s, advice.advise(s), own) for s, own in zip(streams, results, strict=True)],
            a.scheduler,
        )
    return 0


def advise(a: Namespace) -> int:
    """Say what a program's primitive cache costs, and what to set."""
    _check_report(a)
    advices, parts = [], []
    for name in a.streams:
        stream = catalog.load(name, a.limit)
        advices.append(result := advice.advise(stream, a.price))
        if a.report:
            parts.append((stream, result, ()))
        del stream
        if not a.json:
            _show([""] * (len(advices) > 1) + [name])
            for paragraph in wording.paragraphs(result):
                _show(["", *_wrapped(paragraph.text), *(f"    {c}" for c in paragraph.commands)])
        for warning in result.warnings:
            say(f"warning: {name}: {warning}")
    if a.json:
        print(json.dumps([result.as_dict() for result in advices], indent=2))
    if a.report:
        _write_report(a.report, parts)
    return 0


def record(a: Namespace) -> int:
    """Run any oneDNN program, or one of ours, and record its lookups and memory."""
    from primitive_cache.bench.capture import capture

    command = a.command[1:] if a.command[:1] == ["--"] else a.command
    if not command:
        raise InputError(
            "name a command, as in: primitive-cache record -o run.jsonl.gz -- python app.py"
        )
    status, lookups = capture(command, a.output)
    if lookups:
        path = shlex.quote(str(a.output))
        say(f"Recorded {lookups:,} lookups. Next: primitive-cache advise {path}")
    else:
        say("warning: no lookups: the command ran nothing on oneDNN, or redirects its output")
    return status


def info(a: Namespace) -> int:
    """Show the cache's settings, the oneDNN in use and the GPU."""
    gathered = facts.gather()
    if a.json:
        print(json.dumps(gathered, indent=2))
    else:
        _show(facts.lines(gathered))
    return 0
