"""`ONEDNN_VERBOSE` logs, from MKL-DNN 0.x on. The dialect is decided line by line."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from primitive_cache.bench.streams.collector import Collector
from primitive_cache.bench.streams.log_line import MARKERS
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.errors import InputError
from primitive_cache.recordings.textfile import Block

# Each dialect has a fixed number of fields. Counting them tells a cut line from a whole one,
# whose last two fields may both be numbers, and lets a logger's suffix follow the time.
_FIELD = r"[^,\n]{0,4096}+"
_START = r"""_verbose,(?:(?<=mkldnn_verbose,)(?P<old>)|(?<=onednn_verbose,)|(?<=dnnl_verbose,))
    (?:v\d+,)? (?:\d+(?:[.,]\d*)?,)? (?:primitive,)?
    (exec|create(?::(?!check|dispatch)\w+)?),(?!cpu,gemm_api,)"""
_EVENT = re.compile(_START, re.VERBOSE | re.ASCII)
LINE = re.compile(
    rf"""{_START}
    ((?(old) (?:[cg]pu,)?+ (?:{_FIELD},){{5}} | [cg]pu[^,\n]{{0,8}}, (?:{_FIELD},){{6}}) {_FIELD}),
    (\d{{1,9}}+(?:\.\d*|,\d+)?(?:e-\d+|e\+0\d)?)(?![\dx])""",
    re.VERBOSE | re.ASCII,
)
_MARKER = re.compile(f"({'|'.join(MARKERS)})_verbose,")
# Neither is a lookup in the primitive cache. A GEMM makes no primitive, and graphs have their own.
_GEMM = re.compile(r"_verbose,[^\n]{0,48}\bgemm_api,")
_GRAPH = re.compile(r"_verbose,(?:v\d+,)?(?:[\d.,]+,)?graph,(?:compile|exec)")
_GRAPH_CACHE = (
    "oneDNN keeps compiled graphs in a cache of their own, for which there is no advice. "
    "DNNL_GRAPH_COMPILED_PARTITION_CACHE_CAPACITY bounds it, at 1,024 by default"
)
# Each process prints these once, before its first primitive.
_HEADER = re.compile(r"info,(?:oneDNN|DNNL|Intel(?:\(R\))? MKL-DNN) v\d")
_RUNTIME = re.compile(r"info,cpu,runtime:(\w+)")
_OPTION_WITH_COMMA = re.compile(r"(:-?\d+),(\d+(?:e[-+]\d+)?)(?=[ ,:;+'])")
# The words that follow a space in a line, with the character before that.
_WORD = re.compile(r"\d(?:src|wei|bia|dst|diff|ws|stats|beta)[_:]|.alpha:|.attr-")
_QUOTE = re.compile("^(?:> ?)+", re.MULTILINE)
_LONGEST_RECORD, _NARROWEST = 1 << 14, 40
_MOST_LOST = 0.1

#: Nothing of use, the operation, the primitive's identity, and the milliseconds.
Event = tuple[str, str, str, str]


def marker(text: str) -> str:
    found = _MARKER.search(text)
    return found[1] if found else ""


def runtime(text: str) -> str:
    found = _RUNTIME.search(text)
    return found[1] if found else ""


def headers(text: str) -> int:
    return len(_HEADER.findall(text))


def other_lines(text: str) -> Counter[str]:
    """Count the lines that show work, but no lookup."""
    kinds = {"gemm_api": _GEMM, "graph": _GRAPH}
    return +Counter({kind: len(form.findall(text)) for kind, form in kinds.items() if kind in text})


def silence(others: Counter[str]) -> str:
    """Say why a log with only `other_lines` has no lookups."""
    reasons = {
        "gemm_api": "such calls create no primitive, so there is no cache to size",
        "graph": _GRAPH_CACHE,
    }
    return ". ".join(f"It has {n:,} {kind} lines: {reasons[kind]}" for kind, n in others.items())


def seconds(milliseconds: str) -> float:
    return float(milliseconds.replace(",", ".")) / 1e3


def _found(text: str) -> list[Event]:
    found = LINE.findall(text)
    # A line that was cut may run into the next record. Parting them is rarely needed, and slow.
    if any("_verbose" in event[2] for event in found):
        return LINE.findall(_MARKER.sub(r"\n\g<0>", text))
    return found


def events(text: str) -> tuple[list[Event], int]:
    """Return the lookups and executions, and how many more could not be read."""
    found = _found(text)
    if len(found) == text.count("_verbose,"):
        return found, 0
    if (count := len(_EVENT.findall(text))) == len(found) > 0:
        return found, 0
    lines = _unwrapped(_QUOTE.sub("", text).split("\n"))
    mended = (x if LINE.search(x) else _OPTION_WITH_COMMA.sub(r"\1.\2", x) for x in lines)
    found = max(found, _found("\n".join(mended)), key=len)
    return found, max(count - len(found), 0)


def _unwrapped(lines: list[str]) -> list[str]:
    """Join what was broken at a terminal's width, or before a word. A space may have gone there."""
    width = max(len(line) for line in lines if "_verbose," in line)
    joined, last = list[str](), 0
    for line in lines:
        if "_verbose," in line or width < _NARROWEST or not joined:
            joined.append(line)
        elif last == width or _is_cut(joined[-1]):
            joined[-1] += " " * _lacks_space(joined[-1], line, width - last) + line
        else:
            joined.append(line)
        last = len(line)
    return joined


