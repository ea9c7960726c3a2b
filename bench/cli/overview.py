"""The end of `bench`'s default run: the winner on every bundled stream, and what to set."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from primitive_cache.bench import text
from primitive_cache.bench.cli.output import progress_bar, show, wrapped
from primitive_cache.bench.comparison import LEAST_DIFFERENCE
from primitive_cache.bench.results import Setup
from primitive_cache.bench.simulation import simulator, sweep
from primitive_cache.bench.streams import catalog
from primitive_cache.policies import registry

_USUAL_LOOKUPS = 70_000


def winners_of(times: dict[str, float]) -> list[str]:
    return [p for p, t in times.items() if t <= min(times.values()) * (1 + LEAST_DIFFERENCE)]


def line_of(times: dict[str, float]) -> list[str]:
    """Return the winners, and each policy's time over the best."""
    winners, best = winners_of(times), min(times.values())
    return [
        "all tie" if len(winners) == len(times) else " = ".join(winners),
        *(f"{seconds / best if best else 1:.2f}" for seconds in times.values()),
    ]


def _line(name: str, setups: Sequence[Setup], limit: int | None) -> list[str]:
    """Only creation counts here, so that the line is the same in every run."""
    stream, is_real = catalog.load(name, limit), name in catalog.REAL
    stream = stream.smoothed() if is_real else stream
    times = {setup.label: simulator.run(stream, setup).creation_seconds for setup in setups}
    return [name, "real" if is_real else "synthetic", *line_of(times)]


def show_streams(setups: Sequence[Setup], limit: int | None) -> None:
    sys.stdout.flush()
    names, cells = catalog.DESCRIPTIONS, [["stream", "kind", "winner", *(s.label for s in setups)]]
    lookups = len(names) * len(setups) * min(limit or _USUAL_LOOKUPS, _USUAL_LOOKUPS)
    with sweep.executor(None, lookups) as pool, progress_bar(len(names), " streams") as bar:
        for future in [pool.submit(_line, name, setups, limit) for name in names]:
            cells.append(future.result())
            bar.update()
    part = f"the first {limit:,} lookups of " if limit else ""
    heading = (
        f"The winner depends on the input. Simulated on {part}every bundled stream at size "
        f"{setups[0].size}, creation time over the winner's:"
    )
    show(["", *wrapped(heading), "", *text.table(cells, labels=3), ""])


def show_variables(winners: Sequence[str]) -> None:
    winner = registry.DEFAULT if registry.DEFAULT in winners else winners[0]
    which = "the live winner" if len(winners) == 1 else "one of those that tied live"
    show(wrapped(f"To use {which}, and let the cache find its own size:"))
    show([f"export PRIMITIVE_CACHE_POLICY={winner}", "export PRIMITIVE_CACHE_SIZE=auto"])
