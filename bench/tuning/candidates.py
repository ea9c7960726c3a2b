"""The settings to try."""

from __future__ import annotations

import ctypes.util
from collections.abc import Mapping
from typing import NamedTuple

from primitive_cache.bench.advice import settings

_SMALL = 16
_ALLOCATORS = {"tcmalloc": ("tcmalloc_minimal", "tcmalloc"), "jemalloc": ("jemalloc",)}


class Candidate(NamedTuple):
    name: str
    exports: dict[str, str]
    is_allocator: bool = False

    def goes_with(self, other: Candidate) -> bool:
        is_alike = self.is_allocator and other.is_allocator
        return not is_alike and not self.exports.keys() & other.exports.keys()


def of_caches(framework: str, source: str, advised: dict[str, str]) -> list[Candidate]:
    """Without a known framework, try the variables of all."""
    source = source or ("dnnl" if framework == "mxnet" else "onednn")
    small = settings.bounds(source, framework, source == "mkldnn", _SMALL)
    found = [
        Candidate(f"capacity {next(iter(advised.values()), '')}, as advised", advised),
        Candidate(f"capacity {_SMALL}", small),
    ]
    if framework in ("pytorch", ""):
        found.append(Candidate(f"PyTorch's own cache at {_SMALL}", settings.pytorch(_SMALL)))
    if not framework:
        names = settings.mxnet("dnnl", _SMALL) | settings.mxnet("onednn", _SMALL)
        found.append(Candidate(f"MXNet's own cache at {_SMALL}", names))
    if framework in ("tensorflow", ""):
        found.append(Candidate("TensorFlow without oneDNN", settings.TENSORFLOW_OFF))
    return [c for c in found if c.exports and (c is found[0] or c.exports != advised)]


def of_allocators(environment: Mapping[str, str]) -> list[Candidate]:
    """Each adds to what its variable holds. The last tunable counts, and the first library."""
    tunables, preloaded = (environment.get(n, "").strip() for n in ("GLIBC_TUNABLES", "LD_PRELOAD"))
    found = []
    if settings.TUNABLE not in tunables.split(":"):
        value = ":".join(filter(None, (tunables, settings.TUNABLE)))
        found.append(Candidate("glibc without its thread cache", {"GLIBC_TUNABLES": value}, True))
    for name, spellings in _ALLOCATORS.items():
        library = next(filter(None, map(ctypes.util.find_library, spellings)), None)
        if library and name not in preloaded:
            value = ":".join(filter(None, (library, preloaded)))
            found.append(Candidate(name, {"LD_PRELOAD": value}, True))
    return found
