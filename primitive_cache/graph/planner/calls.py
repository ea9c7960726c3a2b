"""The host's own nodes, which run in the middle of a plan on views of its memory."""

from __future__ import annotations

from typing import Any

from primitive_cache.backends.onednn.addresses import array_at
from primitive_cache.errors import InputError
from primitive_cache.graph import ops
from primitive_cache.graph.planner.layouts import Value
from primitive_cache.graph.planner.walk import Walk, plans
from primitive_cache.ir.tensors import Tensor, dense_strides


@plans("call")
def _call(a: Walk, o: ops.Call, *values: Value) -> list[Value]:
    operands, results = list(map(a.plain, values)), []
    for shape, dtype, order in o.results:
        axes = operands[order].order if isinstance(order, int) else order
        if sorted(axes) != list(range(len(shape))) or dtype not in (*ops.FLOATS, *ops.INTEGERS):
            raise InputError(f"no result has the shape {shape}, the order {axes} and {dtype}")
        results.append(a.foreign(Tensor(shape, dense_strides(shape, axes), dtype)))
    shelf = a.shelve([result.slot for result in results])
    a.act(_run, shelf, len(results), on=[*results, *operands])
    return list(map(Value, results))


def _run(shelf: int, count: int, *arguments: Any) -> list[int]:
    *tensors, addresses, call = arguments
    operands = [array_at(addresses, tensor) for tensor in tensors[count:]]
    found: list[int] = call.host.call(operands, tensors[:count], shelf)
    return found


@plans("result")
def _result(a: Walk, o: ops.Result, results: list[Value]) -> Value:
    return results[o.position]
