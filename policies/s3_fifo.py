from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from primitive_cache.policies.base import Entry, Policy
from primitive_cache.policies.helpers.fingerprints import fingerprint


class S3Fifo(Policy):
    """A small probation queue, a main queue and a queue of evicted keys (Yang et al., 2023)."""

    def __init__(self) -> None:
        self._small: OrderedDict[Entry, None] = OrderedDict()
        self._main: OrderedDict[Entry, None] = OrderedDict()
        self._ghosts: OrderedDict[int, None] = OrderedDict()
        self._uses: dict[Entry, int] = {}

    def on_insert(self, entry: Entry) -> None:
        self._uses[entry] = 0
        if fingerprint(entry) in self._ghosts:
            del self._ghosts[fingerprint(entry)]
            self._main[entry] = None
        else:
            self._small[entry] = None

    def on_hit(self, entry: Entry) -> None:
        self._uses[entry] = min(self._uses[entry] + 1, 3)

    def on_remove(self, entry: Entry) -> None:
        del self._uses[entry]
        self._small.pop(entry, None)
        self._main.pop(entry, None)

    def evict(self) -> Sequence[Entry]:
        uses = self._uses
        while True:
            if len(self._small) * 10 >= len(uses):
                entry = self._small.popitem(last=False)[0]
                if uses[entry] < 2:
                    self._ghosts[fingerprint(entry)] = None
                    while len(self._ghosts) > 0.9 * len(uses):
                        self._ghosts.popitem(last=False)
                    break
                uses[entry] = 0
            else:
                entry = self._main.popitem(last=False)[0]
                if not uses[entry]:
                    break
                uses[entry] -= 1
            self._main[entry] = None
        del uses[entry]
        return (entry,)
