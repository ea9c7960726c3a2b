"""Advice in plain lines, for the terminal and the report: memory, time, what to do, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from primitive_cache.bench.advice import settings
from primitive_cache.bench.advice.advisor import Advice
from primitive_cache.bench.advice.capacity import Outcome
from primitive_cache.bench.text import mebibytes, percent, seconds, times

_SAME_TIME, _SAME_CREATION = 0.005, 0.02
_ALLOCATORS = (
    f'export GLIBC_TUNABLES="${{GLIBC_TUNABLES:+$GLIBC_TUNABLES:}}{settings.TUNABLE}"',
    'export LD_PRELOAD="libtcmalloc_minimal.so.4${LD_PRELOAD:+:$LD_PRELOAD}"',
)
_REASONS = {
    "pytorch": " PyTorch keeps a second cache beside oneDNN's, which is why there are two lines.",
    "mxnet": " MXNet keeps that many for each operator and thread, and by default has no limit.",
}


class Paragraph(NamedTuple):
    text: str
    #: Lines to paste into a shell or a program.
    commands: tuple[str, ...] = ()


def paragraphs(a: Advice) -> Iterator[Paragraph]:
    if a.verdict in _INSTEAD:
        yield Paragraph(_INSTEAD[a.verdict].format(a=a, more=times(a.lookups_needed / a.lookups)))
        return
    yield Paragraph(f"{_memory(a)} {_time(a)}")
    yield _cure(a)
    if a.input_shapes and a.verdict == "set":
        yield Paragraph(
            "PaddlePaddle also keeps the convolutions of each input shape, by default without a "
            "limit. No variable bounds that, but this call does. PaddleOCR and PaddleX take the "
            "same number as mkldnn_cache_capacity.",
            (f"config.{settings.PADDLE_METHOD}({a.input_shapes})",),
        )
    if a.grew or (a.growth_bytes is None and a.churns):
        yield Paragraph(
            "If memory still grows, change the allocator with one of these lines. The second needs "
            "tcmalloc (Debian: libtcmalloc-minimal4). The command 'primitive-cache tune' measures "
            "each of these cures.",
            _ALLOCATORS,
        )
    if a.churns and a.operators:
        yield Paragraph(_churn(a))
    if not _hides_hits(a):
        yield Paragraph(_evidence(a))


_INSTEAD = {
    "too-short": (
        "This run is too short to size a cache: {a.lookups:,} lookups of {a.distinct:,} "
        "primitives. That takes about {a.lookups_needed:,} lookups, or {more} as many requests, "
        "with the sizes that you really serve."
    ),
    "incomplete": (
        "This log lacks too many of the run's lookups to size a cache. Run the program again with: "
        "primitive-cache record -o run.jsonl.gz -- COMMAND"
    ),
    "no-cache": (
        "This oneDNN has no primitive cache, so there is no capacity to set: it creates a "
        "primitive whenever the program asks. Use version 1.5 or later, or build 1.1 to 1.4 with "
        "DNNL_ENABLE_PRIMITIVE_CACHE=ON. MXNet and TensorFlow have caches of their own: if the log "
        "is from one, name it with --framework."
    ),
    "name-the-framework": (
        "This program keeps its primitives itself, so oneDNN's capacity will not bound its memory. "
        "Name it with --framework tensorflow, openvino, mxnet or paddle. For a program that calls "
        "oneDNN directly, use --framework onednn."
    ),
}


def _hides_hits(a: Advice) -> bool:
    return a.framework == "openvino" and a.kernel_seconds is None


def _memory(a: Advice) -> str:
    if a.growth_bytes is None:
        if a.churns:
            return (
                "Memory was not recorded, but new shapes keep coming, and that can grow a process "
                "by hundreds of MiB."
            )
        return f"Memory should stay flat, since the same {a.distinct:,} primitives keep returning."
    early, peak, best = a.growth_bytes
    if not a.grew:
        return f"Memory stayed flat, at up to {mebibytes(peak)}."
    grew = f"Memory grew by {mebibytes(peak - early)}, to {mebibytes(peak)}"
    if not a.churns:
        return f"{grew}, but the shapes repeat, so the cache is unlikely to be the cause."
    if best >= peak:
        return f"{grew}, as new shapes kept coming."
    return f"{grew}, and the setting below should save up to {mebibytes(peak - best)}."


def _real_seconds(a: Advice, outcome: Outcome) -> float:
    return a.miss_factor * outcome.creation_seconds


def _time(a: Advice) -> str:
    before, after = _real_seconds(a, a.recorded), _real_seconds(a, a.advised)
    text = f"Creating primitives takes about {seconds(before)}"
    if _hides_hits(a):
        return f"{text}; OpenVINO logs no hits, so only a run can show what a smaller cache adds."
    total = before + (a.kernel_seconds or 0)
    if a.kernel_seconds:
        text += f", {percent(before / total)} of the time in the cached operators"
    if a.verdict != "set":
        return f"{text}."
    if abs(after - before) <= _SAME_TIME * total:
        return f"{text}, and the setting leaves that about the same."
    change = "adds" if after > before else "saves"
    return f"{text}, and the setting {change} about {seconds(abs(after - before))}."


def _cure(a: Advice) -> Paragraph:
    lines = settings.export_lines(a.exports)
    if a.verdict == "no-setting":
        text = (
            "No setting bounds TensorFlow's cache: it keeps 1,024 primitives for each thread, "
            "whatever oneDNN's capacity is. "
        )
        if not lines:
            return Paragraph(f"{text}This run needs no change.")
        return Paragraph(
            f"{text}Pad the inputs to a few sizes, use fewer inter-op threads, or turn oneDNN off "
            "and check the speed:",
            lines,
        )
    is_flat = a.growth_bytes is not None and not a.grew
    if _hides_hits(a) and is_flat:
        return Paragraph(f"This run needs no change. Leave OpenVINO's {a.variable} as it is.")
    if a.framework == "openvino":
        return Paragraph(
            "OpenVINO keeps 5,000 primitives of each kind for each stream, whatever oneDNN's "
            "capacity is. No variable changes that, but this property does:",
            (f'core.compile_model(model, "CPU", {{"{a.variable}": "{a.capacity}"}})',),
        )
    before, after = a.recorded.creation_seconds, a.advised.creation_seconds
    action = f"Set the capacity to {a.capacity:,}."
    if a.ran_with and len(lines) > 1:
        action = f"Set the capacity to {a.capacity:,}, with the other settings below."
    if is_flat and abs(after - before) <= _SAME_CREATION * before:
        action = "This run needs no change."
        why = f"A capacity of {a.capacity:,} is enough for it, should other inputs need a bound."
    elif a.advised.misses < a.recorded.misses:
        why = "More entries save enough time to be worth their memory."
    elif a.churns and a.advised.nbytes < a.recorded.nbytes:
        why = "Few entries are used again, and each can tie up much memory."
    elif a.advised.misses > a.recorded.misses:
        why = "More entries would save too little time to be worth their memory."
    else:
        why = "That holds all that is used again."
    if a.ran_with and a.ran_with["size"] == "auto":
        why += " A fixed size takes the place of auto, and no longer follows the input."
    why += _REASONS.get(a.framework, "") * (len(lines) > 1 or a.framework == "mxnet")
    if not a.framework and a.variable.endswith("CAPACITY"):
        why += " If this log is a framework's, name it with --framework: it has a variable too."
    return Paragraph(f"{action} {why}", lines)


def _limit(outcome: Outcome) -> str:
    return "an unbounded cache" if outcome.capacity < 0 else f"capacity {outcome.capacity:,}"


def _setting(ran: dict[str, Any], recorded: Outcome) -> str:
    is_auto = ran["size"] == "auto"
    size = f"size auto, which came to {recorded.capacity:,}" if is_auto else _limit(recorded)
    limit = f", in {mebibytes(ran['max_bytes'])}" if ran["max_bytes"] else ""
    return f"the policy {ran['policy']} and {size}{limit}"


def _evidence(a: Advice) -> str:
    text = f"The run made {a.lookups:,} lookups of {a.distinct:,} primitives"
    if a.logged_misses is None:
        text += f". With {_limit(a.recorded)}, LRU misses {a.recorded.misses:,} of them."
    elif a.ran_with:
        text += f", and missed {a.logged_misses:,}, with {_setting(a.ran_with, a.recorded)}."
    elif a.is_own and not a.counts_agree:
        text += f", and missed {a.logged_misses:,}. The recording states no single size for it."
    elif a.counts_agree:
        text += f", and missed {a.logged_misses:,}, as LRU does with {_limit(a.recorded)}."
    else:
        text += (
            f", and missed {a.logged_misses:,}. One LRU cache does not explain that count, so the "
            f"figures above assume {_limit(a.recorded)}."
        )
    if a.verdict != "set":
        return text
    text += f" At {a.capacity:,}, expect {a.advised.misses:,} misses."
    if a.full_capacity > a.capacity:
        text += f" Even at {a.full_capacity:,} or more, expect about {a.full.misses:,}."
    if a.adaptive_saves >= _SAME_TIME and not a.ran_with:
        text += (
            " At the advised capacity, primitive-cache's adaptive policy would save "
            f"{percent(a.adaptive_saves)} of LRU's creation time."
        )
    return text


def _churn(a: Advice) -> str:
    largest = list(a.operators.items())[:3]
    shares = ", ".join(f"{kind} {percent(share)}" for kind, share in largest if share >= 0.01)
    text = f"Creation goes to: {shares}."
    if a.paddings:
        best = a.paddings[0]
        *others, last = (name.partition(" (")[0] for name in best.dimensions)
        names = f"{', '.join(others)} and {last}" if others else last
        text += (
            f" Padding {names} to four sizes per doubling (16, 20, 24, 28, 32, 40...) would leave "
            f"{best.distinct:,} primitives. Holding those would save "
            f"{percent(best.creation_saved)} of the creation time, for "
            f"{percent(best.extra_work)} more work."
        )
    return text


def before_and_after(a: Advice) -> list[list[str]]:
    """Return a table, which is empty where there is nothing to predict."""
    if a.verdict != "set" or _hides_hits(a):
        return []
    both = a.recorded, a.advised
    rows = [
        ["", "as recorded" if a.counts_agree or a.is_own else "by default", "as advised"],
        ["capacity", *("no limit" if o.capacity < 0 else f"{o.capacity:,}" for o in both)],
        ["misses", *(f"{o.misses:,}" for o in both)],
        ["creation", *(seconds(o.creation_seconds) for o in both)],
    ]
    if a.miss_factor > 1:
        rows.append(
            ["with descriptors, which no log times", *(seconds(_real_seconds(a, o)) for o in both)]
        )
    if a.growth_bytes and a.grew:
        _, peak, best = map(mebibytes, a.growth_bytes)
        rows.append(["peak memory", peak, f"{best} at best"])
    elif a.recorded.nbytes:
        rows.append(["the entries alone", *(mebibytes(o.nbytes) for o in both)])
    return rows
