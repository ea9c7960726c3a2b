"""Worker processes, none of which outlives the command that started it."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import BaseContext
from typing import Any

#: A fresh interpreter inherits no heap, no peak RSS and no threads.
SPAWN = multiprocessing.get_context("spawn")


def quick() -> Any:
    """Return a context whose processes are forks of one fresh interpreter, which imports once."""
    # The fork server's socket lies in the temporary folder, and its path may have 107 bytes.
    if sys.platform != "linux" or len(os.fsencode(tempfile.gettempdir())) > 64:
        return SPAWN
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["primitive_cache.bench.cli"])
    return context


def begin() -> None:
    """Make this worker exit when its parent is gone, however that ended, and keep it off stdout."""
    sys.stdout = sys.stderr  # A user's policy may print.

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def pool(count: int, context: BaseContext = SPAWN) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, context, initializer=begin)
