"""`ONEDNN_VERBOSE` logs, from MKL-DNN 0.x on. The dialect is decided line by line."""

from __future__ import annotations

import re
from collections.abc import Iterator

from primitive_cache.bench.streams.collector import Collector
from primitive_cache.bench.streams.stream import Stream
from primitive_cache.recordings.textfile import Block

# Each dialect has a fixed number of fields. Counting them tells a cut line from a whole one,
# whose last two fields may both be numbers, and lets a logger's suffix follow the time.
_FIELD = r"[^,\n]{0,4096}+"
LINE = re.compile(
    rf"""_verbose,(?:(?<=mkldnn_verbose,)(?P<old>)|(?<=onednn_verbose,)|(?<=dnnl_verbose,))
    (?:v\d+,)? (?:\d+\.?\d*,)? (?:primitive,)?
    (exec|create(?::(?!check|dispatch)\w+)?),
    ((?(old) (?:[cg]pu,)?+ (?:{_FIELD},){{5}} | [cg]pu[^,\n]{{0,8}}, (?:{_FIELD},){{6}}) {_FIELD}),
    (\d{{1,9}}+(?:\.\d*)?(?:e-\d+|e\+0\d)?)(?![\dx])""",
    re.VERBOSE | re.ASCII,
)
_MARKER = re.compile("(onednn|mkldnn|dnnl)_verbose,")


def marker(text: str) -> str:
    found = _MARKER.search(text)
    return found[1] if found else ""


def events(text: str) -> list[tuple[str, str, str, str]]:
    """Return (unused, operation, identity, milliseconds) for each lookup and execution."""
    found = LINE.findall(text)
    # A line that was cut may run into the next record. Parting them is rarely needed, and slow.
    if any("_verbose" in event[2] for event in found):
        return LINE.findall(_MARKER.sub(r"\n\g<0>", text))
    return found


def read(blocks: Iterator[Block], collector: Collector) -> Stream:
    numbers, lookups, costs = collector.numbers, collector.lookups, collector.costs
    runs, run_seconds = collector.runs, collector.run_seconds
    for block in blocks:
        found = events(block.text)
        for _, operation, identity, milliseconds in found:
            number = numbers.get(identity)
            if number is None:
                number = collector.number(identity)
            if operation == "exec":
                runs.append(number)
                run_seconds.append(float(milliseconds) / 1e3)
            else:
                lookups.append(number)
                costs.append(-1.0 if operation == "create:cache_hit" else float(milliseconds) / 1e3)
        if found and not collector.source:
            collector.source = marker(block.text)
        if collector.has_enough():
            break
    del numbers, lookups, costs, runs, run_seconds  # The collector frees them as it goes.
    return collector.finish()
