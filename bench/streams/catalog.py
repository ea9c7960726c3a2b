"""The bundled streams, and loading any stream by name or path."""

from __future__ import annotations

import itertools
import os
from array import array
from collections.abc import Hashable, Iterable
from importlib import resources
from pathlib import Path

import numpy as np

from primitive_cache.bench.shapes import function
from primitive_cache.bench.shapes.rows import NO_CHOICE, NO_TABLE, Choice
from primitive_cache.bench.streams import readers, synthetic
from primitive_cache.bench.streams.collector import MOST_LOOKUPS, USUAL_COST
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.errors import InputError

#: PyTorch 2.13 (oneDNN 3.12, AVX2) on real request sizes. docs/benchmarks.md credits the data.
REAL = {
    "text-embed": "MiniLM-L6 on 705 batches of STS benchmark sentences",
    "vision-detect": "ResNet-18 on 1,000 COCO photos, at half size",
    "speech": "a narrowed wav2vec2 on 900 LibriSpeech utterances",
    "llm-decode": "a two-layer GPT-2 on 150 Azure requests, token by token",
    "train-epochs": "four convolutions, forward and backward, over six epochs of COCO batches",
}
DESCRIPTIONS = REAL | {name: f"synthetic: {text}" for name, (text, _) in synthetic.PATTERNS.items()}


def load(
    source: str | os.PathLike[str], limit: int | None = None, choice: Choice = NO_CHOICE
) -> Stream:
    return readers.first_of(load_all(os.fspath(source), limit, "", choice))


def load_all(name: str, limit: int | None, framework: str, choice: Choice) -> list[Stream]:
    """Return a stream for each cache that a bundled stream or a file (`./speech` is one) holds."""
    if name in DESCRIPTIONS and choice != NO_CHOICE:
        raise InputError(f"{name}: {NO_TABLE}")
    if name in synthetic.PATTERNS:
        return [synthetic.make(name).head(limit)]
    if name in REAL:
        with resources.as_file(resources.files(__package__) / "data" / f"{name}.jsonl.xz") as path:
            return readers.read_all(path, limit, name, "pytorch")
    if ":" in choice.model:
        return function.streams_of(_existing(name), choice, limit, framework)
    return readers.read_all(_existing(name), limit, framework=framework, choice=choice)


def of_keys(keys: Iterable[Hashable]) -> Stream:
    """Return a stream in which every key has the same cost."""
    numbers: dict[Hashable, int] = {}
    ids = array("i")
    for key in itertools.islice(keys, MOST_LOOKUPS + 1):
        try:
            ids.append(numbers.setdefault(key, len(numbers)))
        except TypeError:
            raise TypeError(
                f"key {len(ids)} is a {type(key).__name__} that cannot be hashed: give a shape as "
                "a tuple"
            ) from None
    if not 0 < len(ids) <= MOST_LOOKUPS:
        raise ValueError(f"stream must have from 1 to {MOST_LOOKUPS:,} keys")
    costs, nbytes = np.full(len(ids), USUAL_COST), np.zeros(len(ids), np.int64)
    return Stream("keys", np.frombuffer(ids, np.int32), costs, nbytes, [])


def _existing(name: str) -> str:
    if name != "-" and not os.path.lexists(Path(name)):
        raise InputError(f"{name}: no such file, and no bundled stream ({', '.join(DESCRIPTIONS)})")
    return name
