"""A stream's benchmark rows as a table, and who won."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from primitive_cache.bench import text
from primitive_cache.bench.results import Row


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
        "misses": lambda r: f"{r.misses:,}",
        "creation": lambda r: text.seconds(r.creation_seconds),
        "pooled": lambda r: _optional(r.pooled_creation_seconds, text.seconds),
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
    else:
        del columns["pooled"]
    return [list(columns), *([cell(row) for cell in columns.values()] for row in rows)]


def contests(rows: Sequence[Row]) -> list[list[Row]]:
    """Return, for each bound, the policies that competed under it, the best first."""
    found = defaultdict(list)
    for row in rows:
        if row.differences:
            found[row.size, row.max_bytes].append(row)
    return [sorted(rivals, key=lambda row: row.score) for rivals in found.values()]


def _gap(better: Row, worse: Row) -> tuple[bool, str]:
    """Return whether the difference is beyond its margin, and both as shares of the worse score."""
    seconds = better.score - worse.score
    (margin, *_) = (
        d["margin_seconds"]
        for d in better.differences or ()
        if (d["policy"], d["seconds"]) == (worse.policy, seconds)
    )
    shares = (text.percent(abs(value) / (worse.score or 1)) for value in (seconds, margin))
    return -seconds > margin, " +/- ".join(shares)


def winners(contest: Sequence[Row]) -> list[str]:
    """Return the best policy of a contest, and those that tie with it."""
    best, *others = contest
    return [best.policy, *(row.policy for row in others if not _gap(best, row)[0])]


def verdicts(rows: Sequence[Row]) -> list[str]:
    """Return a paragraph for each bound under which policies competed."""
    paragraphs = []
    for best, *others in contests(rows):
        tied = winners([best, *others])
        head = f"{best.policy} wins" if len(tied) == 1 else f"a tie between {' and '.join(tied)}"
        ahead = "".join(f", {_gap(best, row)[1]} less than {row.policy}" for row in others)
        sentences = [
            f"At size {_bound(best)}, {head}: {text.seconds(best.score)} of creation and "
            f"bookkeeping{ahead}."
        ]
        for better, worse in itertools.pairwise(others):
            is_clear, gap = _gap(better, worse)
            doubt = "" if is_clear else ", which is within the noise"
            sentences.append(f"{better.policy} takes {gap} less than {worse.policy}{doubt}.")
        paragraphs.append(" ".join(sentences))
    return paragraphs


def unbuilt(rows: Sequence[Row]) -> list[str]:
    row = rows[0]
    unrun = [
        f"{row._unrun:,} lookups were not run, since their data is too large. Their creation counts"
    ] * bool(row._unrun)
    if not row.unbuilt_lookups or not row.unbuilt:
        return unrun
    worst = sorted(row.unbuilt.items(), key=lambda item: -item[1])[:5]
    reasons = "; ".join(f"{count:,} x {reason}" for reason, count in worst)
    return [
        *unrun,
        f"{row.unbuilt_lookups:,} of {row.lookups:,} lookups could not be rebuilt. They held a "
        f"place in the cache, but took no time: {reasons}",
    ]
