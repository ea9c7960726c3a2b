"""Real models on real request sizes: `optimize` beside its rivals, from an empty cache."""

from __future__ import annotations

import itertools
import logging
import os
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import geometric_mean
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from primitive_cache.bench.replay.live import peak_rss
from primitive_cache.bench.speed import rivals
from primitive_cache.bench.speed.models import WORKLOADS, Request
from primitive_cache.bench.speed.requests import Sizes
from primitive_cache.bench.speed.timing import show
from primitive_cache.bench.text import mebibytes, seconds
from primitive_cache.bench.workers import pool
from primitive_cache.torch.capture import private_api

_TURNS = 20
_SETTLED, _NEW_SIZES, _MOST_SEARCHED = 200, 30, 1000
_HEADER = (
    *("variant", "a request", "x eager", "optimize x this", "p99", "longest", "first answer"),
    *("later captures", "peak RSS", "error"),
)

_served: dict[str, Any] = {}  # The one model of a worker process.


class _Answer(NamedTuple):
    result: Any
    seconds: float
    #: The graphs that the process has captured so far.
    captures: int


def requests(name: str, sizes: Sizes, count: int | None = None) -> Iterator[Request]:
    torch.manual_seed(0)
    return itertools.islice(WORKLOADS[name].requests(sizes), count or WORKLOADS[name].request_count)


def error(result: Any, expected: Any) -> float:
    return float(np.abs(result - expected).max() / np.abs(expected).max())


def cosines(rows: Any, others: Any) -> Any:
    lengths = np.linalg.norm(rows, axis=-1) * np.linalg.norm(others, axis=-1)
    return (rows * others).sum(-1) / lengths


def _prepare(name: str, variant: str, sizes: Sizes) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rivals.prepare(name, variant, next(requests(name, sizes)))


def prepare(name: str, variants: Sequence[str], sizes: Sizes) -> None:
    for variant in variants:
        if not rivals.is_ready(name, variant):
            with pool(1) as worker:
                worker.submit(_prepare, name, variant, sizes).result()


def _load(name: str, variant: str, folder: str) -> int:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    warnings.simplefilter("ignore")  # The peers' deprecations would break up the tables.
    if variant in rivals.IN_PYTORCH:
        _served["model"] = WORKLOADS[name].load()
    return os.getpid()


def _captures(variant: str) -> int:
    is_plain = variant in ("eager", "layers") or variant not in rivals.IN_PYTORCH
    return 0 if is_plain else private_api.count_graphs()


def _answer(name: str, variant: str, turn: Sequence[Any]) -> tuple[list[_Answer], int]:
    answers = []
    for request in turn:
        tensors = list(map(torch.from_numpy, request))
        start = perf_counter()
        if "answer" not in _served:
            _served["answer"] = rivals.answerer(name, variant, _served.get("model"))
        with torch.inference_mode():
            result = _served["answer"](*tensors)
        taken = perf_counter() - start
        result = np.array(result)
        if result.ndim == 3 and len(request) == 2:  # Only real positions count.
            result = result[request[1] > 0]
        answers.append(_Answer(result, taken, _captures(variant)))
    return answers, peak_rss()


@dataclass
class Runner:
    worker: Executor
    pid: int
    times: list[float] = field(default_factory=list)
    captures: list[int] = field(default_factory=list)
    peak: int = 0
    error: float = 0.0
    #: The mean over each result's rows.
    cosines: list[float] = field(default_factory=list)

    @classmethod
    def started(cls, stack: ExitStack, load: Callable[..., int], *arguments: Any) -> Runner:
        """`load` returns its process's id."""
        worker = stack.enter_context(pool(1))
        stack.callback(os.kill, pid := worker.submit(load, *arguments).result(), signal.SIGCONT)
        return cls(worker, pid)

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """An idle rival's threads go on spinning, so it is stopped between its turns."""
        os.kill(self.pid, signal.SIGCONT)
        result = self.worker.submit(function, *arguments).result()
        os.kill(self.pid, signal.SIGSTOP)
        return result


