"""Find the equal layers of a graph. One of them is planned, and the others copy its steps."""

from __future__ import annotations

import functools

from primitive_cache.graph import bounds
from primitive_cache.graph.nodes import PRODUCTS, last_uses, rows_of

_FEWEST_LAYERS, _MOST_PRODUCTS = 3, 32


@functools.lru_cache(256)
def layers_of(text: str) -> range:
    """Return the first row of each layer, in the run of them around the middle product.

    Layers differ only in their weights. Each passes on the value of its last row, and no other.
    """
    rows, checks, last_use = rows_of(text), bounds.checks_of(text), last_uses(text)
    kinds = [
        n if op in ("input", "output") else (op, len(inputs), options, checks.get(n))
        for n, (op, inputs, options) in enumerate(rows)
    ]

    def repeats(start: int, first: int, length: int) -> bool:
        """Whether the rows from `start` are a layer like those from `first`."""
        shift, end = start - first, start + length
        return (
            0 < start < end < len(rows)
            and kinds[start:end] == kinds[first : first + length]
            and all(last_use.get(n, 0) < end for n in range(start - 1, end - 1))
            and all(
                source == (like if like is None or like < first - 1 else like + shift)
                for n in range(start, end)
                for source, like in zip(rows[n].inputs, rows[n - shift].inputs, strict=True)
            )
        )

    def run(first: int, length: int) -> range:
        start = end = first
        while repeats(end, first, length):
            end += length
        while end > first and repeats(start - length, first, length):
            start -= length
        return range(start, end, length)

    products = [n for n, row in enumerate(rows) if row.op in PRODUCTS]
    middle, *later = products[len(products) // 2 :][:_MOST_PRODUCTS] or [0]
    for length in (n - middle for n in later if kinds[n] == kinds[middle]):
        longest = max((run(middle - back, length) for back in range(length)), key=len)
        if len(longest) >= _FEWEST_LAYERS:
            return longest
    return range(0)
