"""Work out what a stream's cache costs, and what to set."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from primitive_cache.bench.advice import churn
from primitive_cache.bench.results import Setup
from primitive_cache.bench.simulation import simulator
from primitive_cache.bench.simulation.distances import NEVER, Curve, reuse_distances
from primitive_cache.bench.streams.stream import Ints, Stream

#: What 256 entries must save to earn their place, in percent of the kernel time.
DEFAULT_PRICE = 1.0
#: Policies and padding are tried on at most this many lookups. LRU's curve takes them all.
SAMPLE = 300_000
ONEDNN_DEFAULT = 1024

_FULL_SLACK = 1.01
_FEWEST_LOOKUPS = 1000
_VARIABLES = {
    "dnnl": "DNNL_PRIMITIVE_CACHE_CAPACITY",
    "mkldnn": "MXNET_MKLDNN_CACHE_NUM",
    "onednn": "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
}


@dataclass(frozen=True)
class Outcome:
    """What LRU does at one capacity. The bytes are an estimate."""

    capacity: int
    misses: int
    creation_seconds: float
    nbytes: int


@dataclass(frozen=True)
class Advice:
    """The fields of `advise --json`, which docs/advice.md explains."""

    stream: str
    capacity: int
    full_capacity: int
    variable: str
    lookups: int
    distinct: int
    kernel_seconds: float | None
    unavoidable_seconds: float
    advised: Outcome
    full: Outcome
    #: LRU at the capacity that the program seems to have had, or else at oneDNN's default.
    recorded: Outcome
    logged_misses: int | None
    adaptive_saves: float
    churns: bool
    operators: dict[str, float]
    paddings: list[churn.Padding]
    #: Resident bytes after the first tenth of the lookups, and the peak from there on.
    rss_bytes: tuple[int, int] | None
    warnings: list[str]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def _recorded_capacity(stream: Stream, distances: Ints) -> int:
    """A log does not state its capacity, but the furthest hit shows the least it can have been."""
    if stream.missed is None:
        return ONEDNN_DEFAULT
    reused = distances != NEVER
    if not (stream.missed & reused).any():
        return -1
    least = int(distances.max(initial=-1, where=reused & ~stream.missed)) + 1
    # Nested primitives take places that no line shows, so the true figure is a little higher.
    power = 1 << max(least - 1, 0).bit_length()
    return power if least > 0.6 * power else least


def _rss(stream: Stream) -> tuple[int, int] | None:
    later = [nbytes for lookups, nbytes in stream.rss if lookups >= len(stream) / 10]
    return (later[0], max(later)) if len(later) > 1 else None


def advise(stream: Stream, price: float = DEFAULT_PRICE) -> Advice:
    distances = reuse_distances(stream.ids)
    curve, firsts = Curve.of(distances, stream.costs), distances == NEVER
    distinct, entry_bytes = int(firsts.sum()), float(stream.nbytes.mean(where=firsts))
    kernel = None if stream.kernels is None else float(stream.kernels.sum()) or None

    capacity = full = int(np.argmax(curve.seconds <= _FULL_SLACK * curve.seconds[-1]))
    if kernel:
        capacity = int(
            np.argmin(curve.seconds / kernel + np.arange(len(curve.seconds)) * price / 25_600)
        )

    def outcome(size: int) -> Outcome:
        held = distinct if size < 0 else min(size, distinct)
        return Outcome(size, *curve.at(size), round(held * entry_bytes))

    warnings = list(stream.warnings)
    still_new = firsts[len(stream) * 9 // 10 :].any()
    if len(stream) < _FEWEST_LOOKUPS or (still_new and distinct < 2 * capacity):
        warnings.append(
            f"the stream is too short to tell: {len(stream):,} lookups of {distinct:,} primitives"
            f"{', with new ones still appearing at its end' * bool(still_new)}. Record a longer run"
        )
    recorded = outcome(_recorded_capacity(stream, distances))
    named = (distances >= capacity) & (stream.ids < len(stream.names))
    spent: Any = np.bincount(stream.ids[named], stream.costs[named])
    del distances

    sample, churns = stream.head(SAMPLE), churn.is_churning(stream)
    if len(sample) < len(stream):
        warnings.append(f"the policy and padding were tried on the first {SAMPLE:,} lookups only")
    smooth = sample.smoothed() if stream.source else sample
    lru, adaptive = (
        simulator.run(smooth, Setup(name, capacity)).creation_seconds
        for name in ("lru", "adaptive")
    )
    return Advice(
        stream=stream.name,
        capacity=capacity,
        full_capacity=full,
        variable=_VARIABLES.get(stream.source, "PRIMITIVE_CACHE_SIZE"),
        lookups=len(stream),
        distinct=distinct,
        kernel_seconds=kernel,
        unavoidable_seconds=float(curve.seconds[-1]),
        advised=outcome(capacity),
        full=outcome(full),
        recorded=recorded,
        logged_misses=None if stream.missed is None else int(stream.missed.sum()),
        adaptive_saves=1 - adaptive / lru if lru else 0.0,
        churns=churns,
        operators=churn.operators(stream, spent),
        paddings=churn.paddings(sample, capacity) if churns else [],
        rss_bytes=_rss(stream),
        warnings=warnings,
    )
