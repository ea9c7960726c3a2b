"""The variables that bound each framework's memory."""

from __future__ import annotations

import shlex

from primitive_cache.bench.frameworks import UNNAMED
from primitive_cache.bench.streams.log_line import MARKERS

OPENVINO_PROPERTY = "CPU_RUNTIME_CACHE_CAPACITY"
PADDLE_METHOD = "set_mkldnn_cache_capacity"
TENSORFLOW_OFF = {"TF_ENABLE_ONEDNN_OPTS": "0"}
TUNABLE = "glibc.malloc.tcache_count=0"


def onednn_variable(source: str) -> str:
    return ("DNNL" if source == "dnnl" else "ONEDNN") + "_PRIMITIVE_CACHE_CAPACITY"


def pytorch(capacity: int) -> dict[str, str]:
    return {"LRU_CACHE_CAPACITY": str(max(capacity, 1))}  # With 0, PyTorch crashes.


def mxnet(source: str, capacity: int) -> dict[str, str]:
    name = "ONEDNN" if source == "onednn" else "MKLDNN"
    return {f"MXNET_{name}_CACHE_NUM": str(max(capacity, 1))}


def bounds(source: str, framework: str, uncached: bool, capacity: int) -> dict[str, str]:
    """Return the variables that hold a program to `capacity`. The main one comes first."""
    if source not in MARKERS:
        return {"PRIMITIVE_CACHE_SIZE": str(capacity)}
    if framework in ("tensorflow", "openvino", UNNAMED):
        return {}
    onednn = {} if uncached else {onednn_variable(source): str(capacity)}
    if framework == "mxnet":
        return mxnet(source, capacity) | onednn
    return onednn | pytorch(capacity) if framework == "pytorch" and onednn else onednn


def export_lines(variables: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"export {name}={shlex.quote(value)}" for name, value in variables.items())
