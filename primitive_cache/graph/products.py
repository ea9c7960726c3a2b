"""Choose how a graph's linear layers and convolutions run."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.onednn.binding import library
from primitive_cache.dispatch.rules import OPERATORS, Output
from primitive_cache.errors import UnsupportedError
from primitive_cache.graph import patches
from primitive_cache.graph.assembly import (
    PRODUCTS_PER_MICROSECOND,
    Piece,
    in_slots,
    single_tile,
)
from primitive_cache.graph.layouts import Layouts, Value, Values
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.activations import Activation
from primitive_cache.ir.tensors import Dims, channels_last


def linear(a: Layouts, values: Values, activation: Any, is_result: bool) -> Value:
    """Plan a linear layer. If it reads and writes temporaries, it may run on padded rows."""
    x, weight, bias, residual = (value and a.dense(a.plain(value)) for value in values)
    options, batch = ("linear", activation, None, True), x.shape[:-1]
    rows = single_tile(prod(batch), weight) if not a.is_exact and x.dtype == "float32" else None
    fits = all(a.is_temporary(t) and t.shape[:-1] == batch for t in (x, residual) if t)
    if not rows or not fits or is_result:
        return Value(a.apply(_product, [x, weight, bias, residual], *options))
    x, residual = (t and a.lengthened(t, rows) for t in (x, residual))
    dst = a.apply(_product, [x, weight, bias, residual], *options)
    a.loss += (rows - prod(batch)) * weight.size / PRODUCTS_PER_MICROSECOND
    return Value(dst.like((*batch, dst.shape[-1])))


def convolution(
    a: Layouts, values: Values, geometry: Any, activation: Any, patch: Dims | None, is_spent: bool
) -> Value:
    """With `is_spent`, nothing else reads the residual's memory from now on."""
    x, weight, bias, residual = values
    options = "convolution", activation, geometry, None, True, False
    is_spent = is_spent and a.is_own(residual.tensor)
    if x.tensor.ndim == weight.tensor.ndim == 4 and all(
        value.tensor.dtype == "float32" for value in values if value
    ):
        forms = in_slots([value and value.tensor.like(value.tensor.shape) for value in values])
        if patch and patches.pays(a, d := _described(a, forms, options), patch):
            return _by_patches(a, d, values, patch, is_spent)
        if _suits_blocks(x) and (pieces := _blocked(a, d := _described(a, forms, options))):
            return _in_blocks(a, d, values, pieces, is_spent)
    order = channels_last(x.tensor.ndim) if x.tensor.ndim == geometry[0] + 2 else None
    src, addend = (value and a.dense(a.plain(value), order) for value in (x, residual))
    return Value(a.apply(_product, [src, weight.tensor, bias and bias.tensor, addend], *options))


def _described(a: Layouts, forms: Any, options: Any) -> ds.Convolution:
    if (key := (forms, options)) not in a.known:
        a.known[key] = _product(Output("float32", None, OneDnn.max_bytes), *forms, *options)
    d: ds.Convolution = a.known[key]
    return d


def _by_patches(
    a: Layouts, d: ds.Convolution, values: Values, patch: Dims, is_spent: bool
) -> Value:
    (x, weight, bias, residual), order = values, channels_last(4)
    src, addend = a.dense(a.plain(x), order), residual and a.plain(residual)
    if addend and addend.is_dense(order) and (is_spent or residual.lanes):
        dst = addend.like(addend.shape, order)
    else:
        dst = a.temporary(d.dst, order)
        if addend:
            a.copy(addend, dst)
    patches.convolve(a, d, patch, src, weight.tensor, bias and bias.tensor, dst)
    return Value(dst)


def _suits_blocks(x: Value) -> bool:
    """Whether a convolution should take its channels in blocks. Channels-last maps stay so."""
    lanes, channels = library.load().lanes, x.tensor.shape[1]
    is_last = not x.lanes and x.tensor.strides[1] == 1
    return lanes >= 8 and (channels < lanes or not (channels % lanes or is_last))


def _blocked(a: Layouts, d: ds.Convolution) -> list[Piece] | None:
    lanes = library.load().lanes
    if d not in a.known:
        a.known[d] = None
        if not d.transposed and d.dst.shape[1] % lanes == 0:
            with suppress(UnsupportedError):
                a.known[d] = a.pieces(ds.BlockedConvolution(d.dst, replace(d, asked=None), lanes))[
                    0
                ]
    pieces: list[Piece] | None = a.known[d]
    return pieces


def _in_blocks(
    a: Layouts, d: ds.Convolution, values: Values, pieces: list[Piece], is_spent: bool
) -> Value:
    (x, weight, bias, residual), lanes = values, library.load().lanes
    src = a.dense(x.tensor) if x.tensor.shape[1] < lanes else a.in_blocks(x, lanes).tensor
    if residual is None:
        dst = Value(a.temporary(d.dst), lanes)
    else:  # The sum overwrites it.
        dst = a.in_blocks(residual, lanes, is_copied=not is_spent)
    a.run(pieces, [src, weight.tensor, bias and bias.tensor], dst.tensor)
    return dst


def activation_of(name: str, alpha: float, beta: float) -> Activation:
    return Activation(name, float(alpha), float(beta))


def _product(output: Output, *arguments: Any) -> ds.Descriptor:
    """Describe a layer, whose activation may be one that only graphs have."""
    operator, activation, *options = arguments[4:]
    d: Any = OPERATORS[operator].rule(output, *arguments[:4], *options)
    function = activation and activation_of(*activation)
    described: ds.Descriptor = replace(d, epilogue=d.epilogue._replace(activation=function))
    return described
