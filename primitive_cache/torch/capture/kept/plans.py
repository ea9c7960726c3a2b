"""Note which plans a graph uses, and build those again in a later process."""

from __future__ import annotations

import pickle
import weakref
from collections import Counter
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from primitive_cache.errors import InputError, RefusalError
from primitive_cache.graph import entries
from primitive_cache.recordings.folder import CAPTURE, Folder
from primitive_cache.torch.runtime.threads import follow_thread_count

_KEPT, _COUNTED = 256, 1024
_FIRST_WRITE, _LONGEST_GAP = 16, 1 << 16  # Runs of plans. A server may never exit in order.


class UsedPlans:
    def __init__(self, folder: Folder, path: Path) -> None:
        self._folder, self._path = folder, path
        self._counts, self._others = Counter[Any](), dict[str, Any]()
        self._runs, self._due = 0, _FIRST_WRITE

    def attach(self, loader: Any) -> None:
        loader.note_plan = self._note
        weakref.finalize(loader, self._write)

    def _note(self, options: tuple[Any, ...], other: Any) -> None:
        if len(self._counts) < _COUNTED or options in self._counts:
            self._counts[options] += 1
            self._others[options[0]] = other
        self._runs += 1
        if self._runs >= self._due:
            self._due += min(self._due, _LONGEST_GAP)
            self._write()

    def _write(self) -> None:
        """They only save time, so a folder that cannot take them is worth no warning."""
        self._counts = Counter(dict(Counter(dict(self._counts)).most_common(_KEPT)))
        with suppress(OSError, InputError):
            if (
                self._runs
                and self._path.with_suffix(CAPTURE).exists()
                and not self._folder.obstacle()
            ):
                stored = dict(self._counts), dict(self._others)
                self._folder.write(self._path, pickle.dumps(stored))

    def warm(self, seconds: float) -> None:
        """Build the most used first, for so long."""
        end = perf_counter() + seconds
        with suppress(OSError, InputError):
            counts, self._others = pickle.loads(self._folder.read(self._path))
            self._counts = Counter({options: count / 2 for options, count in counts.items()})
        follow_thread_count()
        for options, _ in self._counts.most_common():
            if perf_counter() < end:
                with suppress(RefusalError):
                    entries.find(options, self._others.get(options[0]))
