"""Find a usable libdnnl."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from primitive_cache.errors import LibraryError

_NAME = "libdnnl.3.dylib" if sys.platform == "darwin" else "libdnnl.so.3"
_OLDEST_PREFERRED = (3, 2)
# The other runtimes (a user's thread pool, SYCL) cannot run on plain host pointers.
_RUNTIMES = {1: "sequential", 2: "OpenMP", 4: "TBB"}
_REMEDY = (
    "On Linux x86-64, run `pip install onednn-cpu-gomp==2023.2.0`. Elsewhere, install oneDNN 3.x "
    "(`conda install -c conda-forge onednn`), or set PRIMITIVE_CACHE_LIBDNNL to its path."
)


class Found(NamedTuple):
    dll: ctypes.CDLL
    path: str
    version: tuple[int, int, int]
    runtime: str
    #: Whether other code in this process had loaded it before.
    was_loaded: bool


class _Version(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_int),
        ("minor", ctypes.c_int),
        ("patch", ctypes.c_int),
        ("hash", ctypes.c_char_p),
        ("cpu_runtime", ctypes.c_uint),
    )


def find(explicit: str | None, conda_prefix: str | None) -> Found:
    """Load the library that the user names, or else conda's, the system's or PyPI's."""
    if sys.platform == "win32":
        raise LibraryError(
            "the operators do not run on Windows, where this binding cannot load oneDNN. They run "
            "under WSL. The cache, `advise` and `bench --simulate` need no oneDNN"
        )
    if explicit is not None:
        try:
            return _open(explicit)
        except LibraryError as error:
            raise LibraryError(f"PRIMITIVE_CACHE_LIBDNNL={explicit!r}: {error}") from None
    problems = []
    for path in _candidates(conda_prefix):
        try:
            found = _open(path)
        except LibraryError as error:
            problems.append(f"\n  {path}: {error}")
            continue
        if found.version >= _OLDEST_PREFERRED:
            return found
        problems.append(f"\n  {path}: older than 3.2")
    raise LibraryError(f"oneDNN was not found. {_REMEDY} Tried:{''.join(problems)}")


def _candidates(conda_prefix: str | None) -> Iterator[str]:
    from importlib import metadata

    if conda_prefix:
        yield str(Path(conda_prefix, "lib", _NAME))
    yield _NAME
    try:
        files = metadata.files("onednn-cpu-gomp") or []
    except metadata.PackageNotFoundError:
        return
    yield from (str(Path(file.locate()).resolve()) for file in files if file.name == _NAME)


def _is_loaded(path: str) -> bool:
    try:
        ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _open(path: str) -> Found:
    was_loaded = _is_loaded(path)
    try:
        dll = ctypes.CDLL(path)
    except OSError as error:
        raise LibraryError(f"{error}{_explain(str(error))}") from None
    if not hasattr(dll, "dnnl_version"):
        raise LibraryError("this library is not oneDNN")
    dll.dnnl_version.restype = ctypes.POINTER(_Version)
    info = dll.dnnl_version().contents
    if info.major != 3:
        raise LibraryError(f"this is oneDNN {info.major}.{info.minor}, and 3.x is needed")
    if info.cpu_runtime not in _RUNTIMES:
        raise LibraryError(f"its CPU runtime is none of {', '.join(_RUNTIMES.values())}")
    version = info.major, info.minor, info.patch
    return Found(dll, path, version, _RUNTIMES[info.cpu_runtime], was_loaded)


def _explain(message: str) -> str:
    if "CXXABI" in message or "GLIBCXX" in message:
        return (
            ". It needs a newer libstdc++ than the one already loaded: run the Python of the "
            "library's conda environment, or set LD_PRELOAD to the libstdc++.so.6 beside it"
        )
    if "libgomp" in message:
        return ". It needs GNU OpenMP: `apt install libgomp1` or `dnf install libgomp`"
    return ""
