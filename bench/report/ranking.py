"""A stream's benchmark rows as a table, and who won."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from primitive_cache.bench import text
from primitive_cache.bench.results import REFERENCES, Row

_LEAST_NOISE = {"live": 0.03, "simulated": 0.01}


def _bound(row: Row) -> str:
    size = "any" if row.size == -1 else str(row.size)
    return size if row.max_bytes is None else f"{size} in {text.mebibytes(row.max_bytes)}"


def _optional(value: float | None, form: Callable[[float], str]) -> str:
    return "-" if value is None else form(value)


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """Return a header and one line per row."""
    columns: dict[str, Callable[[Row], str]] = {
        "policy": lambda r: r.policy,
        "size": _bound,
        "hit rate": lambda r: f"{r.hits / r.lookups:.1%}",
        "evictions": lambda r: f"{r.evictions:,}",
        "creation": lambda r: text.seconds(r.creation_seconds),
        "avoidable": lambda r: text.seconds(r.avoidable_seconds),
        "overhead": lambda r: _optional(
            r.bookkeeping_seconds, lambda s: text.seconds(s / r.lookups)
        ),
    }
    if rows[0].mode == "live":
        del columns["avoidable"]
        columns |= {
            "total": lambda r: _optional(r.total_seconds, text.seconds),
            "p50": lambda r: _optional(r.p50_seconds, text.seconds),
            "p99": lambda r: _optional(r.p99_seconds, text.seconds),
            "peak RSS": lambda r: _optional(r.peak_rss_bytes, text.mebibytes),
        }
    return [list(columns), *([cell(row) for cell in columns.values()] for row in rows)]


def noise(rows: Sequence[Row]) -> float:
    """Return the share by which timings of the same work differ.

    Every policy makes each key's first creation, so the spread of that time is measured noise.
    """
    firsts = [r.creation_seconds - r.avoidable_seconds for r in rows if r.policy not in REFERENCES]
    spread = 1 - min(firsts) / max(firsts) if max(firsts, default=0) > 0 else 0.0
    return max(spread, _LEAST_NOISE[rows[0].mode])


def verdicts(rows: Sequence[Row]) -> list[str]:
    """Return one sentence for each bound under which policies competed."""
    contests = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.score):
        if row.policy not in REFERENCES:
            contests[_bound(row)].append(row)
    margin, sentences = noise(rows), []
    for bound in dict.fromkeys(_bound(row) for row in rows if row.policy not in REFERENCES):
        best, *others = contests[bound]
        if not others:
            continue
        gaps = {row.policy: 1 - best.score / row.score for row in others}
        tied = [best.policy, *(policy for policy, gap in gaps.items() if gap <= margin)]
        beaten = [
            f"{text.percent(gap)} less than {name}" for name, gap in gaps.items() if gap > margin
        ]
        head = f"{best.policy} wins" if len(tied) == 1 else f"a tie between {' and '.join(tied)}"
        sentences.append(
            f"At size {bound}, {head}: {text.seconds(best.score)} of creation and bookkeeping"
            f"{''.join(f', {gap}' for gap in beaten)} (noise: {text.percent(margin)})."
        )
    return sentences


def unbuilt(rows: Sequence[Row]) -> list[str]:
    row = rows[0]
    if not row.unbuilt_lookups or not row.unbuilt:
        return []
    worst = sorted(row.unbuilt.items(), key=lambda item: -item[1])[:5]
    reasons = "; ".join(f"{count:,} x {reason}" for reason, count in worst)
    return [
        f"{row.unbuilt_lookups:,} of {row.lookups:,} lookups could not be rebuilt. They held a "
        f"place in the cache, but took no time: {reasons}"
    ]
