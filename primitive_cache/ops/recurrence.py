"""LSTM and GRU layers, with PyTorch's weights and conventions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from primitive_cache.caching.context import current
from primitive_cache.dispatch import arrays, checks
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run_layer
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.dispatch.weights import Weights
from primitive_cache.errors import InputError, UnsupportedError
from primitive_cache.ir.descriptors import Descriptor, Recurrence
from primitive_cache.ir.key import CPU, RecurrenceOptions
from primitive_cache.ir.tensors import Tensor

#: The gates and the states of each kind.
KINDS = {"lstm": (4, 2), "gru": (3, 1)}
_PARTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


@rule("recurrence", "input", "weight", "bias?", "states", options=RecurrenceOptions)
def _recurrence(
    output: Output, src: Tensor, weight: Tensor, _: None, states: Tensor, kind: str, reverse: Any
) -> Descriptor:
    if src.dtype != "float32":
        raise UnsupportedError("recurrent layers take only float32")
    if src.ndim != 3 or not src.size or not states.size:
        raise InputError(f"input must have a length, a batch and features, not {src.shape}")
    (gates, count), (length, batch, inputs), hidden = KINDS[kind], src.shape, states.shape[-1]
    checks.shaped("weight", weight, (gates * hidden, inputs + hidden + 2))
    checks.shaped("states", states, (count, batch, hidden))
    return Recurrence(output((length, batch, hidden)), src, weight, states, kind, bool(reverse))


def side_by_side(*parts: Array) -> Array:
    """Return one direction's two matrices and its two biases, which may be left out, as one."""
    absent = [np.zeros(len(parts[0]), parts[0].dtype)] * (len(_PARTS) - len(parts))
    return np.column_stack([*parts, *absent])


def _array(name: str, given: Any) -> Array:
    array = arrays.adopt(name, given)
    if arrays.device_of(array) != CPU:
        raise UnsupportedError(f"{name} is on a GPU, but recurrent layers run only on the CPU")
    if array.dtype.name != "float32":
        raise TypeError(f"{name} has dtype {array.dtype}, but recurrent layers take only float32")
    return array


class _Recurrent:
    """Holds a copy of its weights. It can be called from many threads, pickled and copied."""

    _kind: ClassVar[str]

    def __init__(self, weights: Mapping[str, Array], *, batch_first: bool = False) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must map names to arrays, not be a {type(weights).__name__}")
        ends = ("", "_reverse") if "weight_ih_l0_reverse" in weights else ("",)
        parts = _PARTS if "bias_ih_l0" in weights else _PARTS[:2]
        count = max(sum(f"weight_ih_l{at}" in weights for at in range(len(weights))), 1)
        names = [[f"{part}_l{at}{end}" for part in parts] for at in range(count) for end in ends]
        wanted = [name for each in names for name in each]
        if missing := [name for name in wanted if name not in weights]:
            raise InputError(f"weights lacks {missing[0]}")
        if unknown := [name for name in weights if name not in wanted]:
            raise InputError(f"weights has {unknown[0]}, which {type(self).__name__} does not take")
        given = [[_array(name, weights[name]) for name in each] for each in names]
        inputs, hidden = (max((1, *matrix.shape)[-1], 1) for matrix in given[0][:2])
        rows = KINDS[self._kind][0] * hidden
        for at, each in enumerate(given):
            width = inputs if at < len(ends) else len(ends) * hidden
            shapes = (rows, width), (rows, hidden), (rows,), (rows,)
            for name, array, shape in zip(names[at], each, shapes, strict=False):
                if array.shape != shape:
                    raise InputError(f"{name} must have shape {shape}, not {array.shape}")
        matrices = [side_by_side(*each) for each in given]
        self.__setstate__(
            {"matrices": matrices, "directions": len(ends), "batch_first": bool(batch_first)}
        )

    def __getstate__(self) -> dict[str, Any]:
        matrices = [weights.weight for weights in self._weights]
        return {
            "matrices": matrices,
            "directions": self._directions,
            "batch_first": self.batch_first,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        current()  # A warm start from the environment belongs here, not in the first request.
        self.batch_first, self._directions = state["batch_first"], state["directions"]
        self._weights = [
            Weights(RecurrenceOptions(self._kind, at % self._directions == 1), matrix, None, True)
            for at, matrix in enumerate(map(arrays.dense_copy, state["matrices"]))
        ]
        rows, columns = self._weights[0].weight.shape
        self.hidden_size = rows // KINDS[self._kind][0]
        self.input_size = columns - self.hidden_size - 2

    def __repr__(self) -> str:
        layers = f"num_layers={len(self._weights) // self._directions}"
        options = f"{layers}, bidirectional={self._directions == 2}, batch_first={self.batch_first}"
        return f"<{type(self).__name__} {self.input_size} to {self.hidden_size}, {options}>"

    def _run(self, input: Array, first: dict[str, Array]) -> tuple[Array, list[Array]]:
        given, hidden = _array("input", input), self.hidden_size
        if given.ndim not in (2, 3) or given.shape[-1] != self.input_size:
            raise InputError(
                f"input must have 2 or 3 axes and {self.input_size} features, not {given.shape}"
            )

        def by_time(x: Array) -> Array:
            return x[:, None] if x.ndim == 2 else x.swapaxes(0, 1) if self.batch_first else x

        length, batch, _ = by_time(given).shape
        if not length:
            raise InputError("input has a length of 0")
        shape = len(self._weights), *[batch] * (given.ndim - 2), hidden
        states = np.zeros((KINDS[self._kind][1], *shape), np.float32)
        for state, (name, array) in zip(states, first.items(), strict=False):
            if (array := _array(name, array)).shape != shape:
                raise InputError(f"{name} must have shape {shape}, not {array.shape}")
            state[...] = array
        for at, weights in enumerate(self._weights):
            if not (side := at % self._directions):
                src = by_time(given)
                given = np.empty((*given.shape[:-1], self._directions * hidden), np.float32)
            if batch:
                own = states[:, at] if given.ndim == 3 else states[:, at, None]
                run_layer(
                    weights, src, own, by_time(given)[..., side * hidden : (side + 1) * hidden]
                )
        return given, list(states)


class LSTM(_Recurrent):
    """`torch.nn.LSTM`, made from arrays by the names that its `state_dict` has."""

    _kind = "lstm"

    def __call__(
        self, input: Array, hx: tuple[Array, Array] | None = None
    ) -> tuple[Array, tuple[Array, Array]]:
        """Return the output, and the last hidden and cell states. The first default to zeros."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError("hx must be a pair of a hidden state and a cell state")
        output, (hidden, cell) = self._run(input, {"hx[0]": hx[0], "hx[1]": hx[1]} if hx else {})
        return output, (hidden, cell)


class GRU(_Recurrent):
    """`torch.nn.GRU`, made from arrays by the names that its `state_dict` has."""

    _kind = "gru"

    def __call__(self, input: Array, hx: Array = None) -> tuple[Array, Array]:
        """Return the output, and the last hidden state. The first defaults to zeros."""
        output, (hidden,) = self._run(input, {} if hx is None else {"hx": hx})
        return output, hidden
