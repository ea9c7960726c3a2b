"""Move weights out of a mapped checkpoint, or out of memory and into a file that has no name."""

from __future__ import annotations

import functools
import mmap
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from primitive_cache.torch import internals
from primitive_cache.torch.weights.arrays import share

_SMALLEST = 64 << 10
# Python has no name for it. Unlike MADV_DONTNEED, it never loses a page that was written to.
_MADV_PAGEOUT = 21

_Groups = dict[torch.UntypedStorage, list[Tensor]]
_frozen: weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], None]] = (
    weakref.WeakKeyDictionary()
)


def _by_storage(tensors: Iterable[Tensor]) -> _Groups:
    groups: _Groups = defaultdict(list)
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        if tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter) and not is_frozen(tensor):
            groups[tensor.untyped_storage()].append(tensor)
    return groups


def _may_move(storage: torch.UntypedStorage, group: list[Tensor]) -> bool:
    """Whether no other tensor or process would be left with the old memory."""
    return not storage.is_shared() and internals.count_tensors(storage) <= len(group)


def _move(tensors: list[Tensor], storage: Any) -> None:
    for t in tensors:
        with torch.inference_mode(t.is_inference()):
            t.data = t.new_empty(0).set_(storage, t.storage_offset(), t.shape, t.stride())


def _privately_mapped_files() -> list[range]:
    spans = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode = line.split()[:5]
        if permissions.endswith(b"p") and int(inode):
            spans.append(range(*(int(number, 16) for number in addresses.split(b"-"))))
    return spans


def leave_checkpoints(tensors: Iterable[Tensor]) -> None:
    """Give tensors that are mapped from a file memory of their own, where writes can be tracked."""
    groups = {
        s: g for s, g in _by_storage(tensors).items() if not s.resizable() and _may_move(s, g)
    }
    files = _privately_mapped_files() if groups else []
    while groups:
        storage, group = groups.popitem()
        if any(storage.data_ptr() in span for span in files):
            _move(group, storage.clone())  # type: ignore[no-untyped-call]


def freeze(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Point all `tensors` that share memory with a large parameter at the file.

    Their values stay. Whatever reads them takes the pages that it needs from the system.
    Return the large ones that stay, since they are shared or have no version counter.
    """
    moving, left = {}, []
    for storage, group in _by_storage(tensors).items():
        if storage.nbytes() >= _SMALLEST and any(type(t) is nn.Parameter for t in group):
            if _may_move(storage, group) and not any(map(Tensor.is_inference, group)):
                moving[storage] = group
            else:
                left += group
    if moving:
        _move_to_file(moving)
    return left


class _File:
    """A private mapping, so that a forked worker's writes stay its own."""

    def __init__(self, descriptor: int) -> None:
        self.mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def release(self, start: int, nbytes: int) -> None:
        with suppress(OSError):  # Locked pages stay, as do all before Linux 5.4.
            self.mapping.madvise(_MADV_PAGEOUT, start, nbytes)
        # The system has read ahead of the mapping, also into other weights.
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _move_to_file(groups: _Groups) -> None:
    with tempfile.TemporaryFile(prefix="primitive-cache-") as output:
        starts = []
        try:  # All is written before any tensor changes.
            for storage in groups:
                starts.append(output.seek(output.tell() + -output.tell() % mmap.PAGESIZE))
                output.write(
                    share(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)).data
                )
            output.flush()
            os.fdatasync(output.fileno())  # Until then, the pages could not leave memory.
        except OSError as error:
            raise OSError(
                f"freeze=True cannot write the weights to {tempfile.gettempdir()} ({error}): "
                "set TMPDIR to a folder with room"
            ) from None
        file = _File(output.fileno())
    for start, (old, group) in zip(starts, groups.items(), strict=True):
        data = torch.frombuffer(file.mapping, dtype=torch.uint8, count=old.nbytes(), offset=start)
        _move(group, storage := data.untyped_storage())
        _frozen[storage] = functools.partial(file.release, start, old.nbytes())
    file.release(0, len(file.mapping))


def has_frozen() -> bool:
    return bool(_frozen)


def is_frozen(tensor: Tensor) -> bool:
    is_stored = tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor)
    return is_stored and tensor.untyped_storage() in _frozen


def releaser(tensor: Tensor) -> Callable[[], object]:
    """Return what gives a frozen tensor's pages back, once it has been read."""
    return _frozen.get(tensor.untyped_storage(), tuple)
