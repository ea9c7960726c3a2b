"""Current and peak bytes, in one fixed slot per kind."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

from primitive_cache import forking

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
_lock = forking.new_lock(forking.Rank.ACCOUNTING)


class Charge:
    """Counts bytes for as long as it lives. The owner of the memory holds the only reference."""

    __slots__ = ("_kind", "nbytes")

    def __init__(self, kind: int, nbytes: int) -> None:
        self._kind, self.nbytes = kind, 0
        self._set(nbytes)

    def _set(self, nbytes: int) -> None:
        kind = self._kind
        with _lock:  # No call and no loop until the counts agree, so Ctrl-C cannot part them.
            _current[kind] += nbytes - self.nbytes
            _current[_TOTAL] += nbytes - self.nbytes
            self.nbytes = nbytes
            for slot in (kind, _TOTAL):
                _peak[slot] = max(_peak[slot], _current[slot])

    def __del__(self) -> None:
        # Module globals are cleared at exit, and Ctrl-C may have stopped `__init__`.
        if _lock is not None and hasattr(self, "nbytes"):
            self._set(0)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a memory charge cannot be copied or pickled")


def memory() -> Memory:
    """Return current and peak bytes by kind. The figure for primitives is an estimate."""
    with _lock:
        current, peak = _current.copy(), _peak.copy()
    return Memory(*map(Usage, current, peak))
