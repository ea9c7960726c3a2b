"""The cache's own time and memory. These need no PyTorch."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from time import perf_counter

import cachetools
import numpy as np

import primitive_cache as pc
from primitive_cache.bench.speed.timing import race, rss, show
from primitive_cache.bench.text import mebibytes, seconds

_KEYS = [("conv", (1, 64, n, n)) for n in range(200)]
_TURNS, _TURN = 40, 5000


def _hits(cache: pc.PrimitiveCache) -> Callable[[], None]:
    def run() -> None:
        for key in _KEYS:
            cache.get_or_create(key, object)

    return run


def lookups() -> None:
    peer = cachetools.cached(cachetools.LRUCache(1024), lock=threading.Lock())(lambda key: object())

    def theirs() -> None:
        for key in _KEYS:
            peer(key)

    caches = {
        "default": pc.PrimitiveCache(),
        "lru at 1,024": pc.PrimitiveCache(size=1024, policy="lru"),
        "adaptive at 1,024": pc.PrimitiveCache(size=1024),
    }
    base, *times = race(theirs, *map(_hits, caches.values()), seconds=0.5)
    rows = [
        (name, seconds(t / len(_KEYS)), f"{base / t:.1f}")
        for name, t in zip(caches, times, strict=True)
    ]
    show("A get_or_create hit", ("cache", "time", "x cachetools.cached with a lock"), rows)


def _half_misses(size: int, costs: Sequence[float | None]) -> list[float]:
    """Return the mean time of a lookup under LRU and under the default policy, which take turns."""
    caches = [pc.PrimitiveCache(size=size, policy=policy) for policy in ("lru", "adaptive")]
    turns = np.random.default_rng(0).integers(0, 2 * size, (_TURNS, _TURN)).tolist()
    times = np.zeros((_TURNS + 1, 2))
    for turn, keys in enumerate([range(size + 1), *turns]):
        for rival, cache in enumerate(caches):
            start = perf_counter()
            for key in keys:
                cache.get_or_create(key, object, cost_seconds=costs[key])
            times[turn, rival] = perf_counter() - start
    return list(times[1:].mean(0) / _TURN)


def bookkeeping() -> None:
    """With cheap values `adaptive` is LRU. With uneven costs, its shadows run all the time."""
    uneven = np.random.default_rng(0).lognormal(-8, 0.5, 200_000).tolist()
    rows = []
    for name, costs in (("measured, under 1 us", [None] * len(uneven)), ("given, uneven", uneven)):
        for size in (1000, 100_000):
            lru, ours = _half_misses(size, costs)
            rows.append((name, f"{size:,}", seconds(lru), seconds(ours), f"{ours / lru:.2f}"))
    header = "costs", "size", "lru", "adaptive", "ratio"
    show("A lookup in a full cache, half of them misses", header, rows)


def caching() -> None:
    x, w = np.ones((1, 8, 8, 8), np.float32), np.ones((8, 8, 3, 3), np.float32)
    on, off = pc.PrimitiveCache(), pc.PrimitiveCache(size=0)
    rows = []
    for layer, data in (
        (pc.Conv2d(w, padding=1), x),
        (pc.Linear(np.ones((64, 64), np.float32)), x.reshape(8, 64)),
    ):

        def under(
            cache: pc.PrimitiveCache, layer: pc.Conv2d | pc.Linear = layer, data: object = data
        ) -> None:
            with pc.use(cache):
                for _ in range(20):
                    layer(data)

        cached, uncached = race(lambda: under(on), lambda: under(off))
        rows.append(
            (
                type(layer).__name__,
                seconds(cached / 20),
                seconds(uncached / 20),
                f"{uncached / cached:.0f}",
            )
        )
    show("A small call", ("layer", "cached", "cache off", "ratio"), rows)


def flatness() -> None:
    def growth(call: Callable[[int], object], early: int, late: int) -> tuple[str, str]:
        marks = []
        for start, stop in itertools.pairwise((0, early, late)):
            for index in range(start, stop):
                call(index)
            marks.append(rss())
        return f"{early:,} to {late:,}", mebibytes(marks[1] - marks[0])

    conv = pc.Conv2d(np.ones((32, 16, 3, 3), np.float32), padding=1)
    with pc.use(pc.PrimitiveCache(size=64)):
        shapes = growth(
            lambda n: conv(np.ones((1, 16, 8 + n % 71, 8 + n // 71), np.float32)), 500, 5000
        )
    automatic = pc.PrimitiveCache()
    keys = growth(lambda n: automatic.get_or_create(n, lambda: bytearray(50_000)), 10_000, 100_000)
    rows = [
        ("convolution shapes at size 64", *shapes),
        ("keys that never return, under auto", *keys),
    ]
    show("RSS", ("distinct", "between", "growth"), rows)
