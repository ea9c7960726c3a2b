"""What the command `record` writes: oneDNN's log, and the lookups of our own caches."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from primitive_cache.bench import frameworks
from primitive_cache.bench.streams.readers import verbose
from primitive_cache.recordings.jsonl import Batch
from primitive_cache.recordings.writer import Writer


class _Part:
    """What one process of the command records.

    It is taken out of its folder, since a later process with the same id would write over it.
    """

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")
        path.unlink()
        self.names: dict[int, str] = {}

    def new_batches(self) -> Iterator[Batch]:
        """Yield those that were added. Close the file if no more can come."""
        import fcntl

        is_over = False
        if self.file.tell():  # So the writer has its lock, until it ends in whatever way.
            with suppress(OSError):
                fcntl.flock(self.file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_over = True
        while (line := self.file.readline()).endswith(b"\n"):
            yield Batch.model_validate_json(line)
        self.file.seek(-len(line), os.SEEK_CUR)
        if is_over:
            self.file.close()


class Tape:
    """Our caches' recordings are copied as they grow, so that a kill costs only a moment."""

    def __init__(self, writer: Writer, folder: Path, framework: str) -> None:
        self.lookups = 0
        self.failure = ""
        self.framework = framework
        self._writer = writer
        self._folder = folder
        self._parts: list[_Part] = []
        self._runtime = ""
        #: The lines that showed work, but no lookup.
        self.other_lines = Counter[str]()
        self._has_events = False
        self._logging = self._recording = 0

    @property
    def processes(self) -> int:
        """The most that share one stream."""
        return max(self._logging, self._recording)

    @property
    def is_silent(self) -> bool:
        return not self._has_events

    def add_log(self, text: str, loaded: Collection[str]) -> None:
        writer, events = self._writer, verbose.events(text)[0]
        self.other_lines += verbose.other_lines(text)
        if count := verbose.headers(text):
            self._logging += count
            writer.note(processes=self._logging)
        self._runtime = self._runtime or verbose.runtime(text)
        if events and not self._has_events:
            self._has_events = True
            self.framework = self.framework or frameworks.likeliest(loaded, self._runtime)
            unnamed = frameworks.UNNAMED if self._runtime == "threadpool" else None
            writer.note(source=verbose.marker(text), framework=self.framework or unnamed)
        is_in_front = bool(frameworks.front_of(self.framework)) and self.framework != "openvino"
        for _, operation, identity, milliseconds in events:
            seconds = verbose.seconds(milliseconds)
            if operation == "exec":
                writer.kernel(identity, seconds, keeps_order=True)
            else:
                writer.lookup(identity, None if operation == "create:cache_hit" else seconds)
                if operation == "create":
                    writer.note(uncached=True)
            self.lookups += (operation == "exec") == is_in_front

    def flush(self, rss: int | None) -> None:
        self._writer.flush(rss)
        self._parts += map(_Part, sorted(self._folder.glob("*.jsonl")))
        for part in self._parts:
            for batch in part.new_batches():
                self._copy(batch, part)
        self._parts = [part for part in self._parts if not part.file.closed]

    def close(self) -> None:
        self.flush(None)
        self._writer.close()
        if error := self._writer.failure:
            self.failure = error.strerror or str(error)
        elif not all(part.file.tell() for part in self._parts):
            self.failure = f"a process could write nothing to {self._folder}"
        for part in self._parts:
            part.file.close()

    def _copy(self, batch: Batch, part: _Part) -> None:
        writer, names = self._writer, part.names
        self._recording += bool(batch.keys and not names)
        names.update(batch.keys)
        if batch.failure:
            self.failure = f"{batch.failure}, in {self._folder}"
        if not (batch.lookups or batch.kernels):
            return
        writer.marks = {"own": True, "processes": self._recording}
        if batch.caches:
            writer.note(caches=batch.caches)
        misses = {position: (seconds, nbytes) for position, seconds, nbytes in batch.misses}
        for position, number in enumerate(batch.lookups):
            writer.lookup(names[number], *misses.get(position, (None, None)))
        for number, seconds in batch.kernels:
            writer.kernel(names[number], seconds)
        writer.flush(batch.rss)
        writer.marks = {}
        self.lookups += len(batch.lookups)
