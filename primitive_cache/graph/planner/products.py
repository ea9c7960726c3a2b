"""Linear layers and matrix products."""

from __future__ import annotations

from typing import Any

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.graph import ops
from primitive_cache.graph.planner import binder, rows
from primitive_cache.graph.planner.binder import Binder
from primitive_cache.graph.planner.layouts import Value, result_of
from primitive_cache.graph.planner.pointwise import activation_of
from primitive_cache.graph.planner.sizes import varies
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.key import LinearOptions
from primitive_cache.ir.precision import SPEEDS
from primitive_cache.ir.tensors import Tensor

# The host's product takes up to half as long again as oneDNN's.
_WORK_FOR_A_PRIMITIVE = 2 * costs.CREATION
_IN_INT8 = 5  # The primitives of a linear layer.


def _described_linear(
    o: ops.Linear, dst: Tensor, src: Tensor, weight: Tensor, *addends: Tensor
) -> ds.Descriptor:
    bias, residual = addends
    return ds.Linear(dst, src, weight, ds.Epilogue(bias, residual, o.activation), True, o.precision)


@plans("linear")
def _linear(a: Walk, o: ops.Linear, *values: Value | None) -> Value:
    inputs: list[Any] = [value and a.dense(a.plain(value)) for value in values]
    dst = a.like(result_of("linear", LinearOptions(packed=True), *inputs))
    moving, products = (0, 3) if inputs[3] else (0,), inputs[1].size // SPEEDS[o.precision]
    o = o._replace(activation=o.activation and activation_of(o.activation))
    costly = {"products": products, "primitives": _IN_INT8 if o.precision == "int8" else 1}
    rows.add(a, _described_linear, o, [*inputs, dst], moving, core=1, **costly)
    return Value(dst)


def _multiplying(b: Binder, *tensors: Tensor) -> list[Piece]:
    work = costs.of_products(tensors[-1].size * tensors[0].shape[-1])
    b.spend(work)
    if b.is_exact or work * b.uses > _WORK_FOR_A_PRIMITIVE:
        return [b.exact(binder.by_rule, ("matmul",), tensors)]
    b.lose(work / 2)
    return b.by_host("matmul", (), tensors)


@plans("matmul")
def _matmul(a: Walk, o: ops.Nothing, *values: Value) -> Value:
    operands = list(map(a.regular, values))
    dst = a.temporary(result_of("matmul", o, *operands))
    if varies(tuple(operands)):
        a.add(_multiplying, on=[*operands, dst])
    else:
        a.apply("matmul", o, *operands, dst)
    return Value(dst)
