"""Each precision of `optimize` beside the rivals' same one: its speed, and what it costs."""

from __future__ import annotations

import csv
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from primitive_cache.bench.speed import race, rivals
from primitive_cache.bench.speed.models import EMBEDDERS, WORKLOADS
from primitive_cache.bench.speed.requests import Sizes
from primitive_cache.bench.speed.timing import show
from primitive_cache.bench.text import mebibytes, seconds
from primitive_cache.bench.workers import pool
from primitive_cache.errors import InputError

#: Each of ours, with its rivals.
_RIVALS = {
    "skip_padding": ("onnxruntime",),
    "bfloat16": ("openvino-default",),
    "int8": ("onnxruntime-int8", "ctranslate2-int8"),
}
_ALL = tuple(variant for ours, theirs in _RIVALS.items() for variant in (ours, *theirs))
_BATCH = 32


def speeds(sizes: Sizes, names: Sequence[str], variants: Sequence[str], count: int | None) -> None:
    """Errors are beside `optimize` with no option, and leave padded positions out."""
    for name in names:
        entered = [v for v in variants or _ALL if rivals.takes(v, name)]
        runners, means = race.in_turns(name, ["optimize", *entered], sizes, count)
        rows = []
        for variant, r in runners.items():
            fastest = min((means[v] for v in _RIVALS.get(variant, ()) if v in means), default=0)
            ratios = means["optimize"] / means[variant], fastest / means[variant]
            errors = f"{r.error:.0e}", f"{np.mean(r.cosines):.5f}"
            shown = (f"{ratio:.2f}" if ratio else "" for ratio in ratios)
            rows.append((variant, seconds(means[variant]), *shown, *errors, mebibytes(r.peak)))
        header = (
            "variant",
            "a request",
            "x optimize",
            "x fastest rival",
            "error",
            "cosine",
            "peak RSS",
        )
        show(f"{name}: {len(runners['optimize'].times)} requests", header, rows)


def _pairs(path: Path) -> tuple[list[str], Any]:
    """Return all first sentences and then all second ones, and each pair's score."""
    firsts, seconds, scores = [], [], []
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file, skipinitialspace=True)
        try:
            for first, second, score, *rest in (row for row in rows if "".join(row).strip()):
                if not (first and second and np.isfinite(float(score))) or any(rest):
                    raise ValueError("one is missing, or there is more")
                firsts.append(first)
                seconds.append(second)
                scores.append(float(score))
            if not scores:
                raise ValueError("the file is empty")
        except (ValueError, csv.Error) as error:
            wanted = "two sentences and a score, between commas"
            raise InputError(f"{path}: line {rows.line_num} needs {wanted} ({error})") from None
    return firsts + seconds, np.array(scores)


def _answers(name: str, variant: str, texts: list[str]) -> Any:
    """Return each text's mean embedding, or else its logits."""
    warnings.simplefilter("ignore")
    model, answers = WORKLOADS[name].load(), dict[int, Any]()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    answer = rivals.answerer(name, variant, model)
    order = sorted(range(len(texts)), key=lambda at: len(texts[at]))
    for start in range(0, len(order), _BATCH):
        chosen = order[start : start + _BATCH]
        batch = tokenizer([texts[at] for at in chosen], padding=True, return_tensors="pt")
        with torch.inference_mode():
            result = np.array(answer(batch.input_ids, batch.attention_mask))
        if result.ndim == 3:
            result = result.mean(1, where=batch.attention_mask.numpy()[..., None] > 0)
        answers.update(zip(chosen, result, strict=True))
    return np.array([answers[at] for at in range(len(texts))], float)


def accuracy(path: Path, names: Sequence[str], variants: Sequence[str]) -> None:
    """Answer the STS benchmark's sentences, beside `optimize` in float32."""
    from scipy.stats import spearmanr

    texts, scores = _pairs(path)
    for name in names or (*EMBEDDERS, "distilbert"):
        rows, exact = [], None
        for variant in ("skip_padding", *(variants or ("bfloat16", "int8", "onnxruntime-int8"))):
            race.prepare(name, [variant], Sizes([]))
            with pool(1) as worker:
                found = worker.submit(_answers, name, variant, texts).result()
            exact = found if exact is None else exact
            if name in EMBEDDERS:
                cosines = race.cosines(found, exact)
                rank = spearmanr(race.cosines(*np.split(found, 2)), scores)[0]
                cells = f"{cosines.mean():.5f}", f"{cosines.min():.4f}", f"{100 * rank:.2f}"
            else:
                errors, others = np.abs(found - exact), found.argmax(1) != exact.argmax(1)
                cells = f"{errors.mean():.4f}", f"{errors.max():.3f}", str(others.sum())
            rows.append((variant, *cells))
        header = ("mean cosine", "least cosine", "Spearman")
        if name not in EMBEDDERS:
            header = "mean error of a logit", "largest", "other labels"
        show(f"{name}: {len(texts):,} sentences", ("variant", *header), rows)
