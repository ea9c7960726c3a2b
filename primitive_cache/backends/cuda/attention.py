"""Attention in blocks of queries: a GEMM, `shares.cu`, and another GEMM."""

from __future__ import annotations

from math import prod

from primitive_cache.backends.cuda.products import stack
from primitive_cache.backends.cuda.program import BLOCK, Program, float_word
from primitive_cache.backends.cuda.rows import team_for
from primitive_cache.ir.descriptors import Attention
from primitive_cache.ir.tensors import Tensor

_MOST_SCORES = 16 << 20  # In one block.
_CAUSAL_ROWS = 512  # A block skips the keys after its last row, so fewer rows skip more.
_ALIGNED = 8  # Tensor cores want rows that start on a multiple of this.


def attention(p: Program, d: Attention) -> None:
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
    mask = d.mask or d.dst.view(d.dst.shape, [0] * d.dst.ndim)
    if d.mask:
        kind = "BOOLEAN" if d.mask.dtype == "bool" else "ADDED"
    else:
        kind = "CAUSAL" if d.is_causal else "NONE"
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
