"""Backends turn a descriptor into a plan that runs on one kind of array. They know no cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol


class Packing(Protocol):
    """The layout in which a plan wants a layer's weights."""

    @property
    def name(self) -> str:
        """Equal for layouts that are interchangeable."""

    @property
    def nbytes(self) -> int: ...

    def pack(self, weight: Any) -> Packed:
        """Copy row-major weights into this layout."""


class Packed(Protocol):
    """Weights in a backend's layout, counted in `pc.memory()` while this object lives."""

    @property
    def array(self) -> Any: ...


class Plan(Protocol):
    """The compiled form of one descriptor. Any number of threads may run it at once."""

    @property
    def nbytes(self) -> int:
        """What the plan holds; partly an estimate."""

    @property
    def packing(self) -> Packing | None: ...

    @property
    def implementation(self) -> str:
        """The names of the kernels, for reports."""

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        """Run on the call's arrays, in slot order. Return `out`, or else a new array."""
