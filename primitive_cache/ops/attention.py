"""Scaled dot-product attention."""

from __future__ import annotations

from typing import Any

from primitive_cache.dispatch import checks
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.call import run
from primitive_cache.dispatch.rules import Output, rule
from primitive_cache.errors import InputError, UnsupportedError
from primitive_cache.ir.descriptors import Attention, Descriptor, Fill
from primitive_cache.ir.tensors import Dims, Tensor

_HEADS, _MASK = -3, 3


def _group_size(query: Tensor, key: Tensor, value: Tensor) -> int:
    """Return how many heads of `query` share one of `key` and `value`."""
    if min(query.ndim, key.ndim, value.ndim) < 3:
        raise InputError("with enable_gqa, query, key and value must have an axis of heads")
    heads, shared = query.shape[_HEADS], key.shape[_HEADS]
    if shared != value.shape[_HEADS] or not shared or heads % shared:
        raise InputError(
            f"key and value have {shared} and {value.shape[_HEADS]} heads: those must be equal, "
            f"and divide the {heads} of query"
        )
    return heads // shared


def _batch(query: Tensor, key: Tensor, value: Tensor, group: int) -> Dims:
    shapes = f"query, key and value have the shapes {query.shape}, {key.shape} and {value.shape}"
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise InputError(f"{shapes}, but each needs at least 2 dimensions")
    if query.shape[-1] != key.shape[-1] or not key.shape[-1]:
        raise InputError(f"{shapes}, but query and key must end in one size, above 0")
    if key.shape[-2] != value.shape[-2]:
        raise InputError(f"{shapes}, but key and value must have one length")
    batch = query.shape[:-2]
    for tensor in (key, value):
        own = tensor.shape[:-2] if group == 1 else (*tensor.shape[:_HEADS], 1)
        batch = checks.broadcast(
            batch, own, f"{shapes}, which do not broadcast. Fewer heads need enable_gqa=True"
        )
    return batch


def _has_rows(tensor: Tensor) -> bool:
    """Whether a product can read or write it. Only a mask may have any strides."""
    if tensor.slot == _MASK or tensor.ndim < 2:
        return True
    return (tensor.shape[-1] == 1 or tensor.strides[-1] == 1) and (
        tensor.shape[-2] == 1 or tensor.strides[-2] > 0
    )


@rule(
    "attention", "query", "key", "value", "attn_mask?", broadcasts=True, mask=_MASK, takes=_has_rows
)
def _attention(
    output: Output,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
) -> Descriptor:
    group = _group_size(query, key, value) if checks.flag("enable_gqa", enable_gqa) else 1
    batch = _batch(query, key, value, group)
    (rows, width), length = query.shape[-2:], key.shape[-2]
    scale = width**-0.5 if scale is None else checks.number("scale", scale)
    is_causal = checks.flag("is_causal", is_causal)
    if mask is not None:
        scores = (*batch, rows, length)
        message = f"attn_mask of shape {mask.shape} must broadcast to {scores}"
        if checks.broadcast(mask.shape, scores, message) != scores:
            raise InputError(message)
        if is_causal:
            raise InputError("attn_mask must be None with is_causal=True")
        mask = mask.broadcast(scores)
    keeps_order = query.shape[:-2] == batch and query.is_regular and query.shape[-1] > 1
    dst = output((*batch, rows, value.shape[-1]), query.order if keeps_order else None)
    if not length or not dst.size:
        return Fill(dst, 0.0)
    if is_causal:  # No row sees the keys past the last one.
        key, value = (t.narrow(t.ndim - 2, 0, min(length, rows)) for t in (key, value))

    def grouped(tensor: Tensor) -> Tensor:
        """Put the heads that share keys on one more batch axis."""
        if group == 1:
            return tensor.insert(len(batch))
        return tensor.split(len(batch) - 1, batch[-1] // group)

    dst, query = grouped(dst), grouped(query.broadcast((*batch, rows, width)))
    key, value = (
        t.insert(t.ndim - 2).broadcast(dst.shape[:-2] + t.shape[-2:]) for t in (key, value)
    )
    return Attention(dst, query, key, value, mask and grouped(mask), scale, is_causal and rows > 1)


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Array = None,
) -> Array:
    """Return `softmax(query @ key.T * scale + attn_mask) @ value`, over the last two axes.

    A boolean mask is True where a key counts. With `is_causal`, query `i` sees keys 0 to `i`. With
    `enable_gqa`, neighbouring heads of `query` share one of `key` and `value`.
    """
    if (type(dropout_p) is not float or dropout_p) and checks.number("dropout_p", dropout_p):
        raise UnsupportedError("scaled_dot_product_attention runs with dropout_p=0 only")
    return run("attention", (is_causal, scale, enable_gqa), (query, key, value, attn_mask), out)