def _run(name: str, variants: Sequence[str], arrays: list[list[Any]]) -> dict[str, Runner]:
    runners, step = {}, -(-len(arrays) // _TURNS)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="primitive-cache-"))
        for variant in variants:
            runners[variant] = Runner.started(stack, _load, name, variant, folder)
        for turn in (arrays[:1], *(arrays[at : at + step] for at in range(1, len(arrays), step))):
            expected = None
            for variant, runner in runners.items():
                answers, runner.peak = runner.ask(_answer, name, variant, turn)
                results = [answer.result for answer in answers]
                expected = expected or results
                runner.times += [answer.seconds for answer in answers]
                runner.captures += [answer.captures for answer in answers]
                runner.error = max(runner.error, *map(error, results, expected))
                runner.cosines += [rows.mean() for rows in map(cosines, results, expected)]
    return runners


def in_turns(
    name: str, variants: Sequence[str], sizes: Sizes, count: int | None
) -> tuple[dict[str, Runner], dict[str, float]]:
    """Also return each variant's mean time. Errors are beside the first variant."""
    prepare(name, variants, sizes)
    arrays = [[tensor.numpy() for tensor in request] for request in requests(name, sizes, count)]
    runners = _run(name, list(dict.fromkeys(variants)), arrays)
    is_steady = ~np.diff([runner.captures for runner in runners.values()]).any(axis=0)
    return runners, {v: float(np.mean(r.times[1:], where=is_steady)) for v, r in runners.items()}


def _first_and_second(name: str, variant: str, sizes: Sizes) -> list[tuple[float, float]]:
    """Return the times of both calls, for each later request of a shape that no earlier one had."""
    warnings.simplefilter("ignore")
    rivals.IN_PYTORCH[variant](model := WORKLOADS[name].load())
    seen, times = set(), list[tuple[float, float]]()

    def timed(request: Request) -> float:
        start = perf_counter()
        WORKLOADS[name].answer(model, *request)
        return perf_counter() - start

    with torch.inference_mode():
        for at, request in enumerate(requests(name, sizes, _MOST_SEARCHED)):
            if at < _SETTLED:
                timed(request)
            elif request[0].shape not in seen and len(times) < _NEW_SIZES:
                times.append((timed(request), timed(request)))
            seen.add(request[0].shape)
    return times


def new_sizes(sizes: Sizes, names: Sequence[str], variants: Sequence[str]) -> None:
    rows = []
    for name, variant in itertools.product(names, [v for v in variants if v in rivals.IN_PYTORCH]):
        with pool(1) as worker:
            times = np.array(worker.submit(_first_and_second, name, variant, sizes).result())
        if len(times):
            ratios = times[:, 0].sum() / times[:, 1].sum(), np.median(times[:, 0] / times[:, 1])
            rows.append((name, variant, str(len(times)), *(f"{ratio:.2f}" for ratio in ratios)))
    header = "model", "variant", "new sizes", "in all", "median"
    show(f"A new size's time over its second call's, after {_SETTLED} requests", header, rows)


def race(sizes: Sizes, names: Sequence[str], variants: Sequence[str], count: int | None) -> None:
    """The variants take turns, each in its own process.

    The first answer stands apart. The means also leave out, for all variants alike, each request
    at which one captured a graph. The p99 and the longest keep those.
    """
    gains: dict[str, dict[str, float]] = {}
    for name in names:
        entered = [variant for variant in variants if rivals.takes(variant, name)]
        runners, means = in_turns(name, ["eager", "optimize", *entered], sizes, count)
        rows = []
        for variant, r in runners.items():
            gain = gains.setdefault(variant, {})[name] = means[variant] / means["optimize"]
            waits = float(np.percentile(r.times[1:], 99)), max(r.times[1:]), r.times[0]
            speeds = (
                seconds(means[variant]),
                f"{means['eager'] / means[variant]:.2f}",
                f"{gain:.2f}",
            )
            rest = str(r.captures[-1] - r.captures[0]), mebibytes(r.peak), f"{r.error:.0e}"
            rows.append((variant, *speeds, *map(seconds, waits), *rest))
        show(f"{name}: {len(r.times)} requests", _HEADER, rows)
    for variant, each in gains.items():
        if variant != "optimize":
            mean = geometric_mean(each.values())
            print(f"optimize over {variant}: {mean:.2f}, the geometric mean of {len(each)}")
