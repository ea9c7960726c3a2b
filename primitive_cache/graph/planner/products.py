"""Linear layers and matrix products."""

from __future__ import annotations

from collections import Counter
from typing import Any

from primitive_cache.backends.onednn import costs
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.lowering import int8
from primitive_cache.backends.onednn.schedule import Piece
from primitive_cache.graph import ops
from primitive_cache.graph.ir import Graph, Node, analysis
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
_ROUNDING = 4  # The primitives that round rows to int8.


def _described_linear(
    o: ops.Linear, dst: Tensor, src: Tensor, weight: Tensor, *others: Tensor
) -> ds.Descriptor:
    bias, residual, widths = others
    epilogue = ds.Epilogue(bias, residual, o.activation)
    return ds.Linear(dst, src, weight, epilogue, True, o.precision, widths)


def _described_rounding(_: None, dst: Tensor, src: Tensor, widths: Tensor) -> ds.Descriptor:
    return ds.RoundedRows(dst, src, widths)


@analysis
def _int8_readers(graph: Graph) -> Counter[Node | None]:
    layers = graph.with_op("linear") if "int8" in library.load().precisions else ()
    return Counter(node.inputs[0] for node in layers if node.options.precision == "int8")


def _rounded(a: Walk, x: Value) -> Any:
    """Return a layer's dense input, its bytes and their widths. All its layers share those."""
    if (key := (_rounded, a.node.inputs[0])) not in a.known:
        src = a.dense(a.plain(x))
        rounded, widths = map(a.like, int8.rounded_forms(src))
        operands = [src, widths, rounded]
        rows.add(a, _described_rounding, None, operands, (0, 1), core=1, primitives=_ROUNDING)
        a.known[key] = src, rounded, widths
    return a.known[key]


@plans("linear")
def _linear(a: Walk, o: ops.Linear, x: Value, *values: Value | None) -> Value:
    others: list[Any] = [value and a.dense(a.plain(value)) for value in values]
    if o.precision == "int8" and _int8_readers(a.graph)[a.node.inputs[0]] > 1:
        (src, read, widths), primitives = _rounded(a, x), 1
    else:
        src = read = a.dense(a.plain(x))
        widths, primitives = None, 1 + _ROUNDING * (o.precision == "int8")
    dst = a.like(result_of("linear", LinearOptions(packed=True), src, *others))
    inputs = [read, *others, widths]
    moving = [at for at in (0, 3, 4) if inputs[at]]
    o = o._replace(activation=o.activation and activation_of(o.activation))
    costly = {"products": inputs[1].size // SPEEDS[o.precision], "primitives": primitives}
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
