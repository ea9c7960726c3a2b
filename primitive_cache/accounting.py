"""Current and peak bytes, in one fixed slot per kind."""

from __future__ import annotations

import os
import threading
from typing import NamedTuple, NoReturn

PRIMITIVES, WEIGHTS, SCRATCH, DEVICE, _TOTAL = range(5)


class Usage(NamedTuple):
    """Bytes held now, and the most that was ever held."""

    current: int
    peak: int


class Memory(NamedTuple):
    """What the operators hold in this process. Arrays returned to the caller are not counted."""

    primitives: Usage
    weights: Usage
    scratch: Usage
    device: Usage
    total: Usage


_current = [0] * 5
_peak = [0] * 5
# Re-entrant, because the collector may release a charge on a thread that holds the lock.
_lock = threading.RLock()


class Charge:
    """Counts bytes for as long as it lives. The owner of the memory holds the only reference."""

    __slots__ = ("_kind", "nbytes")

    def __init__(self, kind: int, nbytes: int) -> None:
        self._kind = kind
        self.nbytes = nbytes
        self._add(nbytes)

    def _add(self, nbytes: int) -> None:
        with _lock:
            for slot in (self._kind, _TOTAL):
                _current[slot] += nbytes
                _peak[slot] = max(_peak[slot], _current[slot])

    def __del__(self) -> None:
        if _lock is not None:  # Module globals are cleared at exit.
            self._add(-self.nbytes)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a memory charge cannot be copied or pickled")


def memory() -> Memory:
    """Return current and peak bytes by kind. The figure for primitives is an estimate."""
    with _lock:
        current, peak = _current.copy(), _peak.copy()
    return Memory(*map(Usage, current, peak))


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_renew_lock,
    )
