"""Attention, in blocks of queries whose scores stay in the CPU's caches.

Both products take their sizes when they run, so two primitives serve every call. The softmax
cannot, so the scores are padded to one of a few sizes. Such a product takes no mask as a post-op,
and so NumPy writes the masks into the scores.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from primitive_cache import accounting, forking
from primitive_cache.backends.onednn import footprint
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.binding.constants import RUNTIME_DIM_VAL, Alg, Arg, Prop
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.plan import Allocating, OneDnnPlan, address, aligned_bytes
from primitive_cache.backends.onednn.program import Program
from primitive_cache.backends.protocol import Supply
from primitive_cache.ir.descriptors import Attention
from primitive_cache.ir.tensors import OUTPUT, Dims, Tensor, coalesce, dense_strides
from primitive_cache.ir.tiles import round_up

_ROWS = 128  # In a block. With fewer, copying the keys for the product begins to count.
_SCORES_PER_THREAD = 512 << 10
_PLAN_BYTES, _STACK_BYTES = 4096, 400
# `fmin` with this keeps a score on or below the diagonal, and makes any other -inf.
_CAUSAL = np.where(np.tri(_ROWS, dtype=bool), np.float32(math.nan), np.float32(-math.inf))
_ADDED = np.array([-math.inf, 0], np.float32)


class _Product:
    """A matmul primitive for stacks of any size. That for the scores is transposed and scaled."""

    def __init__(self, dtype: str, is_scores: bool) -> None:
        lib, sizes = library.load(), (RUNTIME_DIM_VAL,) * 4
        rows, columns = (*sizes[1:], 1), (*sizes[2:], 1, RUNTIME_DIM_VAL)
        forms = (
            (rows, dtype),
            (columns if is_scores else rows, dtype),
            (rows, "float32" if is_scores else dtype),
        )
        with forking.native_code():
            left, right, dst = (MemoryDesc.strided(lib, Tensor(sizes, *form)) for form in forms)
            self.desc = PrimitiveDesc(lib, "matmul", left, right, None, dst, is_scaled=is_scores)
            while not self.desc.implementation.startswith("gemm"):
                self.desc.next_implementation()
            self.primitive, self.nbytes = footprint.create(self.desc)
        self._charge = accounting.Charge(accounting.PRIMITIVES, self.nbytes)

    def bound(self, left: Tensor, right: Tensor, dst: Tensor, scale: float | None) -> OneDnnPlan:
        p = Program(self.desc.lib)
        tensors: dict[int, Tensor] = {
            Arg.SRC: left._replace(slot=0),
            Arg.WEIGHTS: right._replace(slot=1),
            Arg.DST: dst._replace(slot=OUTPUT),
        }
        if scale is not None:
            tensors[Arg.ATTR_SCALES | Arg.SRC] = p.constant([scale], "float32")
        p.add_compiled(self.desc, self.primitive, {n: p.buffer(t) for n, t in tensors.items()})
        return p.finish(dst)


def _softmax(shape: Dims, dtype: str) -> OneDnnPlan:
    p = Program(library.load())
    src = Tensor(shape, dense_strides(shape), "float32")
    dst = src._replace(dtype=dtype, slot=OUTPUT)
    with forking.native_code():
        args = Prop.forward_inference, Alg.softmax_accurate, p.layout(src), p.layout(dst), 1
        p.add(PrimitiveDesc(p.lib, "softmax_forward", *args), {Arg.SRC: src}, {Arg.DST: dst})
        return p.finish(dst)


class _Block(NamedTuple):
    scores: OneDnnPlan
    softmax: OneDnnPlan
    values: OneDnnPlan
    #: That of the scores, with their padding.
    shape: Dims
    seen: int


def _arranged(tensors: list[Tensor]) -> list[Tensor]:
    """Give the result, query, key, value and mask the fewest batch axes, but at least two."""
    batch = coalesce(*(t.view(t.shape[:-2], t.strides[:-2]) for t in tensors))
    return [
        t.view(b.shape + t.shape[-2:], b.strides + t.strides[-2:]).insert(0, b.ndim == 1)
        for t, b in zip(tensors, batch, strict=True)
    ]


def _matrices(tensor: Tensor, shape: Dims) -> Tensor:
    """Return a block of one, with the strides that a GEMM expects on axes of size 1."""
    pitch = shape[3] if tensor.shape[-2] == 1 else tensor.strides[-2]
    return tensor.view(shape, (*tensor.strides[-4:-2], pitch, 1))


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
        self._tensors, self._mask = tensors[:4], tensors[4] if d.mask else None
        self._is_causal = d.is_causal
        *batch, length, _ = tensors[0].shape
        keys, threads = d.key.shape[-2], library.load().team_size()
        rows = min(length, _ROWS)
        count = threads * max(_SCORES_PER_THREAD // (rows * keys), 1)
        steps = *[1] * (tensors[0].ndim - 4), max(count // batch[-1], 1), count
        #: For each stack of matrices: its first index, its sizes, and its place in each array.
        self._stacks = [
            (
                at,
                tuple(min(n - i, step) for n, i, step in zip(batch, at, steps, strict=True)),
                [t.itemsize * sum(map(operator.mul, at, t.strides)) for t in self._tensors],
            )
            for at in itertools.product(*map(range, itertools.repeat(0), batch, steps))
        ]
        self._lengths = length, keys
        self._pitches = [t.strides[-2] * t.itemsize for t in tensors[:2]]
        self._blocks: dict[Dims, _Block] = {}
        for start in range(0, length, rows) if d.is_causal else (0, (length - 1) // rows * rows):
            end = min(start + rows, length)
            for stack in {sizes[-2:] for _, sizes, _ in self._stacks}:
                form = *stack, end - start, min(end, keys) if d.is_causal else keys
                if form not in self._blocks:
                    self._blocks[form] = self._block(form, d.scale, supply)
        self._most = max(block.softmax.dst.size for block in self._blocks.values())
        super().__init__(result, _PLAN_BYTES + _STACK_BYTES * len(self._stacks))
        self.nbytes += sum(b.scores.nbytes + b.values.nbytes for b in self._blocks.values())

    def _block(self, form: Dims, scale: float, supply: Supply) -> _Block:
        *stack, rows, seen = form
        dst, query, key, value = (
            _matrices(t, (*stack, n, t.shape[-1]))
            for t, n in zip(self._tensors, (rows, rows, seen, seen), strict=True)
        )
        dtype, width = dst.dtype, round_up(seen + -seen % 16, 4)
        shares = dst.like((*stack, rows, width)).narrow(3, 0, seen)
        padded = round_up(shares.size // seen, 3), width
        first, second = (
            supply.part((_Product, dtype, b), lambda: _Product(dtype, b))  # noqa: B023
            for b in (True, False)
        )
        return _Block(
            first.bound(query, key.swap(2, 3), shares._replace(dtype="float32"), scale),
            supply.part((_softmax, padded, dtype), lambda: _softmax(padded, dtype)),
            second.bound(shares, value, dst, None),
            (*stack, rows, width),
            seen,
        )

    def __call__(self, arrays: Sequence[Any], out: Any = None) -> Any:
        if out is None:
            out = self._allocate()
        (length, keys), itemsize = self._lengths, out.itemsize
        memory = aligned_bytes(self._most * (4 if itemsize == 4 else 4 + itemsize))
        scores_at = address(memory)
        shares_at = scores_at if itemsize == 4 else scores_at + 4 * self._most
        bases = address(out), address(arrays[0]), address(arrays[1]), address(arrays[2])
        mask = self._mask and _view(arrays[3], self._mask.unbroadcast())
        for (at, sizes, places), start in itertools.product(self._stacks, range(0, length, _ROWS)):
            rows = min(length - start, _ROWS)
            seen = min(start + rows, keys) if self._is_causal else keys
            block = self._blocks[sizes[-2], sizes[-1], rows, seen]
            result, query, key, value = map(operator.add, bases, places)
            block.scores.run((query + start * self._pitches[1], key), scores_at)
            scores = np.ndarray(block.shape, np.float32, memory)
            if mask is not None:
                _apply(mask, (*at, start), (*sizes, rows), scores[..., :seen])
            elif self._is_causal and start < seen:
                diagonal = scores[..., start:seen]
                np.fmin(diagonal, _CAUSAL[:rows, : seen - start], out=diagonal)
            if seen < block.shape[3]:
                scores[..., seen:] = -math.inf
            block.softmax.run((scores_at,), shares_at)
            block.values.run((shares_at, value), result + start * self._pitches[0])
        if mask is not None:
            _clear_blind_rows(_view(out, self._tensors[0]), mask)
        return out


def _view(array: Any, tensor: Tensor) -> Any:
    """`as_strided` knows only NumPy's own dtypes."""
    words = array.view(f"u{array.itemsize}")
    strides = [stride * array.itemsize for stride in tensor.strides]
    return as_strided(words, tensor.shape, strides).view(array.dtype)


def _apply(mask: Any, at: Dims, sizes: Dims, scores: Any) -> None:
    axes = zip(at, sizes, mask.shape, strict=False)
    part = mask[tuple(slice(i, i + size) if n > 1 else slice(1) for i, size, n in axes)]
    part = part.reshape(part.shape[-4:])
    with np.errstate(all="ignore"):
        scores += _ADDED.take(part, mode="clip") if part.dtype == bool else part


def _clear_blind_rows(out: Any, mask: Any) -> None:
    """The softmax of a row that sees no key is NaN."""
    if np.isnan(out[..., 0]).any():
        with np.errstate(all="ignore"):
            nothing = False if mask.dtype == bool else -math.inf
            np.copyto(out, out.dtype.type(0), where=mask.max(-1, keepdims=True) == nothing)
