"""Decoders beside CTranslate2: tokens a second, memory, accuracy, and the cost of a long cache."""

from __future__ import annotations

import importlib
import logging
import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
import transformers

import primitive_cache as pc
from primitive_cache.bench.speed import rivals
from primitive_cache.bench.speed.models import WORKLOADS
from primitive_cache.bench.speed.race import Runner
from primitive_cache.bench.speed.timing import rss, show
from primitive_cache.bench.text import mebibytes, seconds
from primitive_cache.bench.workers import pool
from primitive_cache.torch import optimize

_PROMPT, _NEW_TOKENS, _TURNS, _SCORED = 64, 48, 6, 250
_LENGTHS, _STEPS = (100, 2000), 16
_VARIANTS = "eager", "float32", "ctranslate2 float32", "int8", "ctranslate2 int8"
_TEXT = Path(__file__).resolve().parents[2] / "LICENSE"
_served: dict[str, Any] = {}


def _converted(name: str) -> Path:
    return rivals.exported(name).with_name("ctranslate2")


def _prepare(name: str, has_rival: bool) -> tuple[list[int], list[str]]:
    """Return the tokens of a text, as numbers and as CTranslate2 takes them."""
    logging.disable(logging.WARNING)
    source = WORKLOADS[name].load().name_or_path
    if has_rival and not _converted(name).exists():
        converter = importlib.import_module("ctranslate2").converters.TransformersConverter(source)
        converter.convert(str(_converted(name)), quantization="float32")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(" ".join(_TEXT.read_text().split()))["input_ids"]
    return tokens, tokenizer.convert_ids_to_tokens(tokens)


def _load(name: str, variant: str) -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if variant.startswith("ctranslate2"):
        options = {"compute_type": variant.split()[1], "intra_threads": torch.get_num_threads()}
        generator = importlib.import_module("ctranslate2").Generator
        _served["generator"] = generator(str(_converted(name)), **options)
    else:
        _served["model"] = model = WORKLOADS[name].load()
        model.generation_config.eos_token_id = None
        if variant != "eager":
            optimize(model, inplace=True, freeze=True, precision=variant)
    return os.getpid()


def _generate(tokens: list[int], words: list[str]) -> tuple[list[int], float, int]:
    start = perf_counter()
    if generator := _served.get("generator"):
        lengths = {"max_length": _NEW_TOKENS, "end_token": []}
        (result,) = generator.generate_batch([words], include_prompt_in_result=False, **lengths)
        found = result.sequences_ids[0]
    else:
        with torch.inference_mode():
            prompt = torch.tensor([tokens])
            result = _served["model"].generate(prompt, do_sample=False, max_new_tokens=_NEW_TOKENS)
        found = result[0, len(tokens) :].tolist()
    return found, perf_counter() - start, rss()


def _scores(tokens: list[int], words: list[str]) -> Any:
    """Return the logarithms of each next token's probabilities."""
    if generator := _served.get("generator"):
        return np.array(generator.forward_batch([words], return_log_probs=True))[0]
    with torch.inference_mode():
        return _served["model"](torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def _at_lengths(tokens: list[int]) -> tuple[list[float], int]:
    """Return a token's median time at each length, in turns, and the entries made meanwhile."""
    model, one = _served["model"], torch.tensor([tokens[:1]])
    if model.config.max_position_embeddings < max(_LENGTHS) + _STEPS * _TURNS:
        return [], 0
    with torch.inference_mode():
        results = [model(torch.tensor([(tokens * n)[:n]]), logits_to_keep=1) for n in _LENGTHS]
        caches = [v for r in results for v in r.values() if isinstance(v, transformers.Cache)]
        times: list[list[float]] = [[] for _ in caches]
        misses = []
        for _ in range(_TURNS):
            for cache, own in zip(caches, times, strict=True):
                for _ in range(_STEPS):
                    start = perf_counter()
                    model(one, None, None, cache)
                    own.append(perf_counter() - start)
            misses.append(pc.stats().misses)
    return [median(own[_STEPS:]) for own in times], misses[-1] - misses[0]


def compare(names: Sequence[str], has_rival: bool) -> None:
    """The variants take turns, each in its own process. Ours have `freeze=True`."""
    for name in names:
        with pool(1) as worker:
            text = worker.submit(_prepare, name, has_rival).result()
        with ExitStack() as stack:
            variants = [v for v in _VARIANTS if has_rival or not v.startswith("ctranslate2")]
            runners = {v: Runner.started(stack, _load, name, v) for v in variants}
            _compare(name, runners, text)


def _compare(name: str, runners: dict[str, Runner], text: tuple[list[int], list[str]]) -> None:
    same = dict.fromkeys(runners, 0)
    for turn in range(_TURNS + 1):
        expected = None
        for variant, runner in runners.items():
            prompt = (each[turn * _PROMPT :][:_PROMPT] for each in text)
            found, taken, runner.peak = runner.ask(_generate, *prompt)
            expected = expected or found
            same[variant] += found == expected
            runner.times.append(taken)
    rows, exact = [], None
    for variant, runner in runners.items():
        scores = runner.ask(_scores, *(each[:_SCORED] for each in text))
        exact = scores if exact is None else exact
        divergence = (np.exp(exact) * (exact - scores)).sum(-1).mean()
        speed = f"{_NEW_TOKENS / median(runner.times[1:]):.1f}"
        agreed = f"{same[variant]} of {_TURNS + 1}"
        rows.append((variant, speed, mebibytes(runner.peak), agreed, f"{abs(divergence):.4f}"))
    header = "variant", "tokens a second", "RSS", "eager's tokens", "KL divergence"
    show(f"{name}: {_NEW_TOKENS} tokens after a prompt of {_PROMPT}", header, rows)
    times, misses = runners["float32"].ask(_at_lengths, text[0])
    if times:
        row = *map(seconds, times), f"{times[1] / times[0]:.2f}", str(misses)
        show(
            f"{name}: a token in float32",
            (*map("at {:,}".format, _LENGTHS), "ratio", "misses"),
            [row],
        )
