"""The end of `bench` on a user's stream: the winner, the size that is enough, and what to set."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from statistics import geometric_mean

from primitive_cache.bench import text
from primitive_cache.bench.advice import advisor
from primitive_cache.bench.cli.output import progress_bar, show, wrapped
from primitive_cache.bench.cli.overview import line_of, winners_of
from primitive_cache.bench.results import Row, Setup
from primitive_cache.bench.simulation import sweep
from primitive_cache.bench.streams.stream import USUAL_LOOKUPS, Stream
from primitive_cache.policies import registry

_FEW_MORE = 1.1


def _winner(contests: dict[int, list[Row]], size: int) -> str:
    """The other sizes break a tie, and then the default policy does."""
    tied = winners_of({row.policy: row.creation_seconds for row in contests[size]})
    rows = [row for contest in contests.values() for row in contest]
    overall = {
        policy: geometric_mean(row.creation_seconds or 1 for row in rows if row.policy == policy)
        for policy in tied
    }
    best = winners_of(overall)
    return registry.DEFAULT if registry.DEFAULT in best else min(best, key=overall.__getitem__)


def _verdict(
    stream: Stream, contests: dict[int, list[Row]], need: advisor.Need, winner: str
) -> str:
    rows = {row.policy: row for row in contests[need.size]}
    tied = winners_of({policy: row.creation_seconds for policy, row in rows.items()})
    best = f"{winner} wins" if len(tied) == 1 else f"{winner} is as good as any policy"
    verdict = (
        f"For this stream, {best}, and a size of {need.size:,} is enough. It misses "
        f"{text.percent(rows[winner].misses / len(stream))} of the lookups, and an unbounded cache "
        f"{text.percent(stream.distinct / len(stream))}."
    )
    if need.size < need.full_size and rows[winner].misses > _FEW_MORE * stream.distinct:
        verdict += " More entries would save too little of the whole time to be worth their memory."
    if need.lookups > len(stream):
        verdict += (
            f" The stream is too short to be sure of the size: that takes about "
            f"{text.times(need.lookups / len(stream))} as many requests."
        )
    return verdict


def show_for(
    stream: Stream, policies: Sequence[str], sizes: Sequence[int], scheduler: str | None
) -> None:
    sys.stdout.flush()
    sample = stream if stream.origin else stream.head(USUAL_LOOKUPS)
    need = advisor.need_of(sample)
    setups = [Setup(policy, size) for size in sorted({*sizes, need.size}) for policy in policies]
    # Each timing of a log or of our operators is noisy. A user's own keys have no kinds.
    smooth = sample.smoothed() if sample.is_onednn else sample
    with progress_bar(len(sample) * len(setups)) as bar:
        rows = sweep.run([smooth], setups, scheduler, bar.update)
    contests: dict[int, list[Row]] = {}
    for row in rows:
        contests.setdefault(int(row.size), []).append(row)

    part = f"{'the first' if len(sample) < len(stream) else 'all'} {len(sample):,} lookups"
    part = stream.origin.part(len(sample)) if stream.origin else part
    cells = [["size", "winner", *policies]]
    for size, contest in contests.items():
        cells.append([f"{size:,}", *line_of({r.policy: r.creation_seconds for r in contest})])
    show(["", *wrapped(f"Simulated on {part}, creation time over the winner's:"), ""])
    show([*text.table(cells, labels=2), ""])
    show(wrapped(_verdict(sample, contests, need, winner := _winner(contests, need.size))))
    show([f"export PRIMITIVE_CACHE_POLICY={winner}", f"export PRIMITIVE_CACHE_SIZE={need.size}"])
