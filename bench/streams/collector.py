"""Gather a file's lookups into a stream, and estimate what the file leaves out."""

from __future__ import annotations

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache.backends.onednn import footprint
from primitive_cache.bench.frameworks import UNNAMED, front_of
from primitive_cache.bench.streams.log_line import MARKERS
from primitive_cache.bench.streams.stream import Floats, Ints, Stream, families_of
from primitive_cache.caching.events import Bounds
from primitive_cache.errors import InputError

MOST_LOOKUPS = 50_000_000
# Keys past these limits are still told apart, by a 62-bit hash, but their text is not kept.
_MOST_NAMES, _MOST_NAME_CHARACTERS = 200_000, 48 << 20

# Typical seconds to create a primitive, by kind, in the bundled streams.
_USUAL_COSTS = {"convolution": 2e-4, "deconvolution": 2e-4, "inner_product": 3e-4, "matmul": 3e-4}
USUAL_COST = 1e-4
_CHUNK = 1 << 18
_FEW = 100  # So many `exec` lines without a `create` line prove nothing: logging may begin late.


class Collector:
    """Gathers a stream in compact columns. A negative cost or size stands for an unknown one."""

    def __init__(
        self, name: str, limit: int | None, warnings: list[str], framework: str = ""
    ) -> None:
        self.name = name
        self.warnings = warnings
        self.framework = framework
        self.source = ""
        self.processes = 0
        #: Whether oneDNN was built without a cache, and whether it runs on a framework's threads.
        self.uncached = self.is_on_pool = False
        #: Whether `runs` has an item for each execution, and not only sums.
        self.has_order = True
        self.is_partial = False
        self.bounds: Bounds | None = None
        self.numbers: dict[str, int] = {}
        self.lookups, self.costs, self.nbytes = array("q"), array("d"), array("q")
        self.runs, self.run_seconds = array("q"), array("d")
        #: The lookups and runs so far, and the resident bytes.
        self.rss: list[tuple[int, int, int]] = []
        self.limit = limit
        self._characters = 0

    def number(self, name: str) -> int:
        number = self.numbers.get(name)
        if number is None:
            if len(self.numbers) >= _MOST_NAMES or self._characters > _MOST_NAME_CHARACTERS:
                return hash(name) & (2**62 - 1) | 2**62
            number = self.numbers[name] = len(self.numbers)
            self._characters += len(name)
        return number

    def has_enough(self) -> bool:
        count = len(self.lookups) or len(self.runs)
        if max(len(self.lookups), len(self.runs)) > MOST_LOOKUPS:
            raise InputError(f"has more than {MOST_LOOKUPS:,} lookups: read a part with --limit")
        # A log's first `create` line may come after `exec` lines, if logging began late.
        return self.limit is not None and count >= self.limit + (0 if self.lookups else 10_000)

    def finish(self, per_lookup: bool = False) -> Stream:
        """Build the stream. Unless `per_lookup`, only misses have a cost; a key gets their mean."""
        only_runs = not self.lookups
        if only_runs and not self.runs:
            raise InputError(
                "has no lookups. Record some with `primitive-cache record -o FILE -- COMMAND`, or "
                "run the program with ONEDNN_VERBOSE=profile_create,profile_exec and save its "
                "output. A table needs a column of sizes, or one called `key`"
            )
        is_behind = self._is_behind_a_cache()
        if self.processes > 1:
            self.warnings.append(
                f"the lookups of {self.processes} processes are mixed, though each has a cache of "
                "its own. That overstates the reuse: record one process, if you can"
            )
        ids, runs, count = self._renumber()
        ids = runs if only_runs else ids
        lookups = runs if is_behind else ids
        names = list(self.numbers)
        kernels: Any = (
            np.bincount(runs, np.frombuffer(self.run_seconds), count) if len(runs) else None
        )
        del runs, self.numbers, self.run_seconds
        given = np.full(len(ids), -1.0) if only_runs else np.frombuffer(self.costs)
        given_bytes = np.frombuffer(self.nbytes, np.int64) if self.nbytes else None
        known = given >= 0
        # PaddlePaddle keeps only some kinds itself, and asks oneDNN's cache for the others.
        creations = int(known.sum()) if self.framework == "paddle" else len(ids)
        if only_runs:
            self.warnings.append(
                "the log has only exec lines: each counts as a lookup, and creation costs are "
                f"estimated. {self.source.upper()}_VERBOSE=2 logs the real ones"
            )
        elif not known.any():
            self.warnings.append("the stream has no creation times, so costs are estimated")

        families = families_of(names, count)
        costs = _means(ids, given, count)
        for (kind, _, _), members in families.items():
            part = costs[members]
            if (unknown := part < 0).any():
                usual = _USUAL_COSTS.get(kind, USUAL_COST)
                part[unknown] = usual if unknown.all() else np.median(part[~unknown])
                costs[members] = part
        costs = _spread(costs, lookups, given if per_lookup else None)
        del given, self.costs, part

        sizes = _means(ids, given_bytes, count)
        for (kind, implementation, _), members in families.items():
            if kind or self.source in MARKERS:
                estimate = footprint.of_primitive(kind, implementation)
                sizes[members] = np.where(sizes[members] < 0, estimate, sizes[members])
        sizes = sizes.clip(0, out=sizes).astype(np.int64)
        nbytes = _spread(sizes, lookups, given_bytes if per_lookup else None)
        stream = Stream(
            self.name,
            lookups,
            costs,
            nbytes,
            names,
            kernels,
            None if per_lookup or only_runs or is_behind else known,
            [(sample[only_runs or is_behind], sample[2]) for sample in self.rss],
            self.source,
            self.warnings,
            self.framework,
            self.uncached or self.source == "mkldnn",
            creations if is_behind else None,
            self.is_partial,
            bounds=self.bounds,
        )
        return stream.head(self.limit)

    def _is_behind_a_cache(self) -> bool:
        """Whether the `exec` lines are the lookups, since only a framework's misses are created."""
        if self.source not in MARKERS:
            self.framework = ""
            return False
        has_both = bool(self.has_order and self.runs and self.lookups)
        is_repeated = has_both and len(self.runs) > 2 * len(self.lookups) + _FEW
        if not self.framework and (is_repeated or self.is_on_pool):
            self.framework = UNNAMED
        if self.framework == "mxnet" and self.lookups and not has_both:
            self.is_partial = True
            self.warnings.append("without exec lines, the stream lacks the hits of MXNet's cache")
        return has_both and bool(front_of(self.framework))

    def _renumber(self) -> tuple[Ints, Ints, int]:
        """Give the keys that have only a hash the next free numbers, in order of appearance."""
        split, named = len(self.lookups), len(self.numbers)
        self.lookups += self.runs
        marks = np.frombuffer(self.lookups, np.int64)
        del self.lookups, self.runs
        ids = marks.astype(np.int32)
        hashed = np.flatnonzero(marks >= named).astype(np.int32)
        marks = marks[hashed]
        order = np.argsort(marks, kind="stable").astype(np.int32)
        marks.sort()
        starts = np.ones(len(marks), bool)
        np.not_equal(marks[1:], marks[:-1], out=starts[1:])
        del marks
        ranks = np.empty(np.count_nonzero(starts), np.int32)
        ranks[np.argsort(order[starts])] = np.arange(named, named + len(ranks), dtype=np.int32)
        ids[hashed[order]] = ranks[np.cumsum(starts, dtype=np.int32) - 1]
        return ids[:split], ids[split:], named + len(ranks)


def _means(ids: Ints, values: NDArray[Any] | None, count: int) -> Floats:
    """Return each key's mean over its known values, or -1."""
    sums, seen = np.zeros(count), np.zeros(count, np.int32)
    for at in range(0, 0 if values is None else len(ids), _CHUNK):  # Chunks keep the peak low.
        part = np.asarray(values)[at : at + _CHUNK]
        keys = ids[at : at + _CHUNK][part >= 0]
        np.add.at(sums, keys, part[part >= 0].astype(float))
        np.add.at(seen, keys, np.int32(1))
    np.divide(sums, seen, out=sums, where=seen > 0)
    sums[seen == 0] = -1
    return sums


def _spread(per_key: NDArray[Any], ids: Ints, given: NDArray[Any] | None) -> NDArray[Any]:
    """Return a value per lookup: the given one where there is one, and else its key's."""
    values = per_key[ids]
    if given is not None:
        np.copyto(values, given, where=given >= 0)
    return values
