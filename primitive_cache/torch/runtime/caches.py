"""Append to a decoder's keys and values without copying those that it has.

A long cache gets room behind each head. The next call writes there, and returns a longer view of
the same memory. That must not show: so no other tensor may lie in that memory before the call, and
if the shorter tensor outlives the call, the longer one moves out.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from primitive_cache.torch import internals

LEAST_BYTES = 64 << 10  # A smaller cache is copied in the time that all this takes.
_LEAST_ROOM, _ROOM_SHARE = 32, 8
#: The memory that has room, with the strides of the tensors in it. Taking one out claims it.
_roomy: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


class _Pending(threading.local):
    pairs: list[tuple[weakref.ref[Tensor], Tensor]] | None = None


_pending = _Pending()


def appended(past: Tensor, new: Tensor) -> Tensor:
    """Return `torch.cat((past, new), 2)`."""
    if past.nbytes < LEAST_BYTES:
        return torch.cat((past, new), 2).contiguous()
    (batch, heads, length, width), storage = past.shape, past.untyped_storage()
    shape = batch, heads, (total := length + new.shape[2]), width
    strides, offset = _roomy.pop(storage, None), past.storage_offset()
    has_room = strides == past.stride() and offset % strides[1] + total * width <= strides[1]
    if has_room and internals.count_tensors(storage) == 1:
        whole = past.new_empty(0).set_(storage, offset, shape, strides)
    else:
        roomy = past.new_empty(batch, heads, total + max(total // _ROOM_SHARE, _LEAST_ROOM), width)
        roomy[:, :, :length], roomy[:, :, total:] = past, 0  # A pickle would hold the room too.
        storage, strides = roomy.untyped_storage(), roomy.stride()
        whole = past.new_empty(0).set_(storage, 0, shape, strides)
    whole.narrow(2, length, total - length).copy_(new)
    _roomy[storage] = strides
    return whole


def note(*tensors: Tensor) -> None:
    """The last node of a graph. It gets each past, and then a result that may share its memory."""
    _pending.pairs = list(zip(map(weakref.ref, tensors[::2]), tensors[1::2], strict=True))


def settle() -> None:
    """Call this once the graph's results have taken the places of the old tensors."""
    pairs, _pending.pairs = _pending.pairs, None
    for reference, result in pairs or ():
        if (past := reference()) is not None and past.untyped_storage() is result.untyped_storage():
            result.data = result.clone(memory_format=torch.contiguous_format)
