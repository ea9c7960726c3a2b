"""Advice in plain lines, for the terminal and the report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from primitive_cache.bench.advice.capacity import Advice, Outcome
from primitive_cache.bench.advice.churn import Padding
from primitive_cache.bench.text import mebibytes, percent, seconds

_HARDLY_MATTERS = 0.02
_CURES = (
    "export LD_PRELOAD=libtcmalloc_minimal.so.4  # Debian: apt install libtcmalloc-minimal4",
    "export GLIBC_TUNABLES=glibc.malloc.tcache_count=0  # or this, with nothing to install",
)


class Paragraph(NamedTuple):
    text: str
    #: Lines to paste into a shell.
    commands: tuple[str, ...] = ()


def paragraphs(a: Advice) -> Iterator[Paragraph]:
    yield Paragraph(_cost(a))
    note = " in MXNet (this MKL-DNN has no cache of its own)" * a.variable.startswith("MXNET")
    yield Paragraph(
        f"Set the capacity to {a.capacity}{note}:", (f"export {a.variable}={a.capacity}",)
    )
    yield Paragraph(_outcomes(a))
    if a.logged_misses is not None:
        size = "no limit" if a.recorded.capacity < 0 else f"capacity {a.recorded.capacity:,}"
        yield Paragraph(
            f"The run itself had {a.logged_misses:,} misses. Simulated LRU has "
            f"{a.recorded.misses:,} with {size}, which is what the run seems to have had."
        )
    if a.churns and a.operators:
        yield Paragraph(_churn(a))
    if a.churns:
        growth = ""
        if a.rss_bytes:
            early, peak = map(mebibytes, a.rss_bytes)
            growth = f"RSS went from {early} after a tenth of the run to a peak of {peak}. "
        yield Paragraph(
            f"{growth}With changing shapes, cached primitives pin glibc's heap, which can hold far "
            "more than they do. If memory still grows, change the allocator:",
            _CURES,
        )


def _cost(a: Advice) -> str:
    spent, counts = (
        a.recorded.creation_seconds,
        f"{a.lookups:,} lookups of {a.distinct:,} primitives.",
    )
    assumed = "" if a.logged_misses is not None else f"At capacity {a.recorded.capacity:,}, "
    creation = f"{counts} {assumed}{'c' if assumed else 'C'}reation takes {seconds(spent)}"
    unavoidable = f"No cache could avoid {seconds(a.unavoidable_seconds)} of that."
    if not a.kernel_seconds:
        return f"{creation}; the stream has no kernel times. {unavoidable}"
    share = spent / (spent + a.kernel_seconds)
    verdict = " For speed, the cache's size hardly matters here." * (
        max(spent, a.advised.creation_seconds) - a.unavoidable_seconds
        < _HARDLY_MATTERS * a.kernel_seconds
    )
    return f"{creation}, {percent(share)} of the time in oneDNN. {unavoidable}{verdict}"


def _outcome(outcome: Outcome) -> str:
    memory = f" and holds about {mebibytes(outcome.nbytes)}" if outcome.nbytes else ""
    return (
        f"misses {outcome.misses:,} times, creates for {seconds(outcome.creation_seconds)}{memory}"
    )


def _outcomes(a: Advice) -> str:
    text = f"That {_outcome(a.advised)}."
    if a.full_capacity == a.capacity:
        text += " It is also the full capacity, within 1% of an unbounded cache's time."
    else:
        text += (
            f" The full capacity, within 1% of an unbounded cache's time, is {a.full_capacity}: "
            f"it {_outcome(a.full)}."
        )
    if a.adaptive_saves < 0.005:
        return f"{text} No policy of ours is needed: LRU does as well as adaptive."
    return (
        f"{text} At {a.capacity}, primitive-cache's adaptive policy would save "
        f"{percent(a.adaptive_saves)} of LRU's creation time."
    )


def _padding(padding: Padding) -> str:
    names = " and ".join(name.partition(" (")[0] for name in padding.dimensions)
    return (
        f"{names} would leave {padding.distinct:,} primitives. Holding those would save "
        f"{percent(padding.creation_saved)} of the creation time, for "
        f"{percent(padding.extra_work)} more work"
    )


def _churn(a: Advice) -> str:
    shares = ", ".join(f"{kind} {percent(share)}" for kind, share in list(a.operators.items())[:3])
    text = f"Shapes keep changing. Creation goes to: {shares}."
    if a.paddings:
        single = next(padding for padding in a.paddings if len(padding.dimensions) == 1)
        text += (
            f" The dimension most to blame is {single.dimensions[0]}. With four buckets per "
            f"doubling (16, 20, 24, 28, 32, 40...), padding {_padding(a.paddings[0])}."
        )
    return text
