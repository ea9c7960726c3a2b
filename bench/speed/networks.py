"""Whole networks beside PyTorch: the examples, and `optimize`."""

from __future__ import annotations

import itertools
import runpy
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import mkldnn

import primitive_cache as pc
from primitive_cache.bench.replay.live import peak_rss
from primitive_cache.bench.speed.models import WORKLOADS, Request
from primitive_cache.bench.speed.requests import Sizes
from primitive_cache.bench.speed.timing import rss, show
from primitive_cache.bench.text import mebibytes, seconds
from primitive_cache.bench.workers import pool
from primitive_cache.errors import InputError
from primitive_cache.torch import optimize


def _requests(name: str, sizes: Sizes) -> Iterator[Request]:
    torch.manual_seed(0)
    return itertools.islice(WORKLOADS[name].requests(sizes), WORKLOADS[name].request_count)


def _error(result: Any, expected: Any) -> float:
    return float(np.abs(result - expected).max() / np.abs(expected).max())


@torch.inference_mode()
def examples(sizes: Sizes) -> None:
    if not Path("examples/minilm.py").exists():
        raise InputError("the examples are not installed: run this in the repository's root")
    rows = []
    for name, kind in (("resnet18", "ResNet18"), ("minilm", "MiniLM")):
        example = runpy.run_path(f"examples/{name}.py")
        ours, theirs = example[kind](example["load_weights"]()), WORKLOADS[name].load()
        totals, worst = np.zeros(2), 0.0
        for request in _requests(name, sizes):
            start = perf_counter()
            result = ours(*(tensor.numpy() for tensor in request))
            middle = perf_counter()
            expected = WORKLOADS[name].answer(theirs, *request)
            if name == "minilm":
                expected = (expected * request[1][..., None]).sum(1) / request[1].sum(
                    1, keepdim=True
                )
            totals += middle - start, perf_counter() - middle
            worst = max(worst, _error(result, expected.numpy()))
        rows.append((name, *map(seconds, totals), f"{totals[1] / totals[0]:.2f}", f"{worst:.0e}"))
    show("The examples, creation included", ("model", "ours", "PyTorch", "ratio", "error"), rows)


def _to_mkldnn(model: nn.Module) -> Any:
    """Convert ResNet whole. Of the others, only the linear layers can be."""
    if not hasattr(model, "config"):
        converted = mkldnn.to_mkldnn(model)  # type: ignore[no-untyped-call]
        return lambda x: converted(x.to_mkldnn()).to_dense()
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, mkldnn.to_mkldnn(child))  # type: ignore[no-untyped-call]
    return model


VARIANTS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "optimize": lambda model: optimize(model, inplace=True),
    "channels-last": lambda model: model.to(memory_format=torch.channels_last),
    "to_mkldnn": _to_mkldnn,
    "compile": lambda model: torch.compile(model, dynamic=True),
}

_served: dict[str, Any] = {}  # The one model of a worker process.


def _load(name: str) -> None:
    warnings.simplefilter("ignore")  # The peers' deprecations would break up the tables.
    _served["model"] = WORKLOADS[name].load()


def _answer(name: str, variant: str, request: Sequence[Any]) -> tuple[Any, float, int]:
    tensors = list(map(torch.from_numpy, request))
    start = perf_counter()
    if "variant" not in _served:
        _served["variant"] = VARIANTS[variant](_served.pop("model"))
    with torch.inference_mode():
        result = WORKLOADS[name].answer(_served["variant"], *tensors)
    return result.numpy(), perf_counter() - start, peak_rss()


def adapter(sizes: Sizes, names: Sequence[str], variants: Sequence[str], count: int | None) -> None:
    """Each variant has a process of its own, and they take turns at every request."""
    gains = []
    for name in names:
        times: dict[str, list[float]] = {
            variant: [] for variant in dict.fromkeys(("eager", *variants))
        }
        peaks, errors, failures = {}, dict.fromkeys(times, 0.0), {}
        with ExitStack() as stack:
            workers = {variant: stack.enter_context(pool(1)) for variant in times}
            for loading in [worker.submit(_load, name) for worker in workers.values()]:
                loading.result()
            for request in itertools.islice(_requests(name, sizes), count):
                arrays, results = [tensor.numpy() for tensor in request], {}
                for variant in [v for v in times if v not in failures]:
                    time.sleep(0.02)  # The previous worker's OpenMP threads spin for a while.
                    future = workers[variant].submit(_answer, name, variant, arrays)
                    if variant != "eager" and (failure := future.exception()):
                        failures[variant] = type(failure).__name__
                        continue
                    results[variant], spent, peaks[variant] = future.result()
                    times[variant].append(spent)
                    errors[variant] = max(
                        errors[variant], _error(results[variant], results["eager"])
                    )
        speeds = {
            v: sum(times["eager"][1:]) / sum(t[1:]) for v, t in times.items() if v not in failures
        }
        gains.append(speeds.get("optimize", float("nan")))
        rows = [
            (
                v,
                f"{speed:.2f}",
                seconds(float(np.percentile(times[v][1:], 99))),
                seconds(times[v][0]),
                mebibytes(peaks[v]),
                f"{errors[v]:.0e}",
            )
            for v, speed in speeds.items()
        ]
        rows += [
            (variant, f"fails: {failure}", "", "", "", "") for variant, failure in failures.items()
        ]
        title = f"{name}: {len(times['eager'])} requests, {seconds(sum(times['eager']))} in eager"
        show(title, ("variant", "throughput", "p99", "first answer", "peak RSS", "error"), rows)
    print(f"optimize over eager, geometric mean: {geometric_mean(gains):.2f}\n")


def _memory(
    name: str, variant: str, shapes: list[tuple[int, ...]]
) -> tuple[int, int, int, int, int]:
    model, early = VARIANTS[variant](WORKLOADS[name].load()), 0
    with torch.inference_mode():
        for index, shape in enumerate(shapes, 1):
            WORKLOADS[name].answer(model, torch.randn(shape))
            early = rss() if index == len(shapes) // 5 else early
    return early, rss(), peak_rss(), pc.memory().weights.current, pc.stats().entries


def memory(sizes: Sizes, names: Sequence[str], count: int) -> None:
    """Run `count` distinct sizes, the largest first, each way in a fresh process."""
    from unittest import mock

    for name in (name for name in names if name in ("resnet18", "wav2vec2")):
        shapes = list(
            dict.fromkeys(
                tuple(x.shape)
                for (x,) in itertools.islice(WORKLOADS[name].requests(sizes), 5 * count)
            )
        )[:count]
        shapes.insert(0, shapes.pop(int(np.argmax(np.prod(shapes, axis=1)))))
        rows = []
        for label, variant, capacity in (
            ("optimize", "optimize", "1024"),
            ("eager, oneDNN's cache off", "eager", "0"),
        ):
            with (
                mock.patch.dict("os.environ", ONEDNN_PRIMITIVE_CACHE_CAPACITY=capacity),
                pool(1) as worker,
            ):
                *figures, entries = worker.submit(_memory, name, variant, shapes).result()
            rows.append((label, *map(mebibytes, figures), str(entries)))
        header = (
            "variant",
            f"after {len(shapes) // 5}",
            f"after {len(shapes)}",
            "peak",
            "packed weights",
            "entries",
        )
        show(f"{name}: RSS over distinct sizes", header, rows)
