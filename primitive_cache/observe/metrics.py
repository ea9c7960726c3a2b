"""A collector for prometheus_client, which the extra `metrics` installs."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from primitive_cache import accounting
from primitive_cache.caching import context
from primitive_cache.caching.cache import PrimitiveCache

__all__ = ["Collector"]

_COUNTERS = {
    "hits": "Lookups that found an entry.",
    "misses": "Lookups that had to create one.",
    "evictions": "Entries dropped to stay within the bounds.",
    "creation_seconds": "Time spent creating entries.",
    "shared_hits": "Shared primitives that a new entry found.",
    "shared_misses": "Shared primitives that had to be created.",
    "promotions": "Entries that left shared primitives for their own.",
}
_GAUGES = {
    "entries": ("entries", "Entries held."),
    "size": ("size", "The present bound on entries; -1 is unbounded."),
    "bytes": ("nbytes", "Estimated size of the entries."),
    "shared_entries": ("shared_entries", "Shared primitives held."),
    "shared_bytes": ("shared_nbytes", "Their part of the estimated size."),
    "peak_bytes": ("peak_nbytes", "The highest that has been."),
}


class Collector(registry.Collector):
    """Reports `cache` (by default, the one in use at each scrape) and this process's memory."""

    def __init__(self, cache: PrimitiveCache | None = None) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        stats = self._cache.stats() if self._cache else context.stats()
        for field, text in _COUNTERS.items():
            yield CounterMetricFamily(f"primitive_cache_{field}", text, getattr(stats, field))
        for name, (field, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"primitive_cache_{name}", text, getattr(stats, field))
        kinds = accounting.memory()._asdict()
        del kinds["total"]  # A sum over the label must not count anything twice.
        for name, field in (("memory_bytes", "current"), ("memory_peak_bytes", "peak")):
            family = GaugeMetricFamily(
                f"primitive_cache_{name}", f"The {field} bytes held.", labels=["kind"]
            )
            for kind, usage in kinds.items():
                family.add_metric([kind], getattr(usage, field))
            yield family
