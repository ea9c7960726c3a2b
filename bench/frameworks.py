"""The frameworks on oneDNN: how to know each, and what it keeps for itself."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple


class Framework(NamedTuple):
    title: str
    #: Part of the name of a library that it loads.
    library: str
    #: The default size of a cache of its own whose hits oneDNN never sees, or else 0.
    front: int
    #: The likely reason why it logs nothing.
    silence: str


#: The name for a log that shows a cache in front of oneDNN's, but not whose.
UNNAMED = "unnamed"
FRAMEWORKS = {
    "paddle": Framework(
        "PaddlePaddle",
        "libpaddle",
        -1,
        "PaddlePaddle uses oneDNN in a predictor whose config has enable_mkldnn()",
    ),
    "openvino": Framework(
        "OpenVINO",
        "libopenvino",
        5000,
        "OpenVINO logs only what it compiles for the CPU, and only from 2023.1 on",
    ),
    "mxnet": Framework(
        "MXNet",
        "libmxnet",
        -1,
        "this MXNet may lack oneDNN, or MXNET_MKLDNN_ENABLED may be 0",
    ),
    "tensorflow": Framework(
        "TensorFlow",
        "libtensorflow_framework",
        1024,
        "TensorFlow uses oneDNN only on newer CPUs, unless TF_ENABLE_ONEDNN_OPTS=1",
    ),
    "pytorch": Framework(
        "PyTorch",
        "libtorch_cpu",
        0,
        "PyTorch gives oneDNN neither float32 linear layers, nor small convolutions, nor GPU work",
    ),
    "onednn": Framework("oneDNN", "", 0, "the command ran nothing on oneDNN"),
}
_ON_OPENMP = "paddle", "pytorch", "mxnet"


def front_of(name: str) -> int:
    return FRAMEWORKS[name].front if name in FRAMEWORKS else -(name == UNNAMED)


def in_memory_map(text: str) -> set[str]:
    found = {name for name, known in FRAMEWORKS.items() if known.library and known.library in text}
    return found - {"openvino"} if "paddle" in found else found  # PaddlePaddle links to a copy.


def likeliest(loaded: Collection[str], runtime: str = "") -> str:
    """Choose among those that a program loaded. Their threads tell the two groups apart."""
    names = [name for name in FRAMEWORKS if name in loaded]
    fitting = [n for n in names if (n in _ON_OPENMP) == (runtime == "OpenMP")]
    return next(iter(fitting if runtime and fitting else names), "")
