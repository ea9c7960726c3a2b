"""A bounded allowance for the convolution kernels that leak.

Before 3.4, the `brgconv` kernels keep all code that they generate in one global set, for good. They
are also up to twice as fast as the next best. The same convolution adds nothing to that set twice.
So a program with fixed shapes can have them, and one with changing shapes soon stops.
"""

from __future__ import annotations

from math import prod

from primitive_cache.backends.onednn import footprint
from primitive_cache.backends.onednn.binding.library import Library
from primitive_cache.ir.descriptors import Convolution
from primitive_cache.ir.tensors import Dims

_MOST_BYTES, _SIZES_PER_FILTER = 12 << 20, 4
_FEWEST_INPUTS = 8  # With fewer in a group, or with a plain 1x1 filter, the others are as fast.
_LONGEST_ROW = 16384  # Their tables take 2 MiB at this length.

_sizes: dict[object, set[Dims]] = {}
_spent: dict[object, int] = {}


def leaking_names(lib: Library) -> tuple[str, ...]:
    return ("brgconv", "brg_conv", "brg_fwd") if lib.version < (3, 4) else ()


def is_allowed(lib: Library, d: Convolution) -> bool:
    """Whether this convolution may leak. A tile never does, since a family has many."""
    weight = d.weight
    if not leaking_names(lib) or d.asked is None or weight.dtype != "float32":
        return False
    if weight.shape[1] < _FEWEST_INPUTS or prod(weight.shape[2:]) == d.groups == 1:
        return False
    if d.dst.shape[-1] > _LONGEST_ROW:
        return False
    sizes = _sizes.get((weight.shape, d.asked), ())
    if len(sizes) >= _SIZES_PER_FILTER and d.src.shape not in sizes:
        return False
    return (d, lib.team_size()) in _spent or sum(_spent.copy().values()) < _MOST_BYTES


def spend(lib: Library, d: Convolution, implementation: str, nbytes: int) -> None:
    """Charge a new plan's bytes, less its tables, which are freed with it."""
    tables = footprint.row_tables(implementation, d.src.shape[-1], d.dst.shape[-1])
    least = footprint.of_primitive("convolution", implementation)
    _sizes.setdefault((d.weight.shape, d.asked), set()).add(d.src.shape)
    _spent[d, lib.team_size()] = max(nbytes - tables, least)
