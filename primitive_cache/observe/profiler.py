"""Write a Chrome trace of creations, executions, evictions and memory."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Hashable, Iterator
from threading import get_native_id
from time import perf_counter
from typing import Any

from primitive_cache.accounting import Memory, memory
from primitive_cache.caching.events import Bounds
from primitive_cache.ir.key import Key
from primitive_cache.observe.session import Session, log
from primitive_cache.recordings import keys
from primitive_cache.recordings.writer import open_alone

#: The trace holds this many of the latest events.
CAPACITY = 100_000


class Profiler(Session):
    """Keeps raw tuples, and formats them only when it writes the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._forget()

    def created(
        self, key: Hashable, start: float, end: float, cost: float, nbytes: int, bounds: Bounds
    ) -> None:
        self._add("create", key, start, end, memory())

    def executed(self, key: Hashable, start: float, end: float) -> None:
        self._add("execute", key, start, end, None)

    def evicted(self, key: Hashable) -> None:
        now = perf_counter()
        self._add("evict", key, now, now, memory())

    def _add(self, kind: str, key: Hashable, start: float, end: float, held: Memory | None) -> None:
        self._seen += 1
        self._events.append((kind, key, start, end, get_native_id(), held))

    def _open(self) -> None:
        self.path.open("a").close()  # A bad path should fail now, not after the run.

    def _close(self) -> None:
        dropped = max(self._seen - CAPACITY, 0)
        try:
            if (
                not (self._seen or self.replaces_anyway)
                and self.path.is_file()
                and self.path.stat().st_size
            ):
                return
            os.close(open_alone(self.path))  # Another process may be recording to it.
            with self.path.open("w", encoding="utf-8") as file:
                file.write(f'{{"otherData":{{"dropped_events":{dropped}}},"traceEvents":[\n')
                for index, event in enumerate(self._trace()):
                    file.write(",\n" * bool(index) + json.dumps(event))
                file.write("\n]}\n")
        except OSError as error:
            log.warning("the profile was not written to %s: %s", self.path, error)
        self._forget()

    def _trace(self) -> Iterator[dict[str, Any]]:
        pid = os.getpid()

        def counter(at: float, held: Memory) -> dict[str, Any]:
            kinds = {
                kind: usage.current for kind, usage in held._asdict().items() if kind != "total"
            }
            return {
                "name": "memory",
                "ph": "C",
                "ts": at * 1e6,
                "pid": pid,
                "tid": get_native_id(),
                "args": kinds,
            }

        for kind, key, start, end, thread, held in self._events.copy():
            yield {
                "name": f"{kind} {key.operator if isinstance(key, Key) else 'entry'}",
                "cat": kind,
                **(
                    {"ph": "i", "s": "t"}
                    if kind == "evict"
                    else {"ph": "X", "dur": (end - start) * 1e6}
                ),
                "ts": start * 1e6,
                "pid": pid,
                "tid": thread,
                "args": {"key": keys.encode(key)[:1024]},
            }
            if held is not None:
                yield counter(end, held)
        yield counter(perf_counter(), memory())

    def _forget(self) -> None:
        self._seen = 0
        self._events: deque[tuple[str, Hashable, float, float, int, Memory | None]] = deque(
            maxlen=CAPACITY
        )
