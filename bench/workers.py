"""Worker processes, none of which outlives the command that started it."""

from __future__ import annotations

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor

#: A fresh interpreter inherits no heap, no peak RSS and no threads.
CONTEXT = multiprocessing.get_context("spawn")


def end_with_parent() -> None:
    """Make this worker exit when its parent is gone, however that ended."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def pool(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, CONTEXT, initializer=end_with_parent)
