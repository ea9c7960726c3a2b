"""What an optimized model runs on our kernels, what it does not, and why."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypedDict

from primitive_cache.torch import stored

_MOST_NAMES, _MOST_REASONS = 4, 32
_LITTLE, _USUAL = 0.5, 3

#: Who multiplies by a weight, until a call has shown it. An "unknown" one may be in no product.
Expectation = Literal["ours", "pytorch", "ours if captured", "unknown"]


class Stats(TypedDict):
    """A summary as data. docs/pytorch.md describes the fields."""

    share: float
    plans: int
    single_layers: int
    winograd_plans: int
    unpadded_plans: int
    padding: list[str]
    precisions: dict[str, list[str]]
    captures: list[str]
    loaded_captures: int
    is_sealed: bool
    longest_capture_seconds: float
    fallbacks: dict[str, int]
    cuts: dict[str, int]
    within_plans: dict[str, int]
    kept_by_pytorch: dict[str, list[str]]
    compared_weights: list[str]
    fusions: dict[str, int]
    layers: dict[str, list[str]]


class Report:
    """Threads count without a lock, so a count may fall short.

    Pickles hold these attributes. One that is added needs a default, and none may be renamed.
    """

    def __init__(self) -> None:
        #: The options of `optimize` that captures and layers need. None is float32.
        self.precision: str | None = None
        self.skips_padding = False
        #: That of each weight that we have multiplied by, if a lower one was asked for.
        self.precisions: dict[str, str] = {}
        #: Why padded positions are computed.
        self.padding: list[str] = []
        #: The names of modules, by what was done with them.
        self.layers: dict[str, list[str]] = {}
        #: The elements of each matrix or filter, by the name of its parameter.
        self.sizes: dict[str, float] = {}
        self.expected: dict[str, Expectation] = {}
        #: For a parameter with several names, the first.
        self.first_names: dict[str, str] = {}
        #: PyTorch's operation that multiplies by a weight, "" for ours, or None if none does.
        self.keepers: dict[str, str | None] = {}
        self.compared: set[str] = set()
        #: These three have the counts of each captured module, by its name.
        self.fusions: dict[str, dict[str, int]] = {}
        self.cuts: dict[str, dict[str, int]] = {}
        self.within_plans: dict[str, dict[str, int]] = {}
        self.fallbacks: dict[str, int] = {}
        #: The reason for each.
        self.captures: list[str] = []
        self.longest_capture = 0.0
        self.plans = self.winograd_plans = self.unpadded_plans = self.layer_calls = 0
        self.has_warned = False
        #: The captures that ran out of time.
        self.overruns = 0
        #: The graphs that came from the folder.
        self.loaded = 0
        self.is_sealed = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no graphs, so it must be able to capture."""
        return stored.restore, ("report", vars(self) | {"is_sealed": False})

    def __setstate__(self, old: dict[str, Any]) -> None:
        """Read the attributes that release 644a6ae pickled."""
        Report.__init__(self)
        self.layers, self.has_warned = old["_layers"], old["_has_warned"]
        self.sizes = {"ours": old["_share"], "the rest": 1 - old["_share"]}
        self.expected = {"ours": "ours", "the rest": "pytorch"}
        self.fusions, self.fallbacks = {"": dict(old["_fusions"])}, dict(old["_fallbacks"])
        self.captures = ["it was called before it was saved"] * old["captures"]
        self.longest_capture = old["longest_capture"]
        self.plans, self.layer_calls = old["plans"], old["layer_calls"]

    def saw(self, name: str, size: int, keeper: str | None, is_final: bool = False) -> None:
        """Note who multiplied by a weight. Unless `is_final`, any graph that plans it counts."""
        name = self.first_names.get(name, name)
        if self.keepers.get(name) == "" and not is_final:
            return
        if keeper is not None or self.expected.get(name) == "unknown":
            self.sizes[name] = size
            self.keepers[name] = self.keepers.get(name) if keeper is None else keeper

    def compares(self, name: str, is_compared: bool) -> None:
        name = self.first_names.get(name, name)
        (self.compared.add if is_compared else self.compared.discard)(name)

    def multiplies(self, name: str, precision: str | None) -> None:
        if self.precision:
            self.precisions[self.first_names.get(name, name)] = precision or "float32"

    def note_padding(self, note: str) -> None:
        self.padding = list(dict.fromkeys([*self.padding, note]))

    def lowered(self, name: str, *counts: Counter[str]) -> None:
        """A module's graphs mostly repeat each other, so the largest count of each kind is kept."""
        for kept, new in zip((self.fusions, self.cuts, self.within_plans), counts, strict=True):
            kept[name] = dict(Counter(kept.get(name)) | new)

    def findings(self, name: str) -> tuple[Any, ...]:
        """Return what the graphs of a module have told so far."""
        prefix = f"{name}.".lstrip(".")
        seen = [
            (k, self.sizes[k], v) for k, v in self.keepers.copy().items() if k.startswith(prefix)
        ]
        counts = [Counter(each.get(name)) for each in (self.fusions, self.cuts, self.within_plans)]
        return name, seen, counts, dict(self.precisions), self.padding

    def adopt(self, findings: tuple[Any, ...]) -> None:
        name, seen, counts, precisions, padding = findings
        for weight in seen:
            self.saw(*weight)
        self.lowered(name, *counts)
        self.precisions |= precisions
        for note in padding:
            self.note_padding(note)

    def did_not_keep(self, name: str, reason: str) -> None:
        note = f"did not keep a capture on disk, because {reason}"
        self.layers[note] = list(dict.fromkeys([*self.layers.get(note, ()), name]))

    def captured(self, reasons: list[str], seconds: float) -> None:
        self.captures = [*self.captures, *reasons]
        self.longest_capture = max(self.longest_capture, seconds)
        kept = Counter[str]()
        for name, keeper in self.keepers.copy().items():
            kept[keeper or ""] += int(self.sizes[name]) if keeper else 0
        if kept.total() > _LITTLE * sum(self.sizes.values()):
            self.warn_of_idleness(
                f"most weights go to PyTorch's {kept.most_common(1)[0][0]}",
                "use float32 linear layers, convolutions, LSTM and GRU, or keep the original model",
            )

    def fell_back(self, reason: str, cure: str | None = None) -> None:
        """With a cure, warn if nothing has run on our kernels yet."""
        is_listed = reason in self.fallbacks or len(self.fallbacks) < _MOST_REASONS
        listed = reason if is_listed else "of other reasons"
        self.fallbacks[listed] = self.fallbacks.get(listed, 0) + 1
        if cure and not (self.plans or self.layer_calls):
            self.warn_of_idleness(reason, cure)

    def refused(self, reason: str) -> None:
        """Count a plan that did not run. One odd request is no cause for a warning."""
        is_usual = self.fallbacks.get(reason, 0) >= _USUAL
        self.fell_back(reason, "try fuse=False" if is_usual else None)

    def warn_if_idle(self, cause: str, cure: str) -> None:
        if self._share() < _LITTLE:
            self.warn_of_idleness(cause, cure)

    def warn_of_idleness(self, cause: str, cure: str) -> None:
        self.warn(
            f"little or nothing of this model runs on primitive-cache's kernels, because "
            f"{cause}: {cure}"
        )

    def warn_of_single_layers(self, cause: str) -> None:
        self.warn(f"this model runs layer by layer, because {cause}: upgrade primitive-cache")

    def warn(self, message: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=5)

    def _share(self) -> float:
        has_run = self.plans or self.layer_calls
        if not has_run and (self.fallbacks or self.captures):
            return 0.0
        ours = total = 0.0
        for name, size in self.sizes.copy().items():
            if name in self.keepers:
                is_counted, is_ours = self.keepers[name] is not None, self.keepers[name] == ""
            else:
                expected = self.expected.get(name)
                is_counted = bool(has_run) or expected != "unknown"
                is_ours = expected == "ours" or (expected == "ours if captured" and not has_run)
            ours, total = ours + size * is_ours, total + size * is_counted
        return ours / total if total else 0.0

    def stats(self) -> Stats:
        return Stats(
            share=self._share(),
            plans=self.plans,
            single_layers=self.layer_calls,
            winograd_plans=self.winograd_plans,
            unpadded_plans=self.unpadded_plans,
            padding=list(self.padding),
            precisions=_names_by_value(self.precisions),
            captures=list(self.captures),
            loaded_captures=self.loaded,
            is_sealed=self.is_sealed,
            longest_capture_seconds=self.longest_capture,
            fallbacks=dict(Counter(self.fallbacks.copy()).most_common()),
            cuts=_totals(self.cuts),
            within_plans=_totals(self.within_plans),
            kept_by_pytorch=_names_by_value(self.keepers),
            compared_weights=sorted(self.compared.copy()),
            fusions=_totals(self.fusions),
            layers={note: list(names) for note, names in self.layers.items()},
        )

    def __str__(self) -> str:
        return "\n".join(_lines(self.stats()))


