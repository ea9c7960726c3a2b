"""One offline HTML page: the advice, then the evidence."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from primitive_cache.bench import text
from primitive_cache.bench.advice import Advice, wording
from primitive_cache.bench.advice.capacity import Lru
from primitive_cache.bench.report import plots, ranking
from primitive_cache.bench.results import OFF, REFERENCES, UNBOUNDED, Row
from primitive_cache.bench.simulation import sweep
from primitive_cache.bench.simulation.distances import reuse_distances
from primitive_cache.bench.streams.naming import readable
from primitive_cache.bench.streams.stream import USUAL_LOOKUPS, Stream

_POLICIES = "evict-one", "clear-all", "lru", "adaptive"
_COSTLIEST = 10


def _sizes(advice: Advice) -> list[int]:
    """Return about six powers of two up to the full capacity, and the advised one."""
    top = max(advice.full_capacity, 16).bit_length()
    powers = range(top, 1, -max((top + 1) // 6, 1))
    return sorted({1 << power for power in powers} | {max(advice.capacity, 1)})


def _costliest(stream: Stream, capacity: int) -> list[list[str]]:
    missed = reuse_distances(stream.ids) >= capacity
    spent, uses = np.bincount(stream.ids, stream.costs * missed), np.bincount(stream.ids)
    misses = np.bincount(stream.ids, missed)
    return [
        [
            readable(stream.key_name(key))[:400],
            f"{uses[key]:,}",
            f"{misses[key]:,.0f}",
            text.seconds(spent[key]),
        ]
        for key in np.argsort(-spent, kind="stable")[:_COSTLIEST].tolist()
    ]


def _curves(lru: Lru, rows: Sequence[Row], sizes: Sequence[int]) -> dict[str, list[float]]:
    """Return each policy's creation time at each size, at the costs that the advice counts."""
    curves: dict[str, list[float]] = {}
    for row in rows:
        if row.policy not in (OFF, UNBOUNDED):
            curves.setdefault(row.policy, []).append(row.creation_seconds)
    if lru.has_nesting:
        curves["oneDNN's LRU"] = [lru.outcome(size).creation_seconds for size in sizes]
    return curves


def _section(
    stream: Stream, advice: Advice, results: Sequence[Row], scheduler: str | None
) -> dict[str, Any]:
    sample, sizes, size = stream.head(USUAL_LOOKUPS), _sizes(advice), max(advice.capacity, 1)
    asked = dict.fromkeys(row.policy for row in results if row.policy not in REFERENCES)
    policies = list(asked or _POLICIES)
    rows = sweep.run([sample], sweep.setups(policies, sizes, [None], belady=True), scheduler)
    timed = [
        row for row in rows if row.policy != OFF and (row.size == size or row.policy == UNBOUNDED)
    ]
    curves = _curves(lru := Lru(sample), rows, sizes)
    figures = {
        "Misses over time": plots.misses_over_time(timed, size),
    }
    if stream.rss and stream.missed is not None:
        figures["Resident memory against misses"] = plots.rss_by_misses(stream)
    if entry_bytes := lru.entry_bytes:
        figures["Memory against size"] = plots.memory_by_size(
            sizes, entry_bytes, advice.distinct, advice.capacity
        )
    return {
        "advice": advice,
        "paragraphs": list(wording.paragraphs(advice)),
        "change": wording.before_and_after(advice),
        "mode": results and results[0].mode,
        "results": results and ranking.cells(results),
        "verdicts": results and ranking.verdicts(results) + ranking.unbuilt(results),
        "figures": {title: base64.b64encode(svg).decode() for title, svg in figures.items()},
        "plotted": len(sample),
        "is_part": len(sample) < len(stream),
        "creation": base64.b64encode(
            plots.creation_by_size(sizes, curves, rows[-1].creation_seconds, advice.capacity)
        ).decode(),
        "curves": [
            ["entries", *(f"{size:,}" for size in sizes)],
            *([name, *map(text.seconds, seconds)] for name, seconds in curves.items()),
        ],
        "has_sizes": bool(entry_bytes),
        "costliest": [
            ["primitive", "lookups", "misses", "creation"],
            *_costliest(sample, advice.capacity),
        ],
    }


def render(
    parts: Sequence[tuple[Stream, Advice, Sequence[Row]]], scheduler: str | None = None
) -> str:
    """Return the page for some streams, each with its advice and perhaps benchmark rows."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    sections = [_section(*part, scheduler) for part in parts]
    return environment.from_string(template).render(sections=sections)
