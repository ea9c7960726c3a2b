"""The default policy beside LRU: live on the whole real streams, and on streams it has not seen."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from statistics import mean

from primitive_cache.bench import comparison
from primitive_cache.bench.replay import live
from primitive_cache.bench.results import Setup
from primitive_cache.bench.simulation import simulator
from primitive_cache.bench.speed.timing import show
from primitive_cache.bench.streams import catalog

_LIVE_SIZES, _SIMULATED_SIZES = (64, 256), (64, 256, 1024)
_RIVALS = "lru", "adaptive"


def measured() -> None:
    """Create every primitive, but run none: the kernels would add a quarter of an hour."""
    rows, ratios = [], []
    for name in catalog.REAL:
        stream = catalog.load(name)
        for size in _LIVE_SIZES:
            setups = [Setup(policy, size) for policy in _RIVALS]
            lru, ours = comparison.compared(live.run_together(stream, setups, "idle", id))
            ratios.append(ours.score / lru.score)
            margin = (ours.differences or [])[0]["margin_seconds"] / lru.score
            shares = (f"{(r.bookkeeping_seconds or 0) / lru.score:.3f}" for r in (lru, ours))
            rows.append((name, str(size), f"{ratios[-1]:.3f}", f"{margin:.3f}", *shares))
    rows.append(("mean", "", f"{mean(ratios):.3f}", "", "", ""))
    header = "stream", "size", "adaptive", "+/-", "LRU's bookkeeping", "adaptive's"
    show("Creation at pooled prices plus bookkeeping, over LRU's", header, rows)


def _avoidable(title: str, sources: Iterable[str | Path]) -> None:
    rows, ratios = [], []
    for source in sources:
        stream, cells = catalog.load(source).smoothed(), []
        for size in _SIMULATED_SIZES:
            lru, ours = (simulator.run(stream, Setup(p, size)).avoidable_seconds for p in _RIVALS)
            ratios += [ours / lru] if lru else []
            cells.append(f"{ours / lru:.3f}" if lru else "-")
        rows.append((Path(source).name, *cells))
    rows.append(("mean", "", "", f"{mean(ratios):.3f}"))
    show(
        f"Simulated avoidable time over LRU's, {title}",
        ("stream", *map(str, _SIMULATED_SIZES)),
        rows,
    )


def simulated() -> None:
    _avoidable("on the streams that it was tuned on", catalog.REAL)
    _avoidable("on held-out streams", sorted(Path(__file__).parent.glob("held_out_streams/*")))
