"""The elementwise functions, which stand alone or follow a product."""

from __future__ import annotations

import math
from typing import NamedTuple

#: For each name, its parameters and their defaults.
ACTIVATIONS: dict[str, dict[str, float]] = {
    "relu": {},
    "gelu": {},
    "gelu_tanh": {},
    "silu": {},
    "sigmoid": {},
    "tanh": {},
    "hardswish": {},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "clamp": {"min": -math.inf, "max": math.inf},
}


class Activation(NamedTuple):
    """An elementwise function and its parameters."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0
