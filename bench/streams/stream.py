"""A stream of lookups in memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primitive_cache.bench.streams.log_line import MARKERS, LogLine
from primitive_cache.caching.events import Bounds
from primitive_cache.recordings import keys

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]


#: Of a table of shapes, so many lookups are used unless the user says how many.
USUAL_LOOKUPS = 500_000


class Origin(NamedTuple):
    """The table of shapes that a stream was made of."""

    #: Says which columns and which model were taken.
    note: str
    rows: int
    #: Whether the file has further rows, which were not read.
    has_more: bool
    #: The lookups up to the end of each row that was used.
    ends: Ints
    #: Whether the lookups were recorded. Then `ends` shares them out evenly.
    is_measured: bool = False

    def part(self, lookups: int) -> str:
        """Say which rows the first `lookups` come from."""
        is_all = lookups >= self.ends[-1]
        used = len(self.ends) if is_all else int(np.searchsorted(self.ends, lookups)) + 1
        if is_all and used == self.rows and not self.has_more:
            return f"all {used:,} rows" if used > 1 else "the one row"
        if used == self.rows and not self.has_more:
            return f"{used:,} rows, the last in part"
        about = "about " * (self.is_measured and not is_all)
        return f"{about}the first {used:,} of {'over ' * self.has_more}{self.rows:,} rows"


@dataclass(frozen=True)
class Stream:
    """Keys are numbered from 0. `ids`, `costs` and `nbytes` have one item per lookup."""

    name: str
    ids: Ints
    costs: Floats
    nbytes: Ints
    #: The text of the keys that have the lowest numbers: as a rule, of all.
    names: list[str]
    #: Per key, the time in its kernel over the whole stream.
    kernels: Floats | None = None
    #: Per lookup, whether the recorded program missed.
    missed: NDArray[np.bool_] | None = None
    #: Samples of (lookups so far, resident bytes).
    rss: list[tuple[int, int]] = field(default_factory=list)
    #: The log's marker (onednn, dnnl or mkldnn), "primitive-cache", or "" if unknown.
    source: str = ""
    warnings: list[str] = field(default_factory=list)
    #: A key of `frameworks.FRAMEWORKS`, or `UNNAMED`, or "" if unknown.
    framework: str = ""
    #: Whether this oneDNN has no cache.
    uncached: bool = False
    #: How often the framework missed, if the lookups are those of its own cache.
    creations: int | None = None
    #: Whether many of the run's lookups are missing.
    is_partial: bool = False
    origin: Origin | None = None
    #: How our cache was set in the recorded run, if it says so and had only one setting.
    bounds: Bounds | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_onednn(self) -> bool:
        return self.source in MARKERS

    @property
    def key_count(self) -> int:
        """One more than the highest key's number."""
        return int(self.ids.max()) + 1

    @property
    def distinct(self) -> int:
        seen = np.zeros(self.key_count, bool)
        seen[self.ids] = True
        return int(np.count_nonzero(seen))

    def key_name(self, key: int) -> str:
        return self.names[key] if key < len(self.names) else f"key {key}"

    def head(self, limit: int | None) -> Stream:
        if limit is None or limit >= len(self):
            return self
        ids, kernels = self.ids[:limit], self.kernels
        count = int(ids.max()) + 1
        if kernels is not None:
            kernels = (
                kernels[:count] * np.bincount(ids) / np.maximum(np.bincount(self.ids)[:count], 1)
            )
        return replace(
            self,
            ids=ids,
            costs=self.costs[:limit],
            nbytes=self.nbytes[:limit],
            names=self.names[:count],
            kernels=kernels,
            missed=None if self.missed is None else self.missed[:limit],
            creations=None,
            rss=[sample for sample in self.rss if sample[0] <= limit],
        )

    def smoothed(self) -> Stream:
        """Give each key the median cost of its kind, implementation and propagation.

        A cost is one noisy timing, and a policy that is billed the very timings it saw looks
        better than it is.
        """
        per_key = np.full(self.key_count, np.nan)
        per_key[self.ids] = self.costs
        for members in families_of(self.names, self.key_count).values():
            if not np.isnan(per_key[members]).all():
                per_key[members] = np.nanmedian(per_key[members])
        return replace(self, costs=per_key[self.ids])


def family(name: str) -> tuple[str, str, str]:
    """Return a key's kind, implementation and propagation, as far as it has them."""
    if name.startswith("[") and (key := keys.decode(name)):
        function = key.options[:1] if key.operator in ("unary", "binary") else ()
        return (str(*function) or key.operator), "", ""
    logged = LogLine.parse(name)
    return ("", "", "") if logged is None else logged[1:4]


def families_of(names: list[str], count: int) -> dict[tuple[str, str, str], Any]:
    members = defaultdict(list)
    for key, name in enumerate(names[:count]):
        members[family(name)].append(key)
    groups: dict[tuple[str, str, str], Any] = {f: np.array(group) for f, group in members.items()}
    if count > len(names):
        groups["", "unnamed", ""] = slice(len(names), count)
    return groups
