"""What an optimized model runs on our kernels, what it does not, and why."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_MOST_NAMES, _MOST_REASONS = 4, 32
_LITTLE, _USUAL = 0.5, 3


class Report:
    """Threads count without a lock, so a count may fall short."""

    def __init__(self, layers: Mapping[str, list[str]] | None = None, share: float = 0.0) -> None:
        #: The names of modules, by what was done with them.
        self._layers = layers or {}
        self._share = share
        self._weights: dict[str, tuple[int, str | None]] = {}
        self._fusions: Counter[str] = Counter()
        self._fallbacks: Counter[str] = Counter()
        self._has_warned = False
        self.plans = self.layer_calls = self.captures = 0
        self.longest_capture = 0.0

    def saw(self, name: str, size: int, keeper: str | None) -> None:
        """Note a product's weights in a captured graph. `keeper` is PyTorch's operation, if any."""
        if keeper is None or name not in self._weights:
            self._weights[name] = size, keeper

    def fused(self, kinds: Counter[str]) -> None:
        self._fusions += kinds

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Leave out the fusions of a graph that only repeats another for a size."""
        counted = self._fusions.copy()
        try:
            yield
        finally:
            self._fusions = counted

    def captured(self, seconds: float, graphs: int = 1) -> None:
        self.captures += graphs
        self.longest_capture = max(self.longest_capture, seconds)
        kept = Counter[str]()
        for size, keeper in self._weights.values():
            kept[keeper or ""] += size
        if total := kept.total():
            self._share = kept.pop("", 0) / total
            if self._share < _LITTLE:
                self.warn(
                    f"most weights go to PyTorch's {kept.most_common(1)[0][0]}",
                    "use float32 Linear, Conv1d and Conv2d layers, or keep the original model",
                )

    def fell_back(self, reason: str, cure: str | None = None) -> None:
        """With a cure, warn if nothing has run on our kernels yet."""
        is_listed = reason in self._fallbacks or len(self._fallbacks) < _MOST_REASONS
        self._fallbacks[reason if is_listed else "of other reasons"] += 1
        if cure and not (self.plans or self.layer_calls):
            self.warn(reason, cure)

    def refused(self, reason: str) -> None:
        """Count a plan that did not run. One odd request is no cause for a warning."""
        is_usual = self._fallbacks[reason] >= _USUAL
        self.fell_back(reason, "try fuse=False" if is_usual else None)

    def warn_if_idle(self, cause: str, cure: str) -> None:
        if self._share < _LITTLE:
            self.warn(cause, cure)

    def warn(self, cause: str, cure: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"little or nothing of this model runs on primitive-cache's kernels, because "
                f"{cause}: {cure}",
                RuntimeWarning,
                stacklevel=4,
            )

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        is_idle = self._fallbacks and not (self.plans or self.layer_calls)
        share = 0 if is_idle else self._share
        yield f"{share:.0%} of the products, by their weights, run on primitive-cache's kernels"
        yield f"ran {self.plans:,} plans and {self.layer_calls:,} single layers"
        if self.captures:
            yield f"captured {self.captures} graphs, the longest wait {self.longest_capture:.1f} s"
        for reason, count in self._fallbacks.copy().most_common():
            yield f"fell back {count:,} times, because {reason}"
        for kind, count in self._fusions.items():
            yield f"fused {kind} [{count}]"
        for note, names in self._layers.items():
            shown = [name or "the model itself" for name in names]
            more = f" and {len(shown) - _MOST_NAMES} more" * (len(shown) > _MOST_NAMES)
            yield f"{note} [{len(shown)}]: {', '.join(shown[:_MOST_NAMES])}{more}"
        if not self._layers:
            yield "found no convolution or linear layer"
