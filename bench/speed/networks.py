"""Whole networks beside PyTorch: the examples, and the memory and checks of `optimize`."""

from __future__ import annotations

import itertools
import os
import random
import runpy
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers

import primitive_cache as pc
from primitive_cache.bench.replay.live import peak_rss
from primitive_cache.bench.speed.models import WORKLOADS, ResNet
from primitive_cache.bench.speed.race import error, requests
from primitive_cache.bench.speed.requests import Sizes
from primitive_cache.bench.speed.rivals import IN_PYTORCH
from primitive_cache.bench.speed.timing import rss, show
from primitive_cache.bench.text import mebibytes, seconds
from primitive_cache.bench.workers import pool
from primitive_cache.errors import InputError
from primitive_cache.graph.analysis import nan_checks as checks

_FEW, _MANY = 500, 5000


@torch.inference_mode()
def examples(sizes: Sizes) -> None:
    if not Path("examples/minilm.py").exists():
        raise InputError("the examples are not installed: run this in the repository's root")
    rows = []
    for name, kind in (("resnet18", "ResNet18"), ("minilm", "MiniLM")):
        example = runpy.run_path(f"examples/{name}.py")
        ours, theirs = example[kind](example["load_weights"]()), WORKLOADS[name].load()
        totals, worst = np.zeros(2), 0.0
        for request in requests(name, sizes):
            start = perf_counter()
            result = ours(*(tensor.numpy() for tensor in request))
            middle = perf_counter()
            expected = WORKLOADS[name].answer(theirs, *request)
            if name == "minilm":
                expected = (expected * request[1][..., None]).sum(1) / request[1].sum(
                    1, keepdim=True
                )
            totals += middle - start, perf_counter() - middle
            worst = max(worst, error(result, expected.numpy()))
        rows.append((name, *map(seconds, totals), f"{totals[1] / totals[0]:.2f}", f"{worst:.0e}"))
    show("The examples, creation included", ("model", "ours", "PyTorch", "ratio", "error"), rows)


@torch.inference_mode()
def nan_checks(sizes: Sizes, names: Sequence[str], count: int | None) -> None:
    """Time the checks that keep NaN in plans, as a share of each model's whole time."""
    enforce, spent = checks.enforce, list[float]()

    def timed(*arguments: Any) -> None:
        start = perf_counter()
        enforce(*arguments)
        spent.append(perf_counter() - start)

    rows, checks.enforce = [], timed  # type: ignore[assignment]
    for name in names:
        with torch.inference_mode(False):
            IN_PYTORCH["optimize"](model := WORKLOADS[name].load())
        first, *others = requests(name, sizes, count)
        WORKLOADS[name].answer(model, *first)
        spent.clear()
        start = perf_counter()
        for request in others:
            WORKLOADS[name].answer(model, *request)
        share = sum(spent) / (perf_counter() - start)
        rows.append((name, f"{len(spent) / len(others):.1f}", f"{share:.1%}"))
    checks.enforce = enforce
    show("The checks for NaN in plans", ("model", "for each request", "share of the time"), rows)


def _growth(is_encoder: bool) -> tuple[int, int, int]:
    kinds: Any = transformers
    if is_encoder:
        options = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}
        model = kinds.BertModel(kinds.BertConfig(num_hidden_layers=2, **options))
        shapes: list[Any] = list(itertools.product(range(1, 21), range(2, 262)))
    else:
        model, shapes = ResNet(18), list(itertools.product(range(40, 120), repeat=2))
    IN_PYTORCH["optimize"](model.eval())
    early, drawn = 0, [shapes.pop(), *random.Random(0).sample(shapes, _MANY - 1)]
    with torch.inference_mode():
        for index, shape in enumerate(drawn, 1):
            model(torch.randint(9999, shape) if is_encoder else torch.randn(1, 3, *shape))
            early = rss() if index == _FEW else early
    return early, rss(), pc.stats().entries


def flatness() -> None:
    """Run sizes that never return, the largest first, each model in a fresh process."""
    rows = []
    for name, is_encoder in (("a small BERT", True), ("ResNet-18", False)):
        with pool(1) as worker:
            early, late, entries = worker.submit(_growth, is_encoder).result()
        rows.append((name, mebibytes(early), f"{(late - early) / 2**20:.1f} MiB", str(entries)))
    show("RSS over new sizes", ("model", f"after {_FEW}", f"more after {_MANY:,}", "entries"), rows)


def _memory(
    name: str, variant: str, shapes: list[tuple[int, ...]]
) -> tuple[int, int, int, int, int]:
    model, early = WORKLOADS[name].load(), 0
    IN_PYTORCH[variant](model)
    with torch.inference_mode():
        for index, shape in enumerate(shapes, 1):
            WORKLOADS[name].answer(model, torch.randn(shape))
            early = rss() if index == len(shapes) // 5 else early
    return early, rss(), peak_rss(), pc.memory().weights.current, pc.stats().entries


def memory(sizes: Sizes, names: Sequence[str], count: int) -> None:
    """Run `count` distinct sizes, the largest first, each way in a fresh process."""
    for name in (name for name in names if name in ("resnet18", "wav2vec2", "wavlm")):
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
            ("with freeze=True", "freeze", "1024"),
            ("eager, oneDNN's cache off", "eager", "0"),
        ):
            os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = capacity  # The worker inherits it.
            with pool(1) as worker:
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
