from __future__ import annotations

import argparse
from pathlib import Path

from primitive_cache.backends.cuda.backend import gpus
from primitive_cache.bench.cli import info
from primitive_cache.bench.speed import footprints, overheads, policies, sizing_advice
from primitive_cache.bench.speed.programs import PROGRAMS
from primitive_cache.bench.speed.requests import Sizes
from primitive_cache.errors import InputError, UnsupportedError

_MODELS = (
    *("minilm-single", "minilm", "resnet18", "wav2vec2", "resnet18-small", "distilgpt2", "smollm2"),
    *("resnet50", "dinov2", "whisper", "t5", "cross-encoder", "hifigan"),
)
_RIVALS = "onnxruntime", "openvino", "compile"
_VARIANTS = (
    *(*_RIVALS, "eager", "layers", "freeze", "skip_padding", "bfloat16", "int8"),
    *("onnxruntime-int8", "openvino-default", "ctranslate2-int8"),
)
_TEXTS = "minilm-mixed", "minilm", "minilm-sorted", "cross-encoder", "minilm-single"
_DECODERS = "smollm2", "distilgpt2"
_RESTARTED = "minilm", "resnet18", "wav2vec2", "whisper", *_DECODERS
_FURTHER = (
    "wavlm",
    "minilm-mixed",
    "minilm-sorted",
    "minilm-even",
    "e5",
    "mpnet",
    "distilbert",
    "vit",
)


def _run(a: argparse.Namespace) -> None:
    sizes = Sizes(a.sizes)
    print(*info.lines(info.gather()), "", sep="\n")
    if a.suite == "cache":
        overheads.flatness()
        overheads.lookups()
        overheads.bookkeeping()
        overheads.caching()
    elif a.suite == "footprints":
        footprints.compare()
    elif a.suite == "operators":
        from primitive_cache.bench.speed import operators

        operators.tiny()
        operators.convolutions()
        operators.linear()
        operators.nan_scans()
    elif a.suite in ("shapes", "attention"):
        from primitive_cache.bench.speed import shapes

        if a.suite == "shapes":
            shapes.streams()
            shapes.misses()
            shapes.flatness()
        else:
            shapes.attention(sizes)
            shapes.normalizations()
    elif a.suite == "sweep":
        from primitive_cache.bench.speed import sweep

        sweep.convolutions(a.benchdnn)
    elif a.suite == "operations":
        from primitive_cache.bench.speed import operations

        operations.sweep(a.only)
    elif a.suite == "zoo":
        from primitive_cache.bench.speed import zoo

        zoo.compare(a.only, "onnxruntime" in (a.variant or ()))
    elif a.suite == "policies":
        policies.measured()
    elif a.suite == "policies-simulated":
        policies.simulated()
    elif a.suite == "advice":
        sizing_advice.check(sizes, a.program or (), a.count)
    elif a.suite == "gpu":
        gpus()
        from primitive_cache.bench.speed import gpu

        gpu.main()
    else:
        from primitive_cache.bench.speed import decoding, networks, precisions, race, waits

        if a.suite == "examples":
            networks.examples(sizes)
        elif a.suite == "nan-checks":
            networks.nan_checks(sizes, a.model or _MODELS, a.count)
        elif a.suite == "new-sizes":
            race.new_sizes(sizes, a.model or _MODELS, a.variant or ["optimize"])
        elif a.suite == "precisions":
            precisions.speeds(sizes, a.model or _TEXTS, a.variant or (), a.count)
        elif a.suite == "accuracy":
            if not a.sts:
                raise InputError("accuracy needs --sts FILE")
            precisions.accuracy(a.sts, a.model or (), a.variant or ())
        elif a.suite == "restarts":
            waits.restarts(sizes, a.model or _RESTARTED)
        elif a.suite == "waits":
            waits.kinds(a.model or _DECODERS)
        elif a.suite == "decoding":
            decoding.compare(a.model or _DECODERS, "ctranslate2-int8" in (a.variant or ()))
        elif a.suite == "torch-flatness":
            networks.flatness()
        elif a.suite == "race":
            race.race(sizes, a.model or _MODELS, a.variant or _RIVALS, a.count)
        else:
            networks.memory(sizes, a.model or _MODELS, a.count or 1000)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m primitive_cache.bench.speed",
        description="Measure speed and memory beside peers.",
    )
    parser.add_argument(
        "suite",
        choices=(
            "cache",
            "footprints",
            "operators",
            "shapes",
            "attention",
            "sweep",
            "operations",
            "zoo",
            "examples",
            "race",
            "precisions",
            "accuracy",
            "new-sizes",
            "restarts",
            "waits",
            "decoding",
            "nan-checks",
            "torch-memory",
            "torch-flatness",
            "policies",
            "policies-simulated",
            "advice",
            "gpu",
        ),
    )
    parser.add_argument(
        "--sizes",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a CSV of request sizes; repeatable",
    )
    parser.add_argument(
        "--benchdnn",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="shapes in sweep; repeatable",
    )
    parser.add_argument(
        "--sts", type=Path, metavar="FILE", help="for accuracy: a CSV of two sentences and a score"
    )
    parser.add_argument(
        "--model", choices=(*_MODELS, *_FURTHER), action="append", help="repeatable"
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="the cases of operations and zoo whose names hold this; repeatable",
    )
    parser.add_argument("--variant", choices=_VARIANTS, action="append", help="repeatable")
    parser.add_argument(
        "--count", type=int, help="requests in race and advice, sizes in torch-memory"
    )
    parser.add_argument(
        "--program", choices=PROGRAMS, action="append", help="in advice; repeatable"
    )
    try:
        _run(parser.parse_args())
    except (InputError, UnsupportedError, OSError, ImportError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
