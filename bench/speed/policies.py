"""The default policy beside LRU on the whole real streams, with measured times."""

from __future__ import annotations

from statistics import mean

from primitive_cache.bench.replay import live
from primitive_cache.bench.results import Setup
from primitive_cache.bench.speed.timing import show
from primitive_cache.bench.streams import catalog
from primitive_cache.bench.text import seconds

_SIZE = 256


def measured() -> None:
    """Create every primitive, but run none: the kernels would add a quarter of an hour."""
    rows, ratios = [], []
    for name in catalog.REAL:
        setups = Setup("lru", _SIZE), Setup("adaptive", _SIZE)
        stream = catalog.load(name)
        lru, adaptive = live.run_together(stream, setups, "idle", lambda lookups: None)
        ratios.append(adaptive.score / lru.score)
        rows.append((name, seconds(lru.score), seconds(adaptive.score), f"{ratios[-1]:.2f}"))
    rows.append(("mean", "", "", f"{mean(ratios):.2f}"))
    show(f"Creation plus bookkeeping at size {_SIZE}", ("stream", "lru", "adaptive", "ratio"), rows)
