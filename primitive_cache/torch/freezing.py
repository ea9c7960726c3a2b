"""Move original weights out of memory, into a file that has no name."""

from __future__ import annotations

import functools
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from primitive_cache.torch.sharing import share

_SMALLEST = 64 << 10

_mappings: weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], None]] = (
    weakref.WeakKeyDictionary()
)


def freeze(weights: Iterable[Tensor], tensors: Iterable[Tensor]) -> None:
    """Point all `tensors` that share memory with one of `weights` at the file.

    Their values stay. Whatever reads them takes the pages that it needs from the system.
    """
    wanted = {
        id(storage): storage.nbytes()
        for storage in (weight.untyped_storage() for weight in weights)
        if storage.nbytes() >= _SMALLEST and storage not in _mappings
    }
    users: dict[int, list[Tensor]] = {key: [] for key in wanted}
    for tensor in tensors:
        if tensor.layout is torch.strided and (key := id(tensor.untyped_storage())) in users:
            users[key].append(tensor)
    if not users:
        return
    with tempfile.TemporaryFile(prefix="primitive-cache-") as file:
        starts = []
        try:  # All is written before any tensor changes.
            for first, *_ in users.values():
                starts.append(file.seek(file.tell() + -file.tell() % mmap.ALLOCATIONGRANULARITY))
                whole = torch.empty(0, dtype=torch.uint8).set_(first.untyped_storage())
                file.write(share(whole).data)
            file.flush()
        except OSError as error:
            raise OSError(
                f"freeze=True cannot write the weights to {tempfile.gettempdir()} ({error}): "
                "set TMPDIR to a folder with room"
            ) from None
        del whole
        mapping = mmap.mmap(file.fileno(), 0)
    for start, (key, group) in zip(starts, users.items(), strict=True):
        data = torch.frombuffer(mapping, dtype=torch.uint8, count=wanted[key], offset=start)
        storage = data.untyped_storage()
        _mappings[storage] = functools.partial(mapping.madvise, mmap.MADV_DONTNEED)
        for t in group:
            with torch.inference_mode(t.is_inference()):
                t.data = t.new_empty(0).set_(storage, t.storage_offset(), t.shape, t.stride())


def releaser(tensor: Tensor) -> Callable[[], object]:
    """Return what gives a frozen tensor's pages back, once it has been read."""
    return _mappings.get(tensor.untyped_storage(), tuple)
