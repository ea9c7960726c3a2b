"""Say what a program's primitive cache costs, and what to set."""

from __future__ import annotations

import json
import math
from argparse import Namespace

from primitive_cache.bench import advice
from primitive_cache.bench.advice import wording
from primitive_cache.bench.cli import arguments
from primitive_cache.bench.cli.arguments import AddArgument
from primitive_cache.bench.cli.output import check_report, say, show, tell, wrapped, write_report
from primitive_cache.bench.streams import catalog


def _price(value: str) -> float:
    if not 0 <= (price := float(value.removesuffix("%"))) < math.inf:
        raise ValueError("expected a percentage from 0 up")
    return price


def add_arguments(add: AddArgument) -> None:
    add("streams", nargs="+", metavar="STREAM", help=arguments.STREAM_HELP)
    add(
        "--price",
        type=arguments.reading(_price),
        metavar="PERCENT",
        help="the share of kernel time that 256 entries must save (default: 1, more if RSS grew)",
    )
    arguments.add_framework(add, "the one that wrote a log; a recording says so itself")
    arguments.add_stream_options(add)


def run(a: Namespace) -> int:
    check_report(a)
    # A file's second cache comes after all first ones, which so keep their files' positions.
    advices, seconds, parts = list[advice.Advice](), list[advice.Advice](), []
    for name in a.streams:
        streams = catalog.load_all(name, a.limit, a.framework or "", arguments.choice(a))
        for at, stream in enumerate(streams):
            result = advice.advise(stream, a.price)
            if a.report:
                parts.append((stream, result, ()))
            if not a.json:
                show([""] * bool(advices) + [stream.name])
            if origin := stream.origin:
                tell(stream.name, f"{origin.note} Used {origin.part(len(stream))}.", a.json)
            if not a.json:
                for paragraph in wording.paragraphs(result):
                    show(["", *wrapped(paragraph.text), *(f"    {c}" for c in paragraph.commands)])
            for warning in result.warnings:
                say(f"warning: {stream.name}: {warning}")
            (seconds if at else advices).append(result)
        del stream, streams
    if a.json:
        print(json.dumps([result.as_dict() for result in advices + seconds], indent=2))
    if a.report:
        write_report(a.report, parts)
    return 0
