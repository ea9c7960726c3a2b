"""Modules that have moved since a release. Pickles name them, so they stay importable."""

from __future__ import annotations

import importlib
import sys

_MOVED = {
    "primitive_cache.bench.simulator": "primitive_cache.bench.simulation.simulator",
    "primitive_cache.cache": "primitive_cache.caching.cache",
    "primitive_cache.context": "primitive_cache.caching.context",
    "primitive_cache.memoize": "primitive_cache.caching.memoize",
    "primitive_cache.ledger": "primitive_cache.caching.ledger",
    "primitive_cache.torch.kernels": "primitive_cache.torch.replacement",
    "primitive_cache.torch.standins": "primitive_cache.torch.first_form",
    "primitive_cache.torch.steps": "primitive_cache.torch.first_form",
    "primitive_cache.torch.tracing": "primitive_cache.torch.first_form",
}


def install(package: str) -> None:
    """Make the old modules directly under `package` importable. Its `__init__` calls this."""
    for old, new in _MOVED.items():
        if old.rpartition(".")[0] == package:
            sys.modules[old] = importlib.import_module(new)
