"""The bundled streams, and loading any stream by name or path."""

from __future__ import annotations

import os
from importlib import resources
from pathlib import Path

from primitive_cache.bench.streams import readers, synthetic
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


def load(source: str | os.PathLike[str], limit: int | None = None) -> Stream:
    """Load a bundled stream by its name, and anything else as a path (`./speech` is a file)."""
    name = os.fspath(source)
    if name in synthetic.PATTERNS:
        return synthetic.make(name).head(limit)
    if name in REAL:
        with resources.as_file(resources.files(__package__) / "data" / f"{name}.jsonl.xz") as path:
            return readers.read_all(path, limit, name, "pytorch")[0]
    return readers.read(_existing(name), limit)


def load_all(name: str, limit: int | None, framework: str) -> list[Stream]:
    """Return a stream for each cache that the source holds."""
    if name in DESCRIPTIONS:
        return [load(name, limit)]
    return readers.read_all(_existing(name), limit, framework=framework)


def _existing(name: str) -> str:
    if name != "-" and not os.path.lexists(Path(name)):
        raise InputError(f"{name}: no such file, and no bundled stream ({', '.join(DESCRIPTIONS)})")
    return name
