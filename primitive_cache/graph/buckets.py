"""Let one plan serve 2-d maps of many sizes, by running it on maps that are rounded up.

What lies past a map's true *extent* never reaches a true output, but for the border that a padded
window reads. That is filled before each such window. Winograd's convolution mixes what it reads, so
all past the extent is filled for it.
"""

from __future__ import annotations

import functools
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.schedule import Frame
from primitive_cache.errors import RefusalError
from primitive_cache.graph import bounds
from primitive_cache.graph.nodes import Row, patches_of, rows_of
from primitive_cache.ir import winograd
from primitive_cache.ir.key import Geometry
from primitive_cache.ir.tensors import Dims, Tensor
from primitive_cache.ir.windows import Window, reaches
from primitive_cache.ops.convolution import read_filter

_SAME_EXTENT = "unary", "binary", "batch_norm", "cast", "output"


class Sizes(NamedTuple):
    """What the actions of a bucket's plan know of one call."""

    extents: list[Dims]
    #: The true maps, by the number of their row.
    tensors: dict[int, Tensor]


class Maps(NamedTuple):
    """How the extents follow from those of the inputs."""

    #: For each row that is a map, the number of its extent.
    extent_of: dict[int, int]
    #: Each extent is an input's row, or an earlier extent with what a window adds and divides by.
    origins: list[Any]
    equal: set[tuple[int, int]]
    #: The rows that slide a window.
    windows: dict[int, Window]
    #: The multiplications for each position of an input, and the convolutions that differ.
    products: float
    filters: int

    def extents(self, inputs: dict[int, Tensor]) -> list[Dims] | None:
        found: list[Dims] = []
        for origin in self.origins:
            if type(origin) is int:
                found.append(inputs[origin].shape[2:])
            else:
                earlier, (more_rows, more_columns), (down, across) = origin
                height, width = found[earlier]
                found.append(((height + more_rows) // down, (width + more_columns) // across))
        fits = all(found[a] == found[b] for a, b in self.equal) and min(map(min, found)) > 0
        return found if fits else None


def is_global(row: Row) -> bool:
    return row.op == "adaptive_avg_pool" and row.options == (2, (1, 1))


def _window(row: Row, rows: tuple[Row, ...]) -> Window | None:
    if row.op == "convolution" and row.inputs[1] is not None:
        if Geometry(*row.options[0]).output_padding is None and row.options[0][0] == 2:
            return read_filter(rows[row.inputs[1]].options[0], row.options[0]).window
    elif row.op == "max_pool":
        spatial, kernel, stride, padding, dilation, ceil = row.options
        if spatial == 2 and not ceil:
            return Window(kernel, stride, dilation, padding, padding)
    elif row.op == "avg_pool":
        spatial, kernel, stride, padding, ceil, counts_padding, _ = row.options
        if spatial == 2 and not ceil and (counts_padding or not any(padding)):
            return Window(kernel, stride, (1, 1), padding, padding)
    return None


@functools.lru_cache(256)
def maps_of(text: str) -> Maps | None:
    """Return None unless the graph has maps of varying sizes, and can do with larger ones."""
    rows, extent_of, windows = rows_of(text), dict[Any, int](), {}
    origins: dict[Any, int] = {}
    equal, shrinkage, products, filters = set(), {}, 0.0, set()
    for number, row in enumerate(rows):
        extents = [extent_of[source] for source in row.inputs if source in extent_of]
        if row.op == "input" and row.options == ("map",):
            extent_of[number] = extent = origins.setdefault(number, len(origins))
            shrinkage[extent] = 1
        if not extents or is_global(row):
            continue
        if row.inputs[0] in extent_of and (window := _window(row, rows)):
            windows[number] = window
            axes = zip(window.before, window.after, reaches(window), window.stride, strict=True)
            added = tuple(before + after - reach + step for before, after, reach, step in axes)
            if (added, window.stride) != ((0, 0), (1, 1)):
                shrunk = shrinkage[extents[0]] * prod(window.stride)
                extents[0] = origins.setdefault((extents[0], added, window.stride), len(origins))
                shrinkage[extents[0]] = shrunk
            if row.op == "convolution" and row.inputs[1] is not None:
                shape = rows[row.inputs[1]].options[0]
                share = winograd.SHARE_OF_TIME if number in patches_of(text) else 1
                products += share * prod(shape) / shrinkage[extents[0]]
                filters.add((shape, row.options, row.inputs[3] is None))
        elif row.op not in _SAME_EXTENT and (row.op, row.options) != ("cat", (1,)):
            return None
        extent_of[number] = extents[0]
        equal |= {(extents[0], other) for other in extents[1:] if other != extents[0]}
    return Maps(extent_of, [*origins], equal, windows, products, len(filters)) if filters else None


def take_in(number: int, padded: Tensor, frame: Frame) -> None:
    given = frame.sizes.tensors[number]
    height, width = given.shape[2:]
    array = array_at(frame.addresses, padded)
    array[..., :height, :width] = array_at(frame.addresses, given)
    array[..., height:, :] = array[..., width:] = 0


def give_out(number: int, padded: Tensor, frame: Frame) -> None:
    result = frame.sizes.tensors[number]
    height, width = result.shape[2:]
    array_at(frame.addresses, result)[...] = array_at(frame.addresses, padded)[..., :height, :width]


def fill_border(padded: Tensor, extent: int, depth: Dims, value: float, frame: Frame) -> None:
    height, width = frame.sizes.extents[extent]
    if (height, width) != padded.shape[2:]:
        array = array_at(frame.addresses, padded)
        array[..., height : height + depth[0], :] = array[..., width : width + depth[1]] = value


def enforce(check: bounds.Check, padded: Tensor, extent: int, frame: Frame) -> None:
    """Whole maps are faster to scan. If they are within bounds, so are their true parts."""
    array = array_at(frame.addresses, padded)
    if not check.is_elu:
        with suppress(RefusalError):
            return bounds.enforce(check, array)
    height, width = frame.sizes.extents[extent]
    return bounds.enforce(check, array[..., :height, :width])


def write_growth(factor: Tensor, extent: int, area: int, frame: Frame) -> None:
    """Write the factor that turns a mean over the padded map into one over the true map."""
    array_at(frame.addresses, factor)[...] = area / prod(frame.sizes.extents[extent])