def _lacks_space(left: str, right: str, room: int) -> bool:
    if left.endswith((" ", "-")):
        return False
    return room > 0 or (left[-1:].isalnum() and bool(_WORD.match(left[-1] + right)))


def _is_cut(line: str) -> bool:
    return len(line) < _LONGEST_RECORD and bool(_EVENT.search(line)) and not LINE.search(line)


def _whole_records(blocks: Iterator[Block]) -> Iterator[str]:
    """A wrapped line may go on in the next block."""
    rest = ""
    for block in blocks:
        text = rest + block.text
        last = text.rfind("_verbose,", -_LONGEST_RECORD)
        cut = len(text) if last < 0 else text.rfind("\n", 0, last) + 1
        yield text[:cut]
        rest = text[cut:]
    yield rest


def read(blocks: Iterator[Block], collector: Collector) -> Stream:
    numbers, lookups, costs = collector.numbers, collector.lookups, collector.costs
    runs, run_seconds, passed_over = collector.runs, collector.run_seconds, 0
    others = Counter[str]()
    for text in _whole_records(blocks):
        others += other_lines(text)
        found, unread = events(text)
        is_cut_end = unread == 1 and not text.endswith("\n")
        passed_over += unread - is_cut_end
        for _, operation, identity, milliseconds in found:
            number = numbers.get(identity)
            if number is None:
                number = collector.number(identity)
            if operation == "exec":
                runs.append(number)
                run_seconds.append(seconds(milliseconds))
            else:
                lookups.append(number)
                costs.append(-1.0 if operation == "create:cache_hit" else seconds(milliseconds))
                collector.uncached = operation == "create"
        if found and not collector.source:
            collector.source = marker(text)
        if "info," in text:
            collector.processes += headers(text)
            collector.is_on_pool |= runtime(text) == "threadpool"
        if collector.has_enough():
            break
    if others and not (lookups or runs):
        raise InputError(f"has no lookups of primitives. {silence(others)}")
    if count := others["graph"]:
        collector.warnings.append(f"{count:,} graph lines were passed over: {_GRAPH_CACHE}")
    if passed_over:
        collector.is_partial = passed_over > _MOST_LOST * (passed_over + len(lookups) + len(runs))
        collector.warnings.append(
            f"{passed_over:,} of oneDNN's lines are cut or broken, and were passed over"
        )
    del numbers, lookups, costs, runs, run_seconds  # The collector frees them as it goes.
    return collector.finish()
