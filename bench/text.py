"""Numbers and tables for people."""

from __future__ import annotations

import math
from collections.abc import Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that a log or a file's name cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def seconds(value: float) -> str:
    units = (("s", 1.0), ("ms", 1e-3))
    unit, scale = next((u for u in units if abs(value) >= u[1] * 0.9995), ("us", 1e-6))
    scaled = value / scale
    return f"{scaled:,.0f} {unit}" if abs(scaled) >= 99.95 else f"{scaled:.3g} {unit}"


def mebibytes(nbytes: float) -> str:
    value = nbytes / 2**20
    return f"{value:,.0f} MiB" if value >= 10 else f"{value:.2g} MiB"


def percent(share: float) -> str:
    return (
        f"{share:.0%}"
        if abs(share) >= 0.1 or not share
        else f"{share:.1%}"
        if abs(share) >= 0.001
        else f"{share:.2%}"
    )


def times(factor: float) -> str:
    """Round a factor above 1 up."""
    rounded = math.ceil(factor * 10) / 10 if factor < 3 else math.ceil(factor)
    return f"{rounded:,g} times"


def table(rows: Sequence[Sequence[str]], labels: int = 1) -> list[str]:
    """Align the first `labels` columns left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            [*map(str.ljust, row[:labels], widths), *map(str.rjust, row[labels:], widths[labels:])]
        ).rstrip()
        for row in rows
    ]