@stored.restores("report")
def _restore(attributes: dict[str, Any]) -> Report:
    vars(report := Report()).update(attributes)
    return report


def _names_by_value(values: Mapping[str, str | None]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, value in dict(values).items():  # A copy, since another thread may add one.
        if value:
            names.setdefault(value, []).append(name)
    return names


def _totals(counts: dict[str, dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, list(counts.values())), Counter[str]()))


def _listed(names: list[str]) -> str:
    shown = [name or "the model itself" for name in names[:_MOST_NAMES]]
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return f"[{len(names)}]: {', '.join(shown)}{more}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _lines(s: Stats) -> Iterator[str]:
    yield f"{s['share']:.0%} of the products, by their weights, run on primitive-cache's kernels"
    yield f"ran {_counted(s['plans'], 'plan')} and {_counted(s['single_layers'], 'single layer')}"
    if captures := s["captures"]:
        seconds = s["longest_capture_seconds"]
        yield f"captured {_counted(len(captures), 'graph')}, the longest wait {seconds:.1f} s"
    if s["loaded_captures"]:
        yield f"loaded {_counted(s['loaded_captures'], 'graph')} from PRIMITIVE_CACHE_DIR"
    if s["is_sealed"]:
        yield "is sealed, and captures nothing more"
    for reason, count in s["fallbacks"].items():
        yield f"fell back {_counted(count, 'time')}, because {reason}"
    for number, reason in enumerate(captures, 1):
        yield f"made graph {number}, because {reason}"
    for precision, names in s["precisions"].items():
        reason = ", since a lower precision would gain nothing" * (precision == "float32")
        yield f"multiplies in {precision}{reason} {_listed(names)}"
    if s["unpadded_plans"]:
        yield f"left padded positions out of {_counted(s['unpadded_plans'], 'plan')}"
    yield from s["padding"]
    for cut, count in s["cuts"].items():
        yield f"cut a plan at {cut} [{count}]"
    for node, count in s["within_plans"].items():
        yield f"let PyTorch run within a plan: {node} [{count}]"
    for keeper, names in s["kept_by_pytorch"].items():
        yield f"left weights to PyTorch's {keeper} {_listed(names)}"
    if s["winograd_plans"]:
        yield f"used Winograd's method in {_counted(s['winograd_plans'], 'plan')}"
    if names := s["compared_weights"]:
        yield f"compares weights at each call, because their memory is shared {_listed(names)}"
    for kind, count in s["fusions"].items():
        yield f"fused {kind} [{count}]"
    for note, names in s["layers"].items():
        yield f"{note} {_listed(names)}"
    if not s["layers"]:
        yield "found no convolution or linear layer"
