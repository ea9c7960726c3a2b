"""Request sizes: from a CSV file, or drawn with the quantiles of a public data set."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from primitive_cache.bench.streams.stream import Ints
from primitive_cache.errors import InputError

_LEVELS = 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.99, 1
_QUANTILES = {
    # STS benchmark, English (Cer et al., 2017)
    "tokens": (5, 8, 9, 10, 11, 12, 13, 16, 19, 26, 38, 70),
    # COCO val2017 (Lin et al., 2014)
    "width": (200, 427, 480, 500, 640, 640, 640, 640, 640, 640, 640, 640),
    "height": (145, 375, 425, 427, 428, 480, 480, 500, 640, 640, 640, 640),
    # LibriSpeech dev-clean (Panayotov et al., 2015)
    "samples_16khz": (
        23120,
        43616,
        53680,
        66800,
        78528,
        94720,
        112960,
        135040,
        162608,
        213264,
        380080,
        522320,
    ),
    # Azure LLM inference trace 2023, conversation (Patel et al., 2024)
    "context_tokens": (2, 207, 387, 403, 703, 1020, 1071, 1130, 1315, 2734, 4142, 14050),
    "generated_tokens": (7, 54, 77, 91, 103, 129, 177, 384, 400, 424, 601, 1000),
}
_DRAWN = 20_000


class Sizes:
    def __init__(self, files: Sequence[Path]) -> None:
        self._columns: dict[str, Ints] = {}
        for path in files:
            try:
                table = np.genfromtxt(
                    path,
                    delimiter=",",
                    names=True,
                    case_sensitive="lower",
                    encoding="utf-8-sig",
                    ndmin=1,
                )
            except (ValueError, IndexError) as error:
                raise InputError(f"{path}: {error}") from None
            known = [name for name in table.dtype.names or () if name in _QUANTILES]
            if not known or not len(table) or not all((table[name] >= 1).all() for name in known):
                raise InputError(
                    f"{path}: needs commas, and positive numbers under one of "
                    + ", ".join(_QUANTILES)
                )
            self._columns |= {name: table[name].astype(int) for name in known}

    def __getitem__(self, column: str) -> list[int]:
        if column in self._columns:
            return self._columns[column].tolist()  # type: ignore[no-any-return]
        levels = np.random.default_rng(list(column.encode())).random(_DRAWN)
        return np.interp(levels, _LEVELS, _QUANTILES[column]).round().astype(int).tolist()  # type: ignore[no-any-return]
