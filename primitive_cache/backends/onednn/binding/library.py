"""The ctypes binding: one loaded libdnnl, and owners for its objects."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from struct import Struct
from typing import Any, NoReturn

from primitive_cache import forking
from primitive_cache.backends.onednn.binding import discovery, openmp, signals
from primitive_cache.backends.onednn.binding.constants import MAX_NDIMS, Setting, Status
from primitive_cache.errors import UnsupportedError

_DIMS = [Struct(f"{n}q{8 * (MAX_NDIMS - n)}x") for n in range(MAX_NDIMS + 1)]


class Handle:
    """Sole owner of a oneDNN object, which is destroyed with the last reference.

    Pass the handle itself to ctypes, so that a running call keeps it alive.
    """

    __slots__ = ("_as_parameter_", "_destroy")

    def __init__(self, pointer: c_void_p, destroy: Callable[[c_void_p], object]) -> None:
        self._as_parameter_ = pointer
        self._destroy = destroy

    def __del__(self, _exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, a daemon thread may still be running this object.
        if not _exiting() and hasattr(self, "_destroy"):  # Ctrl-C may have stopped `__init__`.
            self._destroy(self._as_parameter_)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a native handle cannot be copied or pickled")


def dims(values: Sequence[int]) -> bytes:
    if len(values) > MAX_NDIMS:
        raise UnsupportedError(
            f"oneDNN takes at most {MAX_NDIMS} axes, and this needs {len(values)}"
        )
    return _DIMS[len(values)].pack(*values)


def check(status: int, action: str) -> None:
    if status == Status.success:
        return
    if status == Status.out_of_memory:
        raise MemoryError(f"oneDNN ran out of memory in {action}")
    if status in (Status.unimplemented, Status.invalid_arguments):
        raise UnsupportedError(f"oneDNN answers '{Status(status).name}' to {action}")
    raise RuntimeError(f"oneDNN failed in {action}, with status {status}")


class Library:
    """A loaded libdnnl with its CPU engine, which lives as long as the process."""

    def __init__(self, found: discovery.Found, keep_own_cache: bool) -> None:
        self.dll, self.path, self.version, self.runtime, was_loaded = found
        # Calls through PyDLL keep the GIL, which is faster for those that return at once.
        self.quick = quick = ctypes.PyDLL(found.path)
        quick.dnnl_primitive_desc_query_md.restype = c_void_p
        quick.dnnl_memory_desc_get_size.restype = c_size_t
        quick.dnnl_memory_set_data_handle.argtypes = (c_void_p, c_void_p)
        quick.dnnl_cpu_isa2str.restype = quick.dnnl_fmt_tag2str.restype = c_char_p
        self.openmp = openmp.OpenMp(quick, was_loaded) if found.runtime == "OpenMP" else None
        team_size = self.openmp.team_size if self.openmp else lambda: 1
        self.team_size = signals.guarded(team_size, self.openmp, self.version)
        self.engine = c_void_p()
        check(
            quick.dnnl_engine_create(byref(self.engine), Setting.cpu, c_size_t(0)), "engine_create"
        )
        if not keep_own_cache:
            # While oneDNN's own cache is on, our evictions free nothing and our misses look cheap.
            check(quick.dnnl_set_primitive_cache_capacity(0), "set_primitive_cache_capacity")

    @property
    def isa(self) -> str:
        name: bytes = self.quick.dnnl_cpu_isa2str(self.quick.dnnl_get_effective_cpu_isa())
        return name.decode().removeprefix("cpu_isa_")

    @functools.cached_property
    def lanes(self) -> int:
        """The float32 numbers in one of this CPU's vectors."""
        isa = self.isa
        return 16 if isa.startswith(("avx512", "avx10")) else 8 if isa.startswith("avx") else 4

    @property
    def has_vnni(self) -> bool:
        """Whether products of bytes are added up in 32 bits at once."""
        return self.lanes > 4 and self.isa not in ("avx", "avx2", "avx512_core")

    @functools.cached_property
    def precisions(self) -> tuple[str, ...]:
        """Those in which this CPU multiplies faster than in float32."""
        has_bytes = self.lanes > 4 and self.isa != "avx"
        has_halves = self.lanes == 16 and self.isa not in ("avx512_core", "avx512_core_vnni")
        return ("int8",) * has_bytes + ("bfloat16",) * has_halves

    @property
    def own_cache_capacity(self) -> int:
        capacity = c_int()
        self.call("get_primitive_cache_capacity", byref(capacity))
        return capacity.value

    def call(self, function: str, *args: Any) -> None:
        """Call `dnnl_<function>`. A tuple is passed as `dnnl_dims_t` and a float as a C float."""
        dll = self.dll if function == "primitive_create" else self.quick
        native = []
        for arg in args:
            kind = type(arg)
            native.append(dims(arg) if kind is tuple else c_float(arg) if kind is float else arg)
        if status := getattr(dll, "dnnl_" + function)(*native):
            check(status, function)

    def new(self, kind: str, function: str, *args: Any) -> Handle:
        """Create an object that `dnnl_<kind>_destroy` frees."""
        pointer = c_void_p()
        self.call(function, byref(pointer), *args)
        return Handle(pointer, getattr(self.quick, f"dnnl_{kind}_destroy"))


_library: Library | None = None
_loading = forking.new_lock(forking.Rank.LIBRARY)


@functools.cache  # Every call of an operator comes here, and this way runs no Python.
def load() -> Library:
    """Return the process's library, loading it at first use."""
    global _library
    with _loading:
        if _library is None:
            from primitive_cache.envconfig import library_settings

            settings = library_settings()
            found = discovery.find(settings.libdnnl, settings.conda_prefix)
            _library = Library(found, settings.keep_onednn_cache)
            if settings.is_silenced:
                _library.call("set_verbose", 0)
        return _library
