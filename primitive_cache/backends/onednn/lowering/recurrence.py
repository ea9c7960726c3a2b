"""A few steps of an LSTM or a GRU, as one primitive."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from primitive_cache import forking
from primitive_cache.backends.assembly import ALIGNMENT
from primitive_cache.backends.onednn.binding.constants import Arg, Prop, Setting
from primitive_cache.backends.onednn.binding.library import Library
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.plan import Buffer, address
from primitive_cache.backends.onednn.program import Packed, Program
from primitive_cache.ir.descriptors import RecurrentSteps
from primitive_cache.ir.tensors import OUTPUT, Dims, Tensor, dense_strides

_BIASES = 4  # A GRU has two for its last gate.
_GAP = 16  # Between rows of weights, which otherwise fall on the same sets of the CPU's caches.
_FEW_ROWS = 2, 3
_WIDE_STATE = 256  # A narrower layer's weights stay in a core's cache.


def _dense(shape: Dims) -> Tensor:
    return Tensor(shape, dense_strides(shape), "float32")


def steps(p: Program, d: RecurrentSteps) -> None:
    (_, batch, inputs), hidden, is_lstm = d.src.shape, d.dst.shape[2], d.kind == "lstm"
    gates = d.weight.shape[0] // hidden
    matrices = [_dense((1, 1, rows, gates, hidden)) for rows in (inputs, hidden)]
    bias, state = p.layout(_dense((1, 1, _BIASES, hidden))), _dense((1, 1, batch, hidden))
    states = [p.layout(state)] * (1 + is_lstm)

    def choose(weights: list[Any]) -> PrimitiveDesc:
        layouts = p.layout(d.src), *states, *weights, *[None, None] * is_lstm, bias, p.layout(d.dst)
        kind = "lstm_forward" if is_lstm else "lbr_gru_forward"
        order = Prop.forward_inference, Setting.unidirectional_left2right
        return PrimitiveDesc(p.lib, kind, *order, *layouts, *states, 0)

    desc = choose(list(map(p.any_layout, matrices)))
    # Unless it has one row, the blocked kernel reads the input's weights again at each step.
    prefers_gemm = batch in _FEW_ROWS and inputs >= hidden >= _WIDE_STATE
    if prefers_gemm or not desc.implementation.startswith("brg"):
        pitch = gates * hidden + _GAP  # In its own layout, a GEMM packs them anew for each size.
        strides = [(*[t.shape[2] * pitch] * 2, pitch, hidden, 1) for t in matrices]
        desc = choose(
            [p.layout(t.view(t.shape, s)) for t, s in zip(matrices, strides, strict=True)]
        )
    layouts = [desc.memory_desc(number) for number in (Arg.WEIGHTS, Arg.WEIGHTS_1, Arg.BIAS)]
    packing = _Gates(p.lib, d.kind, inputs, layouts)
    weights = p.packed(d.weight, layouts[0], packing)
    arguments: dict[int, Buffer] = {Arg.SRC: p.buffer(d.src), Arg.DST: p.buffer(d.dst)}
    numbers = Arg.WEIGHTS, Arg.WEIGHTS_1, Arg.BIAS
    for number, layout, offset in zip(numbers, layouts, packing.offsets, strict=False):
        arguments[number] = Buffer(layout, weights.slot, offset)
    for at, pair in enumerate([(Arg.SRC_1, Arg.DST_1), (Arg.SRC_2, Arg.DST_2)][: len(states)]):
        for number, given in zip(pair, (d.before, d.after), strict=True):
            arguments[number] = p.buffer(state._replace(slot=given.slot, offset=at * state.size))
    p.add_as_it_is(desc, arguments)


class _Gates:
    """Both matrices and the biases, one after another, as the primitive reads them."""

    def __init__(self, lib: Library, kind: str, inputs: int, layouts: list[MemoryDesc]) -> None:
        self._lib, self._kind, self._inputs, self._layouts = lib, kind, inputs, layouts
        sizes = [layout.nbytes + -layout.nbytes % ALIGNMENT for layout in layouts]
        self.offsets = [sum(sizes[:at]) for at in range(len(sizes))]
        self.name, self.nbytes = repr([kind, *(layout.name for layout in layouts)]), sum(sizes)

    def pack(self, weight: NDArray[Any]) -> Packed:
        hidden = weight.shape[1] - self._inputs - 2
        gates = weight.reshape(-1, hidden, weight.shape[1])
        with np.errstate(all="ignore"):
            biases = gates[..., -2] + gates[..., -1]
        if self._kind == "gru":  # oneDNN has the update gate first, and PyTorch the reset gate.
            biases = np.stack([biases[1], biases[0], gates[2, :, -2], gates[2, :, -1]])
            gates = gates[[1, 0, 2]]
        columns = gates.transpose(2, 0, 1)
        parts = columns[: self._inputs], columns[self._inputs : -2], biases
        arrays = [np.ascontiguousarray(part[None, None]) for part in parts]
        packed, p = Packed(self.nbytes), Program(self._lib)
        with forking.native_code():
            for at, array in enumerate(arrays):
                given = p.buffer(_dense(array.shape)._replace(slot=at))
                p.reorder(given, Buffer(self._layouts[at], OUTPUT, self.offsets[at]))
            plan = p.finish(_dense((1,)))
        plan.run(list(map(address, arrays)), address(packed.array))
        return packed
