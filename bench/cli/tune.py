"""Run a command under a few settings, and say which gives it the least memory."""

from __future__ import annotations

import json
import signal
from argparse import Namespace
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from primitive_cache.bench import text
from primitive_cache.bench.advice import settings
from primitive_cache.bench.cli import arguments
from primitive_cache.bench.cli.arguments import AddArgument
from primitive_cache.bench.cli.output import say, show, wrapped
from primitive_cache.bench.processes import handling
from primitive_cache.bench.tuning.tuner import Tuner
from primitive_cache.bench.tuning.verdict import LEAST_SAVING, Noise, Trial

_CURES_IN_CODE = {
    "openvino": (
        f"OpenVINO's own cache is bounded by the property {settings.OPENVINO_PROPERTY}, which no "
        "variable sets: `record --framework openvino` and `advise` give a value for it."
    ),
    "paddle": (
        f"PaddlePaddle's own cache is bounded by config.{settings.PADDLE_METHOD}, which no "
        "variable sets: `record` and `advise` give a value for it."
    ),
}


def add_arguments(add: AddArgument) -> None:
    count = arguments.reading(arguments.count)
    add("--rounds", type=count, default=3, metavar="N", help="runs of each setting (default: 3)")
    arguments.add_framework(add, "try only this one's variables (default: the one that it loads)")
    arguments.add_json(add)
    arguments.add_command(add)


def run(a: Namespace) -> int:
    tuner, status = Tuner(arguments.command(a, "tune"), a.framework or "", a.rounds, say), 0
    say(f"This makes at most {tuner.most_runs} runs of the command. Ctrl-C prints what there is.")
    try:
        with handling((signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT), signal.default_int_handler):
            tuner.run()
    except KeyboardInterrupt:
        status = 130
    if a.json:
        print(json.dumps(_as_dict(tuner, is_complete=not status), indent=2))
    else:
        show(_lines(tuner, is_complete=not status))
    return status


def _as_dict(tuner: Tuner, is_complete: bool) -> dict[str, Any]:
    choice, noise = tuner.choice(), Noise.of(tuner.trials)
    return {
        "framework": tuner.framework,
        "runs": tuner.runs,
        "complete": is_complete,
        "best": choice and choice.candidate.name,
        "exports": choice.candidate.exports if choice else {},
        "time_noise": noise.time,
        "memory_noise": noise.memory,
        "candidates": [
            {
                "name": t.candidate.name,
                "exports": t.candidate.exports,
                "runs": len(t.times),
                "seconds": t.seconds if t.times else None,
                "peak_rss_bytes": t.peak if t.times else None,
                "failure": t.failure or None,
            }
            for t in tuner.trials
        ],
    }


def _change(value: float, base: float, noise: float) -> str:
    is_tie = max(value, base) <= min(value, base) * (1 + noise)
    return "tie" if is_tie else f"{value / base - 1:+.0%}"


def _lines(tuner: Tuner, is_complete: bool) -> Iterator[str]:
    base, choice, noise = tuner.trials[0], tuner.choice(), Noise.of(tuner.trials)
    if not is_complete:
        yield from (f"Stopped in run {tuner.runs}.", "")
    if choice:
        rows = [("setting", "time", "", "peak memory", "")]
        for t in tuner.trials:
            if t.times and (t is base or not t.failure):
                time = "" if t is base else _change(t.seconds, base.seconds, noise.time)
                is_near = abs(t.peak - base.peak) <= LEAST_SAVING
                memory = "tie" if is_near else _change(t.peak, max(base.peak, 1), noise.memory)
                memory *= t is not base
                cells = text.seconds(t.seconds), time, text.mebibytes(t.peak), memory
                rows.append((t.candidate.name, *cells))
        yield from (*text.table(rows), "")
    for failed in (t for t in tuner.trials if t.failure):
        yield from wrapped(f"Dropped {failed.candidate.name}, because {failed.failure}")
    if choice is None or not any(t.times for t in tuner.trials[1:]):
        yield "Too little was measured to compare any setting."
        return
    yield from wrapped(
        f"Differences within {noise.time:.0%} in time, or {noise.memory:.0%} in memory, are ties."
    )
    yield from ("", *wrapped(" ".join(_conclusion(tuner, choice, noise))))
    yield from (f"    {line}" for line in settings.export_lines(choice.candidate.exports))


def _conclusion(tuner: Tuner, choice: Trial, noise: Noise) -> Iterator[str]:
    base = tuner.trials[0]
    leanest = min(
        (t for t in tuner.trials if t.times and not t.failure),
        key=attrgetter("peak"),
        default=choice,
    )
    if leanest.peak * (1 + max(noise.memory, 0.1)) + LEAST_SAVING < choice.peak:
        yield (
            f"The least memory comes with {leanest.candidate.name}, but that takes "
            f"{leanest.seconds / base.seconds - 1:.0%} more time."
        )
    if tuner.is_silent:
        yield "The command logged no work on oneDNN, so a cache's size is unlikely to matter."
    if tuner.framework in _CURES_IN_CODE:
        yield _CURES_IN_CODE[tuner.framework]
    if choice is base:
        yield "No setting is better beyond the noise: leave the command as it is."
        return
    time = _change(choice.seconds, base.seconds, noise.time)
    yield (
        f"The best is {choice.candidate.name}: {text.mebibytes(choice.peak)} in place of "
        f"{text.mebibytes(base.peak)}, "
        + ("in the same time." if time == "tie" else f"and {time} in time.")
    )
