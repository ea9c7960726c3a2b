"""Attention, in blocks of queries whose scores stay in the CPU's caches.

Both products take their sizes when they run, so two primitives serve every call. The softmax
cannot, so the scores are padded to one of a few sizes. Such a product takes no mask as a post-op,
and so NumPy writes the masks: a given one first, for the product to add to, and a causal one after.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from primitive_cache import forking
from primitive_cache.backends.onednn import footprint
from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.binding.constants import RUNTIME_DIM_VAL, Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.binding.primitive_desc import SUM, PrimitiveDesc
from primitive_cache.backends.onednn.plan import Allocating, Buffer, OneDnnPlan, Step, address
from primitive_cache.backends.onednn.program import Kernel
from primitive_cache.backends.protocol import Supply
from primitive_cache.ir.descriptors import Attention
from primitive_cache.ir.tensors import CONSTANTS, SCRATCH, Dims, Tensor, coalesce, dense_strides
from primitive_cache.ir.tiles import round_down, round_up

_ROWS, _FEWEST_ROWS = 128, 32  # In a block. With few, copying the keys for the product counts.
_SCORES_PER_THREAD = 512 << 10
_LEAST_SCALE = 2.0**-120  # With 0, a GEMM leaves its result as it was.
_PLAN_BYTES, _RUN_BYTES = 4096, 400
# `fmin` with this keeps a score on or below the diagonal, and makes any other -inf.
_CAUSAL = np.where(np.tri(_ROWS, dtype=bool), np.float32(math.nan), np.float32(-math.inf))
_ADDED = np.array([-math.inf, 0], np.float32)


class _Kernel(Kernel):
    def __init__(self, desc: PrimitiveDesc) -> None:
        super().__init__(desc)
        #: That of a softmax's data, or of a product's scale.
        self.layout = (
            MemoryDesc.strided(desc.lib, Tensor((1,), (1,), "float32"))
            if desc.kind == "matmul"
            else desc.memory_desc(Arg.SRC)
        )
        self.result = desc.memory_desc(Arg.DST)


def _product(dtype: str, is_scores: bool, is_added: bool = False) -> _Kernel:
    """Return a matmul for stacks of any size. That for the scores is transposed and scaled."""
    lib, sizes = library.load(), (RUNTIME_DIM_VAL,) * 4
    rows, columns = (*sizes[1:], 1), (*sizes[2:], 1, RUNTIME_DIM_VAL)
    forms = (
        (rows, dtype),
        (columns if is_scores else rows, dtype),
        (rows, "float32" if is_scores else dtype),
    )
    with forking.native_code():
        left, right, dst = (MemoryDesc.strided(lib, Tensor(sizes, *form)) for form in forms)
        layouts, after = (left, right, None, dst), [SUM] * is_added
        desc = PrimitiveDesc(lib, "matmul", *layouts, post_ops=after, is_scaled=is_scores)
        while not desc.implementation.startswith("gemm"):
            desc.next_implementation()
        return _Kernel(desc)


def _softmax(rows: int, width: int, dtype: str) -> _Kernel:
    lib = library.load()
    with forking.native_code():
        layouts = (
            MemoryDesc.strided(lib, Tensor((rows, width), (width, 1), t))
            for t in ("float32", dtype)
        )
        args = Prop.forward_inference, Alg.softmax_accurate, *layouts, 1
        return _Kernel(PrimitiveDesc(lib, "softmax_forward", *args))


def _lay_mask(shape: Dims, seen: int, scratch: Any, given: tuple[Any, int]) -> None:
    """Start the scores as the padded mask. Heads that share it get it in long copies."""
    scores, mask = np.ndarray(shape, np.float32, scratch), given[0]
    is_shared = mask.shape[1] < shape[1]
    padded = np.empty((mask.shape[0], 1, *shape[2:]), np.float32) if is_shared else scores
    padded[..., :seen] = _ADDED.take(mask, mode="clip") if mask.dtype == bool else mask
    padded[..., seen:] = -math.inf
    if is_shared:
        scores[...] = padded


def _hide(shape: Dims, seen: int, scratch: Any, given: tuple[Any, int]) -> None:
    """Apply the causal mask from a column on, and pad the scores."""
    scores, diagonal = np.ndarray(shape, np.float32, scratch), given[1]
    if diagonal < seen:
        corner = scores[..., diagonal:seen]
        np.fmin(corner, _CAUSAL[: shape[2], : seen - diagonal], out=corner)
    if seen < shape[3]:
        scores[..., seen:] = -math.inf


def _arranged(tensors: list[Tensor]) -> list[Tensor]:
    """Give the result, query, key, value and mask the fewest batch axes, but at least two."""
    batch = coalesce(*(t.view(t.shape[:-2], t.strides[:-2]) for t in tensors))
    return [
        t.view(b.shape + t.shape[-2:], b.strides + t.strides[-2:]).insert(0, b.ndim == 1)
        for t, b in zip(tensors, batch, strict=True)
    ]


class BlockedAttention(Allocating):
    packing = None
    implementation = "matmul,gemm softmax_forward matmul,gemm"

    def __init__(self, d: Attention, result: Tensor, supply: Supply) -> None:
        """The result, query, key and value must have rows of neighbouring elements."""
        tensors = [d.dst, d.query, d.key, d.value, *([d.mask] if d.mask else [])]
        if d.dst.shape[-2] == 1 and d.query.strides[-3]:
            # The heads that share their keys become the rows of one matrix.
            tensors = [t if at in (2, 3) else t.swap(-3, -2) for at, t in enumerate(tensors)]
            tensors[2:4] = (t.narrow(t.ndim - 3, 0, 1) for t in tensors[2:4])
        tensors = _arranged(tensors)
        self._tensors, self._mask = tensors[:4], tensors[4].unbroadcast() if d.mask else None
        self._scale = np.float32(max(d.scale, _LEAST_SCALE, key=abs)).tobytes()
        *batch, length, _ = tensors[0].shape
        keys, threads = d.key.shape[-2], library.load().team_size()
        rows = min(length, _ROWS, max(round_down(2 * _SCORES_PER_THREAD // keys, 1), _FEWEST_ROWS))
        count = threads * max(_SCORES_PER_THREAD // (rows * keys), 1)
        steps = *[1] * (len(batch) - 2), max(count // batch[-1], 1), count
        blocks: dict[Dims, OneDnnPlan] = {}
        #: Each block, with its place in the four arrays and in the mask, and its diagonal.
        self._runs: list[tuple[OneDnnPlan, list[int], Any, int]] = []
        for at in itertools.product(*map(range, itertools.repeat(0), batch, steps)):
            stack = [min(n - i, step) for n, i, step in zip(batch, at, steps, strict=True)]
            for start in range(0, length, rows):
                end = min(start + rows, length)
                form = *stack[-2:], end - start, min(end, keys) if d.is_causal else keys
                if form not in blocks:
                    blocks[form] = self._block(form, supply)
                places = [
                    t.itemsize * sum(map(operator.mul, (*at, start * (slot < 2)), t.strides))
                    for slot, t in enumerate(self._tensors)
                ]
                index = self._mask and _index(self._mask, (*at, start), (*stack, end - start))
                self._runs.append((blocks[form], places, index, start if d.is_causal else keys))
        super().__init__(result, _PLAN_BYTES + _RUN_BYTES * len(self._runs))
        self.nbytes += sum(block.nbytes for block in blocks.values())

    def _block(self, form: Dims, supply: Supply) -> OneDnnPlan:
        """Return a plan from the query, key and value to the result, for one stack of blocks."""
        *stack, rows, seen = form
        lib, dtype = library.load(), self._tensors[0].dtype
        width = round_up(seen + -seen % 16, 3 + (seen > 2 * _ROWS))
        shape, padded = (*stack, rows, width), round_up(stack[0] * stack[1] * rows, 2)
        is_masked = self._mask is not None
        first = supply.part(("scores", dtype, is_masked), partial(_product, dtype, True, is_masked))
        second = supply.part(("values", dtype), partial(_product, dtype, False))
        softmax = supply.part((padded, width, dtype), partial(_softmax, padded, width, dtype))

        def buffer(at: int, count: int) -> Buffer:
            tensor, columns = self._tensors[at], self._tensors[at].shape[-1]
            # On an axis of size 1, a GEMM still expects the stride that fits.
            pitch = columns if tensor.shape[-2] == 1 else tensor.strides[-2]
            matrices = tensor.view((*stack, count, columns), (*tensor.strides[-4:-2], pitch, 1))
            layout = MemoryDesc.strided(lib, matrices.swap(2, 3) if at == 2 else matrices)
            return Buffer(layout, at - 1)

        tensor = Tensor((*stack, rows, seen), dense_strides(shape), "float32")
        scores = shares = Buffer(MemoryDesc.strided(lib, tensor), SCRATCH)
        end = 4 * padded * width
        if dtype != "float32":
            shares = Buffer(MemoryDesc.strided(lib, tensor._replace(dtype=dtype)), SCRATCH, end)
            end *= 2

        def step(kernel: _Kernel, arguments: dict[int, Buffer]) -> Step:
            if kernel.pad.nbytes:
                arguments[Arg.SCRATCHPAD] = Buffer(kernel.pad, SCRATCH, end)
            return Step(kernel.primitive, arguments)

        scale = {Arg.ATTR_SCALES | Arg.SRC: Buffer(first.layout, CONSTANTS)}
        query, key, value, dst = buffer(1, rows), buffer(2, seen), buffer(3, seen), buffer(0, rows)
        whole = scores._replace(layout=softmax.layout), shares._replace(layout=softmax.result)
        product = step(first, {Arg.SRC: query, Arg.WEIGHTS: key, Arg.DST: scores, **scale})
        masked = partial(_lay_mask, shape, seen), product
        steps = (
            *(masked if is_masked else (product, partial(_hide, shape, seen))),
            step(softmax, {Arg.SRC: whole[0], Arg.DST: whole[1]}),
            step(second, {Arg.SRC: shares, Arg.WEIGHTS: value, Arg.DST: dst}),
        )
        return OneDnnPlan(
            lib,
            steps,
            dst=tensor,
            scratch_bytes=end + max(kernel.pad.nbytes for kernel in (first, softmax, second)),
            constants=self._scale,
            packing=None,
            implementation="",
            nbytes=footprint.of_plan(3, 0),
            check=None,
        )

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        if out is None:
            out = self._allocate()
        self.run([0 if array is None else address(array) for array in arrays], address(out))
        return out

    def run(self, given: Sequence[int], output: int) -> bool:
        """Run on the addresses of the query, key, value and mask. See `clear_blind_rows`."""
        addresses, bases = (*given, output), (output, *given[:3])
        mask = self._mask and array_at(addresses, self._mask)
        for block, places, index, diagonal in self._runs:
            result, *inputs = map(operator.add, bases, places)
            block.run(inputs, result, (None if mask is None else mask[index], diagonal))
        return mask is not None and clear_blind_rows(array_at(addresses, self._tensors[0]), mask)


def _index(mask: Tensor, at: Dims, sizes: Dims) -> tuple[int | slice, ...]:
    """Return what picks a block's four axes out of the mask."""
    spans = [
        slice(i, i + size) if n > 1 else slice(0, 1)
        for i, size, n in zip(at, sizes, mask.shape, strict=False)
    ]
    return *(span.start for span in spans[:-3]), *spans[-3:]


def clear_blind_rows(out: Any, mask: Any) -> bool:
    """Write zeros for the queries that see no key, and return whether there may have been any.

    The softmax of such a row is NaN. Heads that share a mask are blind alike.
    """
    firsts = out[..., :1, :, 0] if mask.ndim > 2 and mask.shape[-3] == 1 else out[..., 0]
    if not np.isnan(firsts).any():
        return False
    with np.errstate(all="ignore"):
        nothing = False if mask.dtype == bool else -math.inf
        np.copyto(out, out.dtype.type(0), where=mask.max(-1, keepdims=True) == nothing)
    return True
