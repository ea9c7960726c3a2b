"""Memory for the intermediate results of graphs. All threads take it from one pool."""

from __future__ import annotations

import mmap
import weakref
from collections import deque
from contextlib import suppress

from primitive_cache import accounting, limits
from primitive_cache.backends.onednn import pages

_ALWAYS_KEPT = 32 << 20
_REQUESTS_REMEMBERED = 32
# A mapping that is mostly unused is dropped, since untouched pages count towards some limits.
_LEAST_SHARE = 1 / 8


class Arena:
    """Mapped from the system, so that it pins no part of the heap, and dropping it frees it."""

    def __init__(self) -> None:
        self._drop()

    def _drop(self) -> None:
        self.nbytes = self._address = 0
        self._memory: mmap.mmap | None = None
        self._charge: accounting.Charge | None = None

    def reserve(self, nbytes: int) -> int:
        """Return the address of `nbytes`. The contents are what the last plan left there."""
        if nbytes > self.nbytes:
            limits.require(nbytes - self.nbytes, "a plan's intermediate results")
            if self._memory is None or nbytes + pages.HUGE_PAGE > len(self._memory):
                self._drop()
                self._memory, self._address = pages.mapped(2 * nbytes)
            self._count(nbytes)
        return self._address

    def shrink(self, nbytes: int) -> None:
        if self._memory is None or nbytes < len(self._memory) * _LEAST_SHARE:
            self._drop()
        elif nbytes < self.nbytes:
            self._count(nbytes)
            pages.release_from(self._memory, self._address + nbytes)

    def _count(self, nbytes: int) -> None:
        self._charge = None
        self._charge = accounting.Charge(accounting.SCRATCH, nbytes)
        self.nbytes = nbytes


class Pool:
    """The arenas that no request is using, with the most recent one last."""

    def __init__(self) -> None:
        self.idle: deque[Arena] = deque()
        self._needs: deque[int] = deque([0, 0], _REQUESTS_REMEMBERED)

    def take(self) -> Arena:
        try:
            return self.idle.pop()
        except IndexError:
            return Arena()

    def give_back(self, arena: Arena, need: int) -> None:
        """A large arena keeps what two recent requests needed. Older idle ones must be small."""
        self._needs.append(need)
        if arena.nbytes > _ALWAYS_KEPT:
            arena.shrink(sorted(self._needs)[-2])
        with suppress(IndexError):  # Another thread may take the last one meanwhile.
            while self.idle and sum([other.nbytes for other in list(self.idle)]) > _ALWAYS_KEPT:
                self.idle.popleft()
        self.idle.append(arena)


class Lease:
    """The arena of one request, which its first plan takes from the pool.

    If an exception keeps `end` from being called, the arena is freed with this object.
    """

    _held: tuple[Pool, Arena] | None = None
    _need = 0

    def reserve(self, pool: Pool, nbytes: int) -> int:
        if self._held is None:
            self._held = pool, pool.take()
        if nbytes > self._need:
            self._need = nbytes
        return self._held[1].reserve(nbytes)

    def end(self) -> None:
        if held := self._held:
            self._held = None
            held[0].give_back(held[1], self._need)


_shared: weakref.WeakValueDictionary[None, Pool] = weakref.WeakValueDictionary()


def shared_pool() -> Pool:
    """Each schedule holds this, so that all arenas go with the last schedule."""
    return _shared.get(None) or _shared.setdefault(None, Pool())


def free_idle() -> None:
    if pool := _shared.get(None):
        pool.idle.clear()
