"""Run a user's function over a table, and record its lookups."""

from __future__ import annotations

import math
import pickle
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from primitive_cache.bench.frameworks import FRAMEWORKS
from primitive_cache.bench.shapes import runner
from primitive_cache.bench.shapes.rows import Choice
from primitive_cache.bench.streams import readers
from primitive_cache.bench.streams.capture import STOPS, capture
from primitive_cache.bench.streams.stream import USUAL_LOOKUPS, Origin, Stream
from primitive_cache.errors import InputError

#: Unless `--rows` or `--limit` says how much to use, no row is begun after this.
USUAL_SECONDS = 12


def streams_of(source: str, choice: Choice, limit: int | None, framework: str) -> list[Stream]:
    """Return a stream for each cache that the function uses: ours, and oneDNN's in a framework.

    It gets a process of its own, since oneDNN reads its variables once, and logs to stdout.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        open(0, "rb", closefd=False) if source == "-" else Path(source).open("rb") as table,
    ):
        job = runner.Job(choice, math.inf if choice.rows or limit else USUAL_SECONDS)
        Path(folder, "job").write_bytes(pickle.dumps(job))
        command = [sys.executable, "-P", "-c", f"import {runner.__name__} as r; r.main()", folder]
        path = Path(folder, "recording")
        captured = capture(command, path, framework, table.fileno(), output=2)
        if captured.status - 128 in STOPS:
            raise KeyboardInterrupt
        done = _outcome(Path(folder), f"{source}: ", choice.model, captured.status)
        if not captured.lookups:
            known = FRAMEWORKS.get(captured.framework)
            raise InputError(
                f"{source}: {choice.model} made no lookup in {done.used:,} rows"
                + (f", perhaps because {known.silence}" if known else "")
                + ". It must use primitive-cache's operators, `cached`, `optimize`, or oneDNN"
            )
        streams = readers.read_all(path, None, source, framework)
    limit = limit or (None if choice.rows else USUAL_LOOKUPS)
    return [_with_origin(stream, done).head(limit) for stream in streams]


def _outcome(folder: Path, prefix: str, model: str, status: int) -> runner.Done:
    if not (folder / "outcome").exists():
        row = (folder / "row").read_text().strip() if (folder / "row").exists() else ""
        raise InputError(f"{prefix}{row or 'before any row'}: {model} ended with status {status}")
    outcome: runner.Done | InputError = pickle.loads((folder / "outcome").read_bytes())
    if isinstance(outcome, InputError):
        raise InputError(f"{prefix}{outcome}")
    return outcome


def _with_origin(stream: Stream, done: runner.Done) -> Stream:
    ends = np.linspace(0, len(stream), done.used + 1)[1:].round().astype(int)
    origin = Origin(done.note, done.rows, done.has_more, ends, is_measured=True)
    return replace(stream, origin=origin, warnings=done.warnings + stream.warnings)
