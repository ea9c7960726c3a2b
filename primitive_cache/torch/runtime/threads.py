"""Let `torch.set_num_threads` apply to our kernels."""

from __future__ import annotations

import torch

from primitive_cache.backends.onednn.binding import library


def follow_thread_count() -> None:
    # Asking also makes PyTorch apply its setting to a new thread. The two differ only where
    # PyTorch and oneDNN have an OpenMP runtime each.
    lib = library.load()
    if (count := torch.get_num_threads()) != lib.team_size() and lib.openmp:
        lib.openmp.set_threads(count)
