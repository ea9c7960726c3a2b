"""Small architectures on sizes that are mostly new: `optimize` beside eager and ONNX Runtime."""

from __future__ import annotations

import importlib
import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from statistics import geometric_mean
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from primitive_cache.bench.speed import rivals
from primitive_cache.bench.speed.architectures import ARCHITECTURES, HARD_TO_CAPTURE, Request
from primitive_cache.bench.speed.race import error
from primitive_cache.bench.speed.timing import show
from primitive_cache.bench.text import seconds
from primitive_cache.bench.workers import pool
from primitive_cache.torch import optimize, seal, stats

_TURNS, _REQUESTS, _WARM_UP = 4, 16, (2, 1, 3)
_PAUSE = 0.05  # A rival's idle threads spin for a while.
_HEADER = (
    "model",
    "over eager",
    "new over known",
    "over ONNX Runtime",
    "a request",
    "first answer",
    "plans",
    "error",
)


class _Figures(NamedTuple):
    over_eager: float
    new_over_known: float
    over_rival: float | None
    seconds: float
    first: float
    plans: float
    error: float


class _Whole(nn.Module):
    def __init__(self, name: str, keys: Sequence[str]) -> None:
        super().__init__()
        self.model, self.answer, self.keys = (
            ARCHITECTURES[name].load(),
            ARCHITECTURES[name].answer,
            keys,
        )

    def forward(self, *tensors: Tensor) -> Any:
        return self.answer(self.model, dict(zip(self.keys, tensors, strict=True)))


def _quietly() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]


def _exported(name: str) -> Path:
    return rivals.exported("zoo").with_name(f"{name}.onnx")


def _export(name: str) -> None:
    """Trace the model, with every size that differs between some requests as a variable."""
    _quietly()
    random = Random(0)
    requests = [ARCHITECTURES[name].draw(random, batch) for batch in _WARM_UP * 3]
    first = requests[0]
    axes = {
        key: [at for at in range(x.ndim) if len({r[key].shape[at] for r in requests}) > 1]
        for key, x in first.items()
    }
    _exported(name).parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        given: Any = _Whole(name, list(first)).eval(), tuple(first.values()), _exported(name)
        torch.onnx.export(*given, input_names=list(first), dynamic_axes=axes, dynamo=False)


def _session(name: str) -> Callable[[Request], Any]:
    session = rivals.session(_exported(name))
    keys = [given.name for given in session.get_inputs()]
    return lambda request: session.run(None, {key: request[key].numpy() for key in keys})[0]


def _rival(name: str, eager: Callable[[Request], Any]) -> Callable[[Request], Any] | None:
    """Return None unless the export gives eager's answers at other sizes than its own."""
    random = Random(1)
    try:
        answer = _session(name)
        for request in (ARCHITECTURES[name].draw(random, batch) for batch in _WARM_UP):
            np.testing.assert_allclose(answer(request), eager(request), 1e-2, 1e-2)
    except Exception:  # ONNX Runtime's errors have no common class.
        return None
    return answer


def _measure(name: str, has_rival: bool) -> _Figures:
    """Each variant answers several requests in a row, so that it finds the CPU's caches its own."""
    _quietly()
    architecture, random, worst = ARCHITECTURES[name], Random(0), 0.0
    fast = optimize(model := architecture.load())
    eager, ours = (partial(architecture.answer, each) for each in (model, fast))
    with torch.inference_mode():
        rival = _rival(name, eager) if has_rival else None
        variants: list[Callable[[Request], Any]] = [eager, ours, ours, *([rival] if rival else [])]
        ends = [perf_counter()]
        for batch in _WARM_UP:
            ours(architecture.draw(random, batch))
            ends.append(perf_counter())
        if name in HARD_TO_CAPTURE:
            seal(fast)
        spent, before = np.zeros(len(variants)), stats(fast)["plans"]
        for _ in range(_TURNS):
            requests = [architecture.draw(random, 1 + at % 2) for at in range(_REQUESTS)]
            lasts = []
            for at, variant in enumerate(variants):
                sleep(_PAUSE)
                start = perf_counter()
                for request in requests:
                    answer = variant(request)
                spent[at] += perf_counter() - start
                lasts.append(answer)
            worst = max(worst, error(lasts[1].numpy(), lasts[0].numpy()))
    count, (theirs, new, known, *rest) = _TURNS * _REQUESTS, spent
    plans = (stats(fast)["plans"] - before) / count / 2
    return _Figures(
        theirs / new,
        new / known,
        rest[0] / new if rest else None,
        new / count,
        ends[1] - ends[0],
        plans,
        worst,
    )


def compare(patterns: Sequence[str], has_rival: bool) -> None:
    """Run the models whose names hold one of the patterns, or else all, each in its own process."""
    if has_rival:
        importlib.import_module("onnxruntime")
    figures, rows = dict[str, _Figures](), []
    for name, architecture in ARCHITECTURES.items():
        if patterns and not any(pattern in name for pattern in patterns):
            continue
        exports = has_rival and not architecture.generates and name not in HARD_TO_CAPTURE
        if exports and not _exported(name).exists():
            with pool(1) as worker:
                worker.submit(_export, name).exception()  # One that fails has no rival.
        with pool(1) as worker:
            figures[name] = f = worker.submit(_measure, name, exports).result()
        ratios = ("" if ratio is None else f"{ratio:.2f}" for ratio in f[:3])
        rows.append(
            (
                name,
                *ratios,
                seconds(f.seconds),
                seconds(f.first),
                f"{f.plans:.1f}",
                f"{f.error:.0e}",
            )
        )
    counted = [f for name, f in figures.items() if name not in HARD_TO_CAPTURE]
    columns = [[f[at] for f in counted if f[at] is not None] for at in range(3)]
    means = (f"{geometric_mean(column):.2f}" if column else "" for column in columns)  # type: ignore[arg-type]
    show(
        "The zoo, on 64 requests after a warm-up",
        _HEADER,
        [*rows, ("geometric mean", *means, "", "", "", "")],
    )
