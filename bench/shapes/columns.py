"""Which columns of a table are the shape, and what each size in it stands for."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Literal

from primitive_cache.bench import numbers
from primitive_cache.bench.numbers import Shape
from primitive_cache.bench.shapes import roles
from primitive_cache.bench.shapes.networks import NETWORKS
from primitive_cache.bench.shapes.tables import Layout
from primitive_cache.errors import InputError

_LONGEST_TEXT = 8000  # A usual length above this is taken for a count of audio samples.
_SMALLEST_SIDE, _MOST_COLOURS = 100, 4
_FEWEST_COUNTED = 8
_LONGEST_SWEEP = 128  # A column `batch` that rises for longer numbers the batches.


@dataclass(frozen=True)
class Column:
    name: str
    position: int
    role: str
    kind: Literal["integer", "shape", "text"]
    #: Its values in the first rows. An integer is a shape of one axis.
    sample: list[Shape]
    #: What ends every cell, such as ".000", and so is no group of thousands.
    zeros: str = ""

    @property
    def is_counter(self) -> bool:
        rises = all(a < b for a, b in itertools.pairwise(self.sample))
        return self.kind == "integer" and rises and len(self.sample) >= _FEWEST_COUNTED


def _column(name: str, position: int, role: str, cells: list[str], delimiter: str) -> Column:
    count, cells = len(cells), [cell for cell in cells if cell]
    if 2 * len(cells) < count and len(cells) < _FEWEST_COUNTED:  # Such as a line from start-up.
        role = roles.OTHER
    zeros = next((z for z in (".000", ",000") if all(cell.endswith(z) for cell in cells)), "")
    zeros *= delimiter != zeros[:1]
    shapes = [shape for shape in map(numbers.shape, cells) if shape]
    if 2 * len(shapes) > len(cells):
        rank = median(map(len, shapes)) // 1
        usual = [shape for shape in shapes if len(shape) == rank] or shapes[:1]
        return Column(name, position, role, "shape", usual)
    integers: list[Shape] = []
    unclear = 0
    for cell in cells:
        try:
            if (value := numbers.integer(cell.removesuffix(zeros), delimiter)) is not None:
                integers.append((value,))
        except numbers.AmbiguousError:
            unclear += 1
    is_named = role in roles.LARGEST
    is_integer = 2 * (len(integers) + unclear * is_named) > len(cells) - is_named
    return Column(name, position, role, "integer" if is_integer else "text", integers, zeros)


def describe(layout: Layout, rows: Sequence[list[str]]) -> list[Column]:
    return [
        _column(name, at, role, [row[at] for row in rows], layout.delimiter or ",")
        for at, (name, role) in enumerate(
            zip(layout.names, roles.of_columns(layout.names), strict=True)
        )
    ]


def listed(columns: Sequence[Column]) -> str:
    *others, last = [c.name if not c.name.isdigit() else f"column {c.name}" for c in columns]
    return f"{', '.join(others)} and {last}" if others else last


def find(columns: Sequence[Column], name: str) -> Column | None:
    """Letter case and separators do not matter, nor does the object that a JSON field lies in."""
    wanted = "".join(roles.words(name))
    for whole in (True, False):
        found = [
            column
            for column in columns
            if "".join(roles.words(column.name if whole else column.name.rpartition(".")[2]))
            == wanted
        ]
        if len(found) > 1:
            raise InputError(f"has {len(found)} columns named {name}")
        if found:
            return found[0]
    return None


def named(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    chosen = []
    for name in names:
        if (column := find(columns, name)) is None:
            everything = listed([column for column in columns if column.name])
            raise InputError(f"has no column {name!r} for --columns, but {everything}")
        chosen.append(column)
    return list({column.position: column for column in chosen}.values())


def _ambiguity(candidates: Sequence[Column]) -> InputError:
    return InputError(
        f"the shape may be in {listed(candidates)}. Choose with --columns A,B, and name the "
        f"network with --model: {', '.join(NETWORKS)}"
    )


def _without_limits(known: list[Column]) -> list[Column]:
    """Drop `max_tokens` and `total_tokens` where other columns have the true sizes."""
    plain = [column for column in known if not {"max", "total"} & {*roles.words(column.name)}]
    taken = {column.role for column in plain}
    taken |= {"tokens"} if "context" in taken else set()
    return [column for column in known if column in plain or column.role not in taken]


def likeliest(columns: Sequence[Column], network: str = "") -> list[Column]:
    """Return the columns that make the shape, or raise if several readings are likely."""
    sizes = [c for c in columns if c.kind != "text" and c.role != roles.OTHER]
    numbered = [c for c in sizes if c.is_counter and len(c.sample) > _LONGEST_SWEEP]
    sizes = [c for c in sizes if c.role != "batch" or c not in numbered]
    shapes = [c for c in sizes if c.kind == "shape"]
    shapes = [c for c in shapes if not {"out", "output"} & {*roles.words(c.name)}] or shapes
    known = _without_limits([c for c in sizes if c.kind == "integer" and c.role])
    if network and (own := [c for c in known if NETWORKS[network].role_for(c.role)]):
        known = own
    main = [c for c in known if c.role not in ("batch", "channels")]
    if not shapes and not main:
        unknown = [c for c in sizes if not c.role]
        main = [c for c in unknown if not c.is_counter] or unknown * (not known)
        if len(main) > 1:
            raise _ambiguity(sorted(known + main, key=lambda column: column.position))
        known += main
    chosen = sorted(shapes + known, key=lambda column: column.position)
    if all(column.role == "channels" for column in chosen):
        is_timed = any({"duration", "seconds"} & {*roles.words(c.name)} for c in columns)
        raise InputError(
            f"has no column of sizes among {listed([c for c in columns if c.name])}. A size is a "
            "whole number, or a shape such as 1x3x224x224. Name any with --columns, or call a "
            "column `key` if it names what is looked up"
            + ". For audio, add a column `samples`: the seconds times the sample rate"
            * is_timed
        )
    # The speech model takes one channel, whatever a recording has.
    is_image = bool(shapes) or any(column.role in ("height", "width") for column in known)
    chosen = [column for column in chosen if column.role != "channels" or is_image]
    given = [column.role for column in chosen if column.role and column.kind != "shape"]
    is_mixed = len(shapes) + bool(main) > 1 or len(set(given)) < len(given)
    if is_mixed or not any(each.takes(given) for each in NETWORKS.values()):
        raise _ambiguity(chosen)
    return chosen


def _middle(column: Column, axis: int) -> float:
    return median(shape[axis] for shape in column.sample) if column.sample else 0


def _axes(column: Column, network: str) -> list[str]:
    """Return the role of each axis of a shape. That is "" for one that a network has fixed."""
    rank = len(column.sample[0])
    sizes = [_middle(column, axis) for axis in range(rank)]
    varies = [len(set(each)) > 1 for each in zip(*column.sample, strict=True)]
    length = "samples" if sizes[-1] > _LONGEST_TEXT else "tokens"
    is_last = sizes[-1] <= _MOST_COLOURS < sizes[max(rank - 3, 0)] and rank > 2
    maps = ["height", "width", "channels"] if is_last else ["channels", "height", "width"]
    if rank > 5:
        raise InputError(f"no built-in network takes {rank} axes: use --model module:function")
    if rank == 5:
        return ["batch", "depth", *maps] if is_last else ["batch", maps[0], "depth", *maps[1:]]
    if rank == 4:
        return ["batch", *maps]
    is_image = min(sizes[-2:]) >= _SMALLEST_SIDE and length == "tokens"
    if rank == 3:
        is_image = is_last or (sizes[0] in (1, 3) and not varies[0] and all(varies[1:]))
        is_image |= sizes[0] == 3 and not varies[0]
    if rank > 1 and (network == "image" or (is_image and not network)):
        return maps[-rank:]
    if rank == 3:
        return ["batch", "", length] if varies[2] or sizes[1] <= 2 else ["batch", "tokens", ""]
    return ["batch", length][-rank:]


def _network_for(given: Collection[str], lengths: float) -> str:
    for role, name in (("height", "image"), ("width", "image"), ("generated", "decoder")):
        if role in given:
            return name
    return "speech" if "samples" in given or lengths > _LONGEST_TEXT else "text"


def bind(chosen: Sequence[Column], name: str, is_named: bool) -> tuple[str, list[str]]:
    """Return the network, and its role for each size of the chosen columns, in their order.

    A column that the user has named may take another role than its name says.
    """
    given: list[str | None] = []
    for column in chosen:
        if column.kind == "shape":
            given += _axes(column, name)
        else:
            given.append(column.role if column.role in roles.LARGEST else None)
    unknown = [c for c in chosen if c.kind != "shape" and c.role not in roles.LARGEST]
    if not name:
        lengths = [c for c in chosen if c in unknown[-1:] or "frames" in roles.words(c.name)]
        name = _network_for(list(filter(None, given)), _middle(lengths[0], 0) if lengths else 0)
        is_pair = len(unknown) == len(given) == 2
        if len(unknown) > 2 or (is_pair and min(_middle(c, 0) for c in unknown) >= _SMALLEST_SIDE):
            name = "image" if name == "text" else name
    network = NETWORKS[name]
    bound = [role and (network.role_for(role) or None) for role in given]
    if is_named:  # Of two columns with one role, the second takes another.
        bound = [None if role and role in bound[:at] else role for at, role in enumerate(bound)]
    free = [role for role in network.positional if role not in bound][: bound.count(None)]
    places = iter(role for role in network.roles if role in free)
    with suppress(StopIteration):
        result = [next(places) if role is None else role for role in bound]
        named = list(filter(None, result))
        if len(set(named)) == len(named) and (is_named or bound.count(None) == len(unknown)):
            return name, result
    raise InputError(
        f"the {name} network takes {', '.join(network.roles)}, which {listed(chosen)} do not "
        "fit. Choose other --columns, or another --model"
    )


def took(columns: Sequence[Column], chosen: Sequence[Column]) -> str:
    positions = {column.position for column in chosen}
    others = [column for column in columns if column.name and column.position not in positions]
    passed = f", and passed over {listed(others[:12])}" if others else ""
    return f"Took {listed(chosen)} as the shape{passed}{' among others' * (len(others) > 12)}."
