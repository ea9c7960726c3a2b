"""The backends, by device and by array. None loads its library until it is used."""

from __future__ import annotations

from primitive_cache.backends.cuda.backend import Cuda
from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.protocol import Backend
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.key import CPU

#: Each under the part of its devices' names that comes before the colon.
BACKENDS: dict[str, Backend] = {CPU: OneDnn(), "cuda": Cuda()}


def backend_for(device: str) -> Backend:
    try:
        return BACKENDS[device.partition(":")[0]]
    except KeyError:
        raise UnsupportedError(f"no backend has the device {device!r}") from None


def device_of(array: object) -> str | None:
    for backend in BACKENDS.values():
        if device := backend.device_of(array):
            return device
    return None
