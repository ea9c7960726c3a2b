"""Attention as one kernel, or in blocks of queries: a GEMM, `shares.cu`, and another GEMM."""

from __future__ import annotations

from math import prod

from primitive_cache.backends.cuda.products import stack
from primitive_cache.backends.cuda.program import BLOCK, TILED_BLOCK, Program, float_word
from primitive_cache.backends.cuda.rows import team_for
from primitive_cache.ir.descriptors import Attention
from primitive_cache.ir.tensors import Tensor

_MOST_SCORES = 16 << 20  # In one block.
_CAUSAL_ROWS = 512  # A block skips the keys after its last row, so fewer rows skip more.
_ALIGNED = 8  # Tensor cores want rows that start on a multiple of this.
_WIDEST_FUSED = 128  # The features of a head that fit into registers.
_FUSED_ROWS = 64  # The queries in a strip of each warp.
_ENOUGH_BLOCKS = 128  # One for each multiprocessor of a large GPU.
_KEYS_PER_BLOCK = 2048  # Where blocks are few, each may walk this far before cuBLAS is quicker.


def attention(p: Program, d: Attention) -> None:
    features = max(d.query.shape[-1], d.value.shape[-1])
    is_spread = _blocks(_by_rows(d.dst), 1) >= _ENOUGH_BLOCKS or d.key.shape[-2] <= _KEYS_PER_BLOCK
    if p.has_tiles and d.dst.dtype == "float16" and features <= _WIDEST_FUSED and is_spread:
        _fused(p, d, -(-features // 16))
    else:
        _in_blocks(p, d)


def _by_rows(tensor: Tensor) -> Tensor:
    """With one query for each head, the heads of a group become the rows."""
    return tensor.swap(-3, -2) if tensor.shape[-2] == 1 else tensor


def _blocks(dst: Tensor, strips: int) -> int:
    return prod(dst.shape[:-2]) * -(-dst.shape[-2] // (_FUSED_ROWS * strips))


def _mask(d: Attention) -> tuple[str, Tensor]:
    """Return the mask's kind, and a tensor with its strides. Without a mask, those are 0."""
    if d.mask:
        return "BOOLEAN" if d.mask.dtype == "bool" else "ADDED", d.mask
    return "CAUSAL" if d.is_causal else "NONE", d.dst.view(d.dst.shape, [0] * d.dst.ndim)


def _with_dense_rows(p: Program, tensor: Tensor) -> Tensor:
    if tensor.strides[-1] == 1:
        return tensor
    distinct = tensor.view((*tensor.unbroadcast().shape[:-1], tensor.shape[-1]), tensor.strides)
    return p.source(distinct).broadcast(tensor.shape)


def _fused(p: Program, d: Attention, groups: int) -> None:
    dst = d.dst if d.dst.strides[-1] == 1 else p.target(d.dst)
    query, key, value = (_with_dense_rows(p, t) for t in (d.query, d.key, d.value))
    kind, mask = _mask(d)
    dst, query, mask = map(_by_rows, (dst, query, mask))
    # A second strip reads each key once for twice the rows, but takes twice the registers.
    is_long = dst.shape[-2] > _FUSED_ROWS and _blocks(dst, 2) >= 2 * _ENOUGH_BLOCKS
    strips = 2 if is_long and groups <= 4 and not d.mask else 1
    sizes = dst.shape[-2], *key.shape[-2:], dst.shape[-1], mask.strides[-1], *dst.shape[:-2]
    strides = [stride for t in (dst, query, key, value, mask) for stride in t.strides[:-1]]
    p.launch(
        "attend",
        _blocks(dst, strips) * TILED_BLOCK,
        (dst, query, key, value, d.mask),
        (float_word(d.scale), *sizes, *strides),
        TILED_BLOCK,
        MASK=kind,
        RANK=dst.ndim - 2,
        GROUPS=groups,
        STRIPS=strips,
    )


def _in_blocks(p: Program, d: Attention) -> None:
    *batch, group, length, _ = d.dst.shape
    count, keys = prod(batch), d.key.shape[-2]
    # The heads of a group become further rows of one matrix.
    query = p.source(d.query).like((count, group * length, d.query.shape[-1]))
    dst = p.target(d.dst).like((count, group * length, d.dst.shape[-1]))
    key, value = (
        stack(p, t.view((*batch, *t.shape[-2:]), t.strides[:-3] + t.strides[-2:]), tuple(batch))
        for t in (d.key, d.value)
    )
    width = keys + -keys % _ALIGNED
    rows = max(min(_MOST_SCORES // width, _CAUSAL_ROWS if d.is_causal else group * length), 1)
    rows = min(rows, group * length)
    matrices = max(min(_MOST_SCORES // (rows * width), count), 1)
    scores = p.partial((matrices, rows, width))
    shares = scores if dst.dtype == "float32" else p.temporary(dst.like(scores.shape))
    for first in range(0, count, matrices):
        for start in range(0, group * length, rows):
            size = min(matrices, count - first), min(rows, group * length - start)
            seen = min(start % length + size[1], keys) if d.is_causal else keys
            q, out = (t.narrow(0, first, size[0]).narrow(1, start, size[1]) for t in (query, dst))
            k, v = (t.narrow(0, first, size[0]).narrow(1, 0, seen) for t in (key, value))
            block = [
                t.like((*size, seen + -seen % _ALIGNED)).narrow(2, 0, seen)
                for t in (shares, scores)
            ]
            p.gemm(block[1], q, k.swap(1, 2))
            _normalize(p, d, block[0], block[1], first * group * length + start)
            p.gemm(out, block[0], v)


def _normalize(p: Program, d: Attention, shares: Tensor, scores: Tensor, first: int) -> None:
    matrices, rows, columns = scores.shape
    team, _ = team_for(shares, d.key.shape[-2], BLOCK)
    kind, mask = _mask(d)
    geometry = matrices * rows, rows, first, prod(d.dst.shape[-3:-1]), columns, scores.strides[1]
    p.launch(
        "shares",
        matrices * rows * team,
        (shares, scores, d.mask),
        (float_word(d.scale), *geometry, *mask.shape[:-1], *mask.strides),
        BLOCK if team == 32 else team,
        TEAM=team,
        RANK=mask.ndim - 1,
        MASK=kind,
    )
