"""One result of the benchmark."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from primitive_cache.bench.streams.stream import Floats, Ints
from primitive_cache.caching.ledger import Size
from primitive_cache.policies import Policy

#: Rows that stand beside the policies, and cannot win.
OFF, UNBOUNDED, BELADY = REFERENCES = "off", "unbounded", "belady"
TIMELINE_BINS = 100


class Setup(NamedTuple):
    policy: str | Policy
    size: Size
    max_bytes: int | None = None

    @property
    def label(self) -> str:
        return self.policy if isinstance(self.policy, str) else type(self.policy).__name__

    @property
    def arguments(self) -> dict[str, Any]:
        """What a cache or ledger needs to be this setup."""
        policy = "clear-all" if self.policy in (OFF, UNBOUNDED) else self.policy
        return {"size": self.size, "max_bytes": self.max_bytes, "policy": policy}


class Timings(NamedTuple):
    """Measured live: each miss's key and creation time, and each turn's bookkeeping."""

    keys: Ints
    creations: Floats
    turns: Floats


class Difference(TypedDict):
    """A row's score less a rival's, and the half width of its interval."""

    policy: str
    seconds: float
    margin_seconds: float


@dataclass(frozen=True)
class Row:
    """The fields of `bench --json`, which docs/command-line.md explains."""

    stream: str
    policy: str
    size: Size
    max_bytes: int | None
    mode: str
    lookups: int
    distinct: int
    hits: int
    misses: int
    evictions: int
    creation_seconds: float
    avoidable_seconds: float
    bookkeeping_seconds: float | None
    peak_entries: int
    peak_nbytes: int | None
    total_seconds: float | None = None
    p50_seconds: float | None = None
    p99_seconds: float | None = None
    peak_rss_bytes: int | None = None
    unbuilt_lookups: int | None = None
    unbuilt: dict[str, int] | None = None
    pooled_creation_seconds: float | None = None
    differences: list[Difference] | None = None
    _timeline: list[int] = field(default_factory=list, repr=False)
    #: The lookups whose kernels were too large to run.
    _unrun: int = field(default=0, repr=False)
    _timings: Timings | None = field(default=None, repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        # A simulated row repeats exactly, but for its bookkeeping, on which differences depend.
        return fields if self.mode == "live" else fields | {"differences": None}

    @property
    def score(self) -> float:
        """What ranks the policies. Kernel time is the same for all, and noisy."""
        pooled = self.pooled_creation_seconds
        return (self.creation_seconds if pooled is None else pooled) + (
            self.bookkeeping_seconds or 0.0
        )
