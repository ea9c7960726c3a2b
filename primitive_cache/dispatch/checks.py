"""Validation that operators share. Every message names the argument."""

from __future__ import annotations

import math
import operator
from numbers import Real
from typing import Any

import numpy as np

from primitive_cache.errors import InputError
from primitive_cache.ir.activations import ACTIVATIONS, Activation
from primitive_cache.ir.tensors import Dims, Tensor

_LARGEST = 2**31 - 1


def plain(option: Any) -> Any:
    """Return an option with lists as tuples, and NumPy's numbers as Python's."""
    if isinstance(option, tuple | list):
        return tuple([o if type(o) is int or o is None else plain(o) for o in option])
    return plain(option.tolist()) if isinstance(option, np.ndarray | np.generic) else option


def integer(name: str, value: Any, least: int = -_LARGEST) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= _LARGEST:
        raise InputError(f"{name} must be between {least} and {_LARGEST}, not {value}")
    return operator.index(value)


def integers(name: str, value: Any, least: int = -_LARGEST) -> Dims:
    """Read one integer or a sequence of them."""
    return tuple(integer(name, v, least) for v in (value if isinstance(value, tuple) else (value,)))


def per_axis(name: str, value: Any, count: int, least: int) -> Dims:
    """Read one integer for all spatial axes, or one for each."""
    values = integers(name, value, least)
    if len(values) not in (1, count):
        raise InputError(f"{name} must be one integer or {count}, not {value!r}")
    return values * (count // len(values))


def number(name: str, value: Any, least: float = -math.inf) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if math.isnan(value):
        raise InputError(f"{name} must not be NaN")
    if value < least:
        raise InputError(f"{name} must be at least {least}, not {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def axis(name: str, value: Any, ndim: int) -> int:
    index, count = integer(name, value), max(ndim, 1)
    if not -count <= index < count:
        raise InputError(f"{name}={index} is out of range for an input with {ndim} dimensions")
    return index % count


def shaped(name: str, tensor: Tensor | None, shape: Dims) -> None:
    if tensor is not None and tensor.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {tensor.shape}")


def broadcast(first: Dims, second: Dims, message: str) -> Dims:
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (first, second)), strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise InputError(message)
    return tuple(b if a == 1 else a for a, b in pairs)


def batched(name: str, tensor: Tensor, spatial: int) -> Tensor:
    """Return feature maps with their batch axis, which users may leave out."""
    if tensor.ndim not in (spatial + 1, spatial + 2):
        raise InputError(
            f"{name} must have {spatial + 2} dimensions (batch, channels and {spatial} spatial), "
            f"or {spatial + 1} without the batch, but its shape is {tensor.shape}"
        )
    if 0 in tensor.shape[-spatial:]:
        raise InputError(f"{name} has an empty spatial axis: its shape is {tensor.shape}")
    return tensor.insert(0, spatial + 2 - tensor.ndim)


def mask(value: Any) -> list[bool]:
    """Read which of the gradients for input, weight and bias are wanted."""
    if not isinstance(value, tuple | list) or len(value) != 3:
        raise InputError(f"output_mask must hold three booleans, not {value!r}")
    return [flag("output_mask", wanted) for wanted in value]


def read_activation(spec: Any) -> Activation:
    """Read a name, or a tuple of a name and its parameters."""
    name, *given = spec if isinstance(spec, tuple) and spec else (spec,)
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise InputError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {spec!r}")
    defaults = ACTIVATIONS[name]
    if len(given) > len(defaults):
        raise InputError(f"activation {name!r} takes {len(defaults)} parameters, not {len(given)}")
    values = list(defaults.values())
    for index, (parameter, value) in enumerate(zip(defaults, given, strict=False)):
        if value is not None:
            values[index] = number(parameter, value)
    if name == "clamp":
        values[0] = min(values)  # As in PyTorch, the upper bound wins.
    return Activation(name, *values)
