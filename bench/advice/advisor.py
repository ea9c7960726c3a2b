"""Work out what a stream's cache costs, and what to set."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from primitive_cache.bench.advice import churn, own_cache, settings
from primitive_cache.bench.advice.capacity import DEFAULT_PRICE, Lru, Outcome, pinned_share
from primitive_cache.bench.frameworks import UNNAMED, front_of
from primitive_cache.bench.results import Setup
from primitive_cache.bench.simulation import simulator
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.recordings.jsonl import SOURCE

#: Policies and padding are tried on at most this many lookups. LRU's curve takes them all.
SAMPLE = 300_000

_FEWEST_LOOKUPS = 1000
_STILL_NEW = 0.1  # Of the last tenth of the lookups.
_FADING = 1.2  # New keys fade if the first half has so many times their share at the end.
_SMALL_CACHE = 64  # Until it has so many entries, a cache has not made memory grow.
_DEAREST_DESCRIPTOR = 1e-3  # Creations that take far longer are waiting for memory.
_LEAST_GROWTH, _LEAST_GROWN_SHARE = 32 << 20, 0.1
# OpenVINO's log shows no reuse. Its cache gets room for so many sizes of each layer.
_SIZES_PER_LAYER = 4

Verdict = Literal["set", "too-short", "incomplete", "no-cache", "no-setting", "name-the-framework"]


@dataclass(frozen=True)
class Advice:
    """The fields of `advise --json`, which docs/advice.md explains."""

    stream: str
    framework: str
    verdict: Verdict
    exports: dict[str, str]
    #: For PaddlePaddle, whose own cache counts the shapes of inputs.
    input_shapes: int | None
    capacity: int
    full_capacity: int
    variable: str
    lookups: int
    lookups_needed: int
    distinct: int
    kernel_seconds: float | None
    unavoidable_seconds: float
    miss_factor: float
    advised: Outcome
    full: Outcome
    #: LRU at the capacity that the program had, if `counts_agree`, or else at its default.
    recorded: Outcome
    #: The `policy`, `size` and `max_bytes` that a recording of our own cache states.
    ran_with: dict[str, Any] | None
    #: Whether the stream is of our own cache, so that `recorded` has the run's own counts.
    is_own: bool
    logged_misses: int | None
    counts_agree: bool
    adaptive_saves: float
    churns: bool
    operators: dict[str, float]
    paddings: list[churn.Padding]
    #: Resident bytes after the first tenth of the lookups, and the peak from there on.
    rss_bytes: tuple[int, int] | None
    #: The same from when the cache was still small, and the peak that `capacity` may reach at best.
    growth_bytes: tuple[int, int, int] | None
    warnings: list[str]

    @property
    def grew(self) -> bool:
        return _grown_share(self.growth_bytes) > 0

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def _rss_from(stream: Stream, start: float) -> tuple[int, int] | None:
    later = [nbytes for lookups, nbytes in stream.rss if lookups >= start]
    return (later[0], max(later)) if len(later) > 1 else None


def _grown_share(rss: tuple[int, ...] | None) -> float:
    growth = rss[1] - rss[0] if rss else 0
    is_clear = rss and growth >= max(_LEAST_GROWTH, _LEAST_GROWN_SHARE * rss[0])
    return growth / rss[1] if rss and is_clear else 0.0


def _miss_factor(stream: Stream) -> float:
    """A log leaves out the primitive descriptor. These were measured on 3.2, and from 3.6 on."""
    if not stream.is_onednn:
        return 1.0
    extra = 0.8 if any("src:" in name for name in stream.names[:100]) else 0.4
    usual = float(stream.costs.mean())
    return 1 + (min(extra, _DEAREST_DESCRIPTOR / usual) if usual else extra)


def _lookups_needed(stream: Stream, lru: Lru, capacity: int) -> int:
    """Estimate the length from which a stream like this is long enough to size a cache."""
    count, needed = len(stream), _FEWEST_LOOKUPS
    is_open = lru.distinct < 2 * capacity and stream.framework != "tensorflow"
    if is_open and (late := float(lru.firsts[count * 9 // 10 :].mean())) > _STILL_NEW:
        # New keys become rarer at the pace so far. If they hardly do, they get too many to hold.
        early, more = float(lru.firsts[: count // 2 + 1].mean()), 2 * capacity / late
        if early > _FADING * late:
            more = count * math.log(late / _STILL_NEW) / math.log(early / late)
        needed = max(needed, math.ceil(count + max(more, count / 2)))
    return needed


class Need(NamedTuple):
    """The size that is enough in our own cache, and the one that loses nothing."""

    size: int
    full_size: int
    #: How long the stream must be for that to be trusted.
    lookups: int


def need_of(stream: Stream) -> Need:
    lru = Lru(replace(stream, source=""))  # Our cache has no nested primitives.
    size = full = lru.as_good_as(-1)
    if kernel := _kernel_seconds(stream):
        size = lru.cheapest(kernel / _miss_factor(stream), DEFAULT_PRICE, 0.0, 0)
    size = max(lru.with_headroom(size), 1)
    return Need(size, full, _lookups_needed(stream, lru, size))


def _kernel_seconds(stream: Stream) -> float | None:
    return None if stream.kernels is None else float(stream.kernels.sum()) or None


def _verdict(stream: Stream, is_short: bool) -> Verdict:
    if stream.framework == UNNAMED:
        return "name-the-framework"
    if stream.uncached and stream.framework not in ("mxnet", "tensorflow", "openvino", "paddle"):
        return "no-cache"
    if stream.is_partial:
        return "incomplete"
    if is_short:
        return "too-short"
    return "no-setting" if stream.framework == "tensorflow" else "set"


def advise(stream: Stream, price: float | None = None) -> Advice:
    """Without a `price`, entries also pay for the growth in RSS that the stream shows."""
    lru, sample, factor = Lru(stream), stream.head(SAMPLE), _miss_factor(stream)
    kernel = _kernel_seconds(stream)
    logged = stream.creations if stream.missed is None else int(stream.missed.sum())
    recorded, agrees = lru.recorded(logged)
    if stream.source == SOURCE:
        recorded, agrees = own_cache.recorded(stream, lru, recorded if agrees else None)
    held, churns = lru.held(recorded.capacity), churn.is_churning(stream)
    small_until = np.searchsorted(np.cumsum(lru.firsts[:SAMPLE]), _SMALL_CACHE)
    rss = _rss_from(stream, min(int(small_until) + 1, len(stream) / 10))

    is_flat = rss is not None and not _grown_share(rss) and price is None
    capacity = full = lru.as_good_as(-1)
    if kernel:
        grown = _grown_share(rss) if price is None and churns else 0.0
        price = DEFAULT_PRICE if price is None else price
        capacity = lru.cheapest(kernel / factor, price, grown, held)
    if is_flat:  # With no memory to save, a smaller cache must cost no time.
        capacity = max(capacity, lru.as_good_as(recorded.capacity))
    capacity = max(lru.with_headroom(capacity), int(stream.framework == "mxnet"))
    needed = _lookups_needed(stream, lru, capacity)
    if stream.framework == "openvino" and kernel is None:
        capacity = front_of("openvino") if is_flat else _SIZES_PER_LAYER * churn.layers(sample)
        needed, agrees = (
            0 if is_flat else math.ceil(len(stream) * 2 * capacity / lru.distinct),
            False,
        )
        churns = churns and not is_flat
    verdict = _verdict(stream, needed > len(stream))
    bounds = settings.bounds(stream.source, stream.framework, stream.uncached, capacity)
    advised = lru.outcome(capacity)
    if stream.bounds:
        advised, changes = own_cache.advised(stream, stream.bounds, advised)
        bounds |= changes
    exports = bounds if verdict == "set" else {}
    if verdict == "no-setting" and (churns or _grown_share(rss)):
        exports = settings.TENSORFLOW_OFF

    warnings = list(stream.warnings)
    if verdict == "too-short":
        warnings.append("the stream is too short to size a cache")
    if len(sample) < len(stream):
        warnings.append(f"the policy and padding were tried on the first {SAMPLE:,} lookups only")
    remaining = float(pinned_share(capacity, held)) if verdict == "set" and churns else 1.0
    named = (lru.distances >= capacity) & (stream.ids < len(stream.names))
    spent: Any = np.bincount(stream.ids[named], stream.costs[named])
    return Advice(
        stream=stream.name,
        framework=stream.framework,
        verdict=verdict,
        exports=exports,
        input_shapes=_input_shapes(sample, capacity),
        capacity=capacity,
        full_capacity=full,
        variable=next(iter(bounds), settings.OPENVINO_PROPERTY * (stream.framework == "openvino")),
        lookups=len(stream),
        lookups_needed=max(needed, len(stream)),
        distinct=lru.distinct,
        kernel_seconds=kernel,
        unavoidable_seconds=float(lru.curve.seconds[-1]),
        miss_factor=factor,
        advised=advised,
        full=lru.outcome(full),
        recorded=recorded,
        ran_with=stream.bounds and own_cache.described(stream.bounds),
        is_own=stream.source == SOURCE,
        logged_misses=logged,
        counts_agree=agrees,
        adaptive_saves=_adaptive_saves(sample, capacity),
        churns=churns,
        operators=churn.operators(stream, spent),
        paddings=churn.paddings(sample, capacity) if churns else [],
        rss_bytes=_rss_from(stream, len(stream) / 10),
        growth_bytes=rss and (*rss, round(rss[0] + remaining * (rss[1] - rss[0]))),
        warnings=warnings,
    )


def _input_shapes(sample: Stream, capacity: int) -> int | None:
    """It is at least 1, since PaddlePaddle takes 0 for no limit."""
    is_paddle = sample.framework == "paddle"
    return max(math.ceil(capacity / churn.layers(sample)), 1) if is_paddle else None


def _adaptive_saves(sample: Stream, capacity: int) -> float:
    smooth = sample.smoothed() if sample.source else sample
    lru, adaptive = (
        simulator.run(smooth, Setup(name, capacity)).creation_seconds
        for name in ("lru", "adaptive")
    )
    return 1 - adaptive / lru if lru else 0.0
