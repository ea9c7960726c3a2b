"""The report's figures. No text from a stream goes into them."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from primitive_cache.bench.results import BELADY, UNBOUNDED, Row
from primitive_cache.bench.streams.stream import Stream

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = {
    "adaptive": "#D55E00",
    "lru": "#0072B2",
    "evict-one": "#009E73",
    "clear-all": "#CC79A7",
    "s3-fifo": "#E69F00",
    "greedy-dual": "#56B4E9",
    "lfu": "#8C6D31",
    "fifo": "#7B68A6",
    BELADY: "#000000",
    "oneDNN's LRU": "#003B5C",
}
_GREY = "#777777"
_COUNT = "{x:,.0f}"


def _axes(title: str, x: str, y: str) -> Axes:
    axes = Figure(figsize=(8, 3.8), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _svg(axes: Axes) -> bytes:
    figure = axes.get_figure(root=True)
    assert figure is not None
    for label in figure.legend(loc="outside right center", frameon=False).get_texts():
        label.set_parse_math(False)
    axes.xaxis.set_major_formatter(StrMethodFormatter(_COUNT))
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _sizes(axes: Axes, capacity: int) -> None:
    axes.set_xscale("log", base=2)
    if capacity:
        axes.axvline(capacity, color=_GREY, linestyle="--", label=f"advised: {capacity:,}")


def creation_by_size(
    sizes: Sequence[int], curves: dict[str, list[float]], least: float, capacity: int
) -> bytes:
    axes = _axes("Creation time against size (simulated)", "entries", "seconds")
    for policy, seconds in curves.items():
        style = {"color": _COLOURS.get(policy), "linestyle": ":" if policy == BELADY else "-"}
        axes.plot(sizes, seconds, marker="o", markersize=3, label=policy, **style)  # type: ignore[arg-type]
    axes.axhline(least, color=_GREY, linewidth=1, label="unavoidable")
    _sizes(axes, capacity)
    if least > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    return _svg(axes)


def misses_over_time(rows: Sequence[Row], size: object) -> bytes:
    axes = _axes(f"Misses over time, at size {size}", "lookups", "misses so far")
    for row in rows:
        totals = np.cumsum([0, *row._timeline])
        colour = _GREY if row.policy == UNBOUNDED else _COLOURS.get(row.policy)
        style = ":" if row.policy == BELADY else "-"
        axes.plot(
            np.linspace(0, row.lookups, len(totals)), totals, style, color=colour, label=row.policy
        )
    axes.yaxis.set_major_formatter(StrMethodFormatter(_COUNT))
    return _svg(axes)


def memory_by_size(sizes: Sequence[int], entry_bytes: float, distinct: int, capacity: int) -> bytes:
    axes = _axes("Memory held by the entries (estimated)", "entries", "MiB")
    held = np.minimum(sizes, distinct) * entry_bytes / 2**20
    axes.plot(sizes, held, marker="o", markersize=3, color=_COLOURS["lru"], label="any policy")
    _sizes(axes, capacity)
    return _svg(axes)


def rss_by_misses(stream: Stream) -> bytes:
    assert stream.missed is not None
    axes = _axes("Resident memory against misses (measured)", "misses so far", "MiB")
    lookups, nbytes = np.transpose(stream.rss)
    misses = np.searchsorted(np.flatnonzero(stream.missed), lookups)
    axes.plot(misses, nbytes / 2**20, color=_COLOURS["lru"], label="RSS")
    axes.set_ylim(bottom=0)
    return _svg(axes)
