"""Time rivals in turns, so that a machine's slow spells fall on all alike."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter

import psutil

from primitive_cache.bench import text


def race(*rivals: Callable[[], object], seconds: float = 0.15, rounds: int = 15) -> list[float]:
    """Return each rival's median time per call, spending about `seconds` on each."""
    counts = []
    for rival in rivals:
        rival()
        counts.append(max(round(seconds / rounds / _time(rival, 3)), 1))
    turns = [list(map(_time, rivals, counts)) for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _time(function: Callable[[], object], count: int) -> float:
    function()  # This wakes the rival's threads and brings its data into the caches.
    start = perf_counter()
    for _ in range(count):
        function()
    return (perf_counter() - start) / count


def rss() -> int:
    return psutil.Process().memory_info().rss


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(title, *text.table([header, *rows]), "", sep="\n", flush=True)
