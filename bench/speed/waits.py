"""What requests wait for: captures, a restart, and a new kind of request after `seal`."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch

from primitive_cache.bench.speed.models import WORKLOADS
from primitive_cache.bench.speed.race import requests
from primitive_cache.bench.speed.requests import Sizes
from primitive_cache.bench.speed.timing import show
from primitive_cache.bench.text import mebibytes, seconds
from primitive_cache.bench.workers import pool
from primitive_cache.recordings import folder
from primitive_cache.torch import optimize, seal, stats

#: The lengths of the prompts, and the beams.
_KINDS = {
    "a batch": ((12, 9), 1),
    "one prompt": ((12,), 1),
    "beams": ((12,), 3),
    "a prompt of one token": ((1,), 1),
}


def _timed(action: Callable[[], object]) -> float:
    start = perf_counter()
    with torch.inference_mode():
        action()
    return perf_counter() - start


def _first_answer(name: str, sizes: Sizes, path: str) -> tuple[float, int, int]:
    """Return the time from `optimize` on, the captures, and the bytes in the folder."""
    warnings.simplefilter("ignore")
    os.environ["PRIMITIVE_CACHE_DIR"] = path
    model, request, start = WORKLOADS[name].load(), next(requests(name, sizes)), perf_counter()
    optimize(model, inplace=True)
    taken = perf_counter() - start + _timed(lambda: WORKLOADS[name].answer(model, *request))
    kept: Any = folder.configured()
    return taken, len(stats(model)["captures"]), sum(status.st_size for _, status in kept.files())


def restarts(sizes: Sizes, names: Sequence[str]) -> None:
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory(prefix="primitive-cache-") as path:
            runs = []
            for _ in range(2):
                with pool(1) as worker:
                    runs.append(worker.submit(_first_answer, name, sizes, path).result())
        (first, count, nbytes), (second, again, _) = runs
        times = seconds(first), seconds(second), f"{second / first:.2f}"
        rows.append((name, *times, f"{count}, then {again}", mebibytes(nbytes)))
    header = "model", "first process", "second", "ratio", "captures", "folder"
    show("From optimize to the first answer", header, rows)


def _generating(model: Any, lengths: Sequence[int], beams: int) -> Callable[[], object]:
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "num_beams": beams}
    return lambda: model.generate(1000 * mask, attention_mask=mask, pad_token_id=0, **options)


def _kinds(name: str) -> list[tuple[str, ...]]:
    warnings.simplefilter("ignore")
    eager = WORKLOADS[name].load()
    fast, sealed = optimize(eager), optimize(eager)
    seal(sealed)
    rows = []
    for kind, request in _KINDS.items():
        before, answer = len(stats(fast)["captures"]), _generating(fast, *request)
        wait = _timed(answer) - _timed(answer)
        theirs = min(_timed(_generating(eager, *request)) for _ in range(2))
        times = map(seconds, (max(wait, 0), _timed(_generating(sealed, *request)), theirs))
        rows.append((kind, str(len(stats(fast)["captures"]) - before), *times))
    return rows


def kinds(names: Sequence[str]) -> None:
    """The sealed model has had no warm-up at all."""
    for name in names:
        with pool(1) as worker:
            rows = worker.submit(_kinds, name).result()
        header = "request", "captures", "their wait", "after seal", "eager"
        show(f"{name}: the first request of each kind", header, rows)
