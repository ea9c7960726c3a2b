"""Recordings. One from the command `record` may hold oneDNN's log beside our caches' lookups."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from primitive_cache.bench.frameworks import FRAMEWORKS, UNNAMED
from primitive_cache.bench.streams.collector import Collector
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.caching.events import Bounds
from primitive_cache.recordings import jsonl
from primitive_cache.recordings.jsonl import SOURCE, Batch
from primitive_cache.recordings.textfile import Block


def read(blocks: Iterator[Block], main: Collector) -> list[Stream]:
    own = Collector(main.name, main.limit, [])
    own.source, main.has_order = SOURCE, False
    settings: dict[object, Bounds] = {}
    for batch, names in jsonl.read(blocks, main.warnings):
        settings |= {each.setting: each for each in itertools.starmap(Bounds, batch.caches)}
        if batch.framework in FRAMEWORKS and main.framework not in ("", batch.framework):
            main.warnings.append(f"it was recorded from {batch.framework}, not {main.framework}")
        _add(own if batch.own else main, batch, names)
        if batch.crash:
            main.warnings.append(
                f"the program failed with status {batch.crash}, so its work may be cut short"
            )
        started = [collector for collector in (own, main) if collector.lookups]
        if started and all(collector.has_enough() for collector in started):
            break
    if len(settings) == 1:
        (own if own.lookups else main).bounds = settings.popitem()[1]
    if not main.lookups and not main.has_order:
        del main.runs[:]  # These are sums over a batch, which cannot stand in for lookups.
    if not own.lookups:
        return [main.finish()]
    own.warnings += main.warnings
    if not (main.lookups or main.runs):
        return [own.finish()]
    main.name += f" (the lookups of {FRAMEWORKS.get(main.framework, FRAMEWORKS['onednn']).title})"
    return [own.finish(), main.finish()]


def _add(collector: Collector, batch: Batch, names: dict[int, str]) -> None:
    if not batch.own:
        collector.source = batch.source or collector.source
    if batch.framework in (*FRAMEWORKS, UNNAMED):
        collector.framework = collector.framework or str(batch.framework)
    collector.uncached |= batch.uncached
    collector.processes = max(collector.processes, batch.processes)
    mentioned = dict.fromkeys(batch.lookups + batch.runs) | (sums := dict(batch.kernels))
    numbers = {number: collector.number(names[number]) for number in mentioned}
    start = len(collector.lookups)
    collector.lookups.extend(map(numbers.__getitem__, batch.lookups))
    collector.costs.extend([-1.0] * len(batch.lookups))
    collector.nbytes.extend([-1] * len(batch.lookups))
    for position, seconds, nbytes in batch.misses:
        collector.costs[start + position] = seconds
        collector.nbytes[start + position] = -1 if nbytes is None else nbytes
    collector.has_order |= bool(batch.runs)
    counts = Counter(runs := batch.runs or list(sums))
    collector.runs.extend(map(numbers.__getitem__, runs))
    collector.run_seconds.extend(sums.get(number, 0.0) / counts[number] for number in runs)
    if batch.rss is not None:
        collector.rss.append((len(collector.lookups), len(collector.runs), batch.rss))
