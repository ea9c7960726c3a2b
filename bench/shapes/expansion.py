"""Run a table's shapes through a built-in network, which gives a stream."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from primitive_cache.backends.onednn import footprint
from primitive_cache.bench.numbers import Shape
from primitive_cache.bench.shapes import columns
from primitive_cache.bench.shapes.networks import NETWORKS, Network
from primitive_cache.bench.shapes.primitives import CREATION, Primitive
from primitive_cache.bench.shapes.rows import Choice, Table
from primitive_cache.bench.streams.collector import MOST_LOOKUPS
from primitive_cache.bench.streams.stream import USUAL_LOOKUPS, Origin, Stream
from primitive_cache.errors import InputError


def stream_of(table: Table, choice: Choice, limit: int | None) -> Stream:
    if choice.columns:
        chosen = columns.named(table.columns, choice.columns)
        chosen = [replace(c, kind="integer") if c.kind == "text" else c for c in chosen]
    else:
        chosen = columns.likeliest(table.columns, choice.model)
    model, axes = columns.bind(chosen, choice.model, bool(choice.columns))
    rows, network = table.read(chosen, axes, choice.rows), NETWORKS[model]
    wanted = rows.values if choice.rows in (None, -1) else rows.values[: choice.rows]
    enough = limit or (MOST_LOOKUPS + 1 if choice.rows else USUAL_LOOKUPS)
    lookups, ends, numbers = array("i"), [], dict[Primitive, int]()
    lookups.extend(numbers.setdefault(each, len(numbers)) for each in network.conversion())
    passes: dict[Shape, array[int]] = {}
    for values in wanted:
        for arguments in network.passes(**_sizes(network, axes, values)):
            if (ids := passes.get(arguments)) is None:
                made = network.forward(*arguments)
                ids = array("i", [numbers.setdefault(each, len(numbers)) for each in made])
                passes[arguments] = ids
            lookups += ids
        ends.append(len(lookups))
        if len(lookups) > MOST_LOOKUPS:
            raise InputError(f"makes more than {MOST_LOOKUPS:,} lookups: use a part with --rows")
        if len(lookups) >= enough:
            break
    if guessed := [c for c in chosen if not (c.role or c.kind == "shape" or choice.columns)]:
        table.warnings.append(
            f"{columns.listed(guessed)} was taken for a size only because no other column is one"
        )
    seen = set(rows.values[: len(ends)])
    if not (choice.rows or limit) and (later := len(set(rows.values) - seen)) > len(seen):
        table.warnings.append(
            f"the rows that were not used have {later:,} further shapes, so the result may not "
            "hold for them. --rows N or --rows all uses more"
        )
    notes = columns.took(table.columns, chosen), _assumption(model, choice, chosen, axes)
    origin = Origin(" ".join(notes), len(rows.values), rows.has_more, np.array(ends))
    return _stream(np.frombuffer(lookups, np.int32), list(numbers), origin).head(
        limit or 2 * enough
    )


def _flat(values: Sequence[Any]) -> Iterator[int]:
    for value in values:
        yield from value if isinstance(value, tuple) else (value,)


def _sizes(network: Network, axes: Sequence[str], values: Sequence[Any]) -> dict[str, int]:
    given = {role: size for role, size in zip(axes, _flat(values), strict=True) if role}
    return {**network.roles, **given}


def _stream(ids: Any, made: list[Primitive], origin: Origin) -> Stream:
    nbytes = {family: footprint.of_primitive(*family) for family in CREATION}
    return Stream(
        "",
        ids,
        costs=np.array([CREATION[each[:2]] for each in made])[ids],
        nbytes=np.array([nbytes[each[:2]] for each in made])[ids],
        names=[each.identity for each in made],
        kernels=np.bincount(ids) * [each.kernel_seconds for each in made],
        source="onednn",
        origin=origin,
    )


def _assumption(
    model: str, choice: Choice, chosen: Sequence[columns.Column], axes: Sequence[str]
) -> str:
    network = NETWORKS[model]
    text = f"{'Used' if choice.model else 'Assumed'} --model {model}, {network.about}"
    if [column.role for column in chosen] != list(axes):
        text += f", with the sizes as {' x '.join(role or 'any' for role in axes)}"
    for role in network.positional[: 2 if model in ("image", "decoder") else 1]:
        if role not in axes:
            size = network.roles[role]
            return text + (f", and {role} = {size:,}." if size else ", on squares.")
    return f"{text}."
