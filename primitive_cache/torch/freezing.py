"""Move original weights out of memory, into a file that has no name."""

from __future__ import annotations

import copy
import functools
import mmap
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from primitive_cache.torch.sharing import share

_SMALLEST = 64 << 10

_mappings: weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], None]] = (
    weakref.WeakKeyDictionary()
)


def freeze(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Point all `tensors` that share memory with a large parameter at the file.

    Their values stay. Whatever reads them takes the pages that it needs from the system.
    Return the large ones that stay, since a tensor or process elsewhere shares their memory.
    """
    groups: dict[torch.UntypedStorage, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter):
            groups[tensor.untyped_storage()].append(tensor)
    users, left = {}, []
    for storage, group in groups.items():
        if storage in _mappings:
            continue
        is_large = storage.nbytes() >= _SMALLEST and any(type(t) is nn.Parameter for t in group)
        # Each tensor counts once, and so does the storage's Python object.
        if storage.is_shared() or torch._C._storage_Use_Count(storage._cdata) > len(group) + 1:
            left += group if is_large else []
        elif is_large:
            users[storage] = group
        elif not storage.resizable():
            _move(group, copy.copy(storage))  # It would keep a whole checkpoint mapped.
    if users:
        _move_to_file(users)
    return left


def _move_to_file(users: dict[torch.UntypedStorage, list[Tensor]]) -> None:
    with tempfile.TemporaryFile(prefix="primitive-cache-") as file:
        starts = []
        try:  # All is written before any tensor changes.
            for storage in users:
                starts.append(file.seek(file.tell() + -file.tell() % mmap.ALLOCATIONGRANULARITY))
                whole = torch.empty(0, dtype=torch.uint8).set_(storage)
                file.write(share(whole).data)
            file.flush()
        except OSError as error:
            raise OSError(
                f"freeze=True cannot write the weights to {tempfile.gettempdir()} ({error}): "
                "set TMPDIR to a folder with room"
            ) from None
        del whole
        mapping = mmap.mmap(file.fileno(), 0)
    for start, (old, group) in zip(starts, users.items(), strict=True):
        data = torch.frombuffer(mapping, dtype=torch.uint8, count=old.nbytes(), offset=start)
        _move(group, storage := data.untyped_storage())
        _mappings[storage] = functools.partial(mapping.madvise, mmap.MADV_DONTNEED)


def _move(tensors: list[Tensor], storage: Any) -> None:
    for t in tensors:
        with torch.inference_mode(t.is_inference()):
            t.data = t.new_empty(0).set_(storage, t.storage_offset(), t.shape, t.stride())


def is_frozen(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _mappings


def releaser(tensor: Tensor) -> Callable[[], object]:
    """Return what gives a frozen tensor's pages back, once it has been read."""
    return _mappings.get(tensor.untyped_storage(), tuple)
