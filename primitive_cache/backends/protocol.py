"""What a backend must offer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from primitive_cache.ir.descriptors import Descriptor
from primitive_cache.ir.key import Place
from primitive_cache.ir.tensors import Tensor
from primitive_cache.ir.tiles import Family, Tile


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


class Packings:
    """Several layouts that one plan wants. In place of the weights, it gets them by name."""

    __slots__ = ("__weakref__", "each", "name", "nbytes")

    def __init__(self, each: Sequence[Packing]) -> None:
        self.each = each
        self.name = repr([packing.name for packing in each])  # Unlike that of any one alone.
        self.nbytes = sum(packing.nbytes for packing in each)


class Plan(Protocol):
    """The compiled form of one descriptor. Any number of threads may run it at once."""

    @property
    def nbytes(self) -> int:
        """What the plan holds; partly an estimate."""

    @property
    def packing(self) -> Packing | Packings | None: ...

    @property
    def implementation(self) -> str:
        """The names of the kernels, for reports."""

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        """Run on the call's arrays, in slot order. Return `out`, or else a new array."""


class Tiling(Protocol):
    """Makes the plans of a family's calls, from their free sizes alone."""

    @property
    def family(self) -> Family: ...

    def plan(self, tiles: list[Tile], size: int, result: Tensor, supply: Supply) -> Plan:
        """`size` is the number of the result's rows."""


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Shared = TypeVar("Shared", bound=_Sized)


class Supply:
    """Where a plan gets the parts that it shares with others. This one keeps nothing."""

    #: The count of the parts that it has created and kept.
    created = 0

    def part(self, key: Hashable, create: Callable[[], Shared]) -> Shared:
        """Return the part for `key`. Its bytes are not those of the plan that uses it."""
        return create()

    def varies(self, family: Hashable, size: int) -> bool:
        """Whether a call of this size should run on parts that serve its whole family."""
        return False

    def may_share(self) -> bool:
        """Whether a plan may run on such parts, though its size has not varied yet."""
        return False

    def remember(self, tiling: Tiling) -> None:
        """Note what served this call, so that one of another size can skip its rule."""

    def promoter(self) -> Callable[[], object]:
        """Return what such a plan calls, once its shape has earned an exact one."""
        return tuple


class Backend(Protocol):
    """One library of kernels, and the kind of array that they run on."""

    #: What messages call it.
    label: str
    #: The most bytes in one array.
    max_bytes: int
    #: The kind under which `pc.memory()` counts a layer's weights.
    weights_kind: int
    #: The DLPack device types whose memory it can use.
    dlpack_types: tuple[int, ...]

    @property
    def xp(self) -> Any:
        """The module of its arrays, with NumPy's `full`, `copyto` and `from_dlpack`."""

    def dtypes(self) -> tuple[str, ...]:
        """Return the names in `ir.dtypes` that it computes in, on this machine."""

    def device_of(self, array: object) -> str | None:
        """Return a name such as "cuda:0", or None if this is not exactly its kind of array."""

    def using(self, device: str) -> AbstractContextManager[object]:
        """Make `device` the current one, on which everything below acts."""

    def place(self) -> Place:
        """Return where a call on this thread would run now."""

    def create(self, descriptor: Descriptor, result: Tensor, supply: Supply) -> Plan:
        """Compile `descriptor`. Its `dst` is a view of `result`, which the caller sees."""

    def is_addressable(self, array: Any) -> bool:
        """Whether kernels can use these elements where they lie, given a plan for the strides."""

    def dense_copy(self, array: Any) -> Any:
        """Return a row-major, addressable copy on the same device."""

    def may_overlap(self, first: Any, second: Any) -> bool: ...
