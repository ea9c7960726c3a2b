"""Notice every write to a weight, whichever tensor, array or process makes it.

After a lazy clone, PyTorch marks a storage as copy-on-write until any alias asks to write. With the
clone gone, that write copies nothing, so the flag is a free and exact dirty bit. It cannot serve
for memory that PyTorch does not own, or that another object may already point into. Such a weight
is compared with a copy. A frozen one must not be read, and so goes by its version counter.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from primitive_cache import accounting, forking
from primitive_cache.torch import internals
from primitive_cache.torch.weights import arrays, offload

_QUIET_CALLS = 32  # After so many without a false alarm, the copy that answered those is dropped.
_CHUNK = 1 << 16  # Elements. Comparing so many at a time keeps the temporary in the CPU's cache.
_INTEGERS = {2: np.uint16, 4: np.uint32}


class User(Protocol):
    def drop(self, watch: Watch) -> None:
        """Let go of all that was made of a watch's tensor."""


class Watch:
    """One view of a storage, until it is written to. It keeps neither alive."""

    def __init__(self, tensor: Tensor, earlier: Watch | None) -> None:
        self.users: weakref.WeakSet[User] = weakref.WeakSet()
        self.address = tensor.data_ptr()
        #: Valid for as long as the watch is current.
        self.array = arrays.borrow(tensor, self.address)
        #: Gives a frozen tensor's pages back to the system.
        self.release = offload.releaser(tensor)
        self.is_flagged = self._is_retired = False
        self._may_flag, self._quiet_calls = True, 0
        self._copy: tuple[Any, accounting.Charge] | None = None
        #: A frozen tensor's version, which is all that `is_current` reads until the watch retires.
        self.count: int | None = None
        self._checksum = None
        # With a gradient, a fused optimizer may be about to write without counting that.
        if offload.is_frozen(tensor) and not (tensor.is_leaf and tensor.grad is not None):
            self.count = tensor._version
            return
        self.is_flagged = self._flag(tensor)
        # Some readers clear the flag too. If that keeps happening, a copy saves the packing.
        if earlier:
            self._checksum = int(self._bits.sum(dtype=np.uint32))
        if not self.is_flagged or (earlier and earlier._checksum == self._checksum):
            self._copy = self._bits.copy(), accounting.Charge(accounting.WEIGHTS, tensor.nbytes)

    @property
    def _bits(self) -> Any:
        return self.array.view(_INTEGERS[self.array.itemsize]).ravel("K")

    @property
    def needs_only_flag(self) -> bool:
        """Whether `is_current` comes down to `internals.is_copy_on_write`, until it retires."""
        return self.is_flagged and self._copy is None

    @property
    def is_compared(self) -> bool:
        return not self.is_flagged and self._copy is not None

    def _flag(self, tensor: Tensor) -> bool:
        if not self._may_flag or internals.may_be_viewed(tensor):
            return False
        for other in list(_watches[tensor.untyped_storage()].values()):
            if other is not self:  # It would take the new flag for its own.
                other.retire()
        try:
            internals.lazy_clone(tensor.detach())
        except (RuntimeError, TypeError):  # PyTorch does not own the memory.
            self._may_flag = False
        return self._may_flag and bool(internals.is_copy_on_write(tensor))

    def is_current(self, tensor: Tensor) -> bool:
        if self._is_retired:
            return False
        if self.count is not None:
            return bool(tensor._version == self.count)
        if self.is_flagged and internals.is_copy_on_write(tensor):
            self._quiet_calls += 1
            if self._quiet_calls > _QUIET_CALLS:
                self._copy = None
            return True
        with _lock:
            if not (copy := self._copy) or tensor.data_ptr() != self.address:
                return False
            self.is_flagged, self._quiet_calls = False, 0
            is_flagged = self._flag(tensor)  # This comes first, so that it sees a write meanwhile.
        if not _are_equal(self._bits, copy[0]):
            self.retire()
            return False
        self.is_flagged = is_flagged
        return True

    def retire(self) -> None:
        """Drop what was made of the tensor, which has changed or gone."""
        for user in list(self.users):
            user.drop(self)
        self._is_retired, self._copy = True, None


def _are_equal(first: Any, second: Any) -> bool:
    starts = range(0, first.size, _CHUNK)
    return all((first[at : at + _CHUNK] == second[at : at + _CHUNK]).all() for at in starts)


_Views = weakref.WeakValueDictionary[Any, Watch]
_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Views] = weakref.WeakKeyDictionary()
_lock = forking.new_lock(forking.Rank.WEIGHTS)


def _retire_all(views: _Views) -> None:
    for each in list(views.values()):
        each.retire()


def watch(tensor: Tensor) -> Watch:
    """Return the current watch of a float32 or bfloat16 tensor. Its users keep that alive."""
    storage = tensor.untyped_storage()
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    with _lock:
        if (views := _watches.get(storage)) is None:
            weakref.finalize(storage, _retire_all, views := _Views()).atexit = False
            _watches[storage] = views
        if earlier := views.get(view):
            if earlier.is_current(tensor):
                return earlier
            earlier.retire()
        views[view] = current = Watch(tensor, earlier)
    return current


def retire(tensors: Iterable[Tensor]) -> None:
    """Drop all that was made of these tensors' memory."""
    for tensor in tensors:
        if (views := _watches.get(tensor.untyped_storage())) is not None:
            _retire_all(views)


def expect_training(parameters: Iterable[Tensor]) -> None:
    """A fused optimizer or a step through `.data` would change frozen weights unseen."""
    if offload.has_frozen() and not internals.is_transforming():
        retire(p for p in parameters if p.requires_grad and offload.is_frozen(p))
