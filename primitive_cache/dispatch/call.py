"""The hit path: NumPy arrays, a plan in the cache, and nobody watching.

Every line here is paid for at each call. So keys are plain tuples, laid out as `ir.key.Key`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy import may_share_memory, ndarray

from primitive_cache.backends.onednn.binding.library import load
from primitive_cache.caching.context import current
from primitive_cache.caching.events import listeners
from primitive_cache.dispatch import gpu_call, resizing, slow_path
from primitive_cache.dispatch.arrays import Array
from primitive_cache.dispatch.rules import OPERATORS
from primitive_cache.dispatch.weights import Weights


def run(name: str, options: tuple[Any, ...], operands: Sequence[Array], out: Array = None) -> Array:
    """Run an operator of `rules.OPERATORS`."""
    if not listeners and type(operands[0]) is ndarray:
        forms: tuple[Any, ...] = ()
        for array in operands:
            if type(array) is ndarray and array.flags.aligned:
                forms += ((array.shape, array.strides, array.dtype),)
            elif array is None:
                forms += (None,)
            else:
                break
        else:
            if out is None or _is_direct(out, name, operands):
                target = None if out is None else (out.shape, out.strides, out.dtype)
                key = name, options, load().team_size(), forms, target
                store = current()
                try:
                    plan = store.find(key)
                except TypeError:  # A list among the options cannot be hashed.
                    pass
                else:
                    if plan := plan or resizing.create(store, key):
                        return plan(operands, out)
    elif not listeners and (plan := gpu_call.find(name, options, operands, out)):
        return plan(operands, out)
    return slow_path.run(name, options, operands, out)


def run_layer(w: Weights, input: Array, residual: Array = None, out: Array = None) -> Array:
    """Run the layer that owns `w`."""
    if (
        type(input) is ndarray
        and w.on_cpu
        and not listeners
        and input.flags.aligned
        and (residual is None or (type(residual) is ndarray and residual.flags.aligned))
        and (out is None or _is_direct(out, w.operator, (input, w.weight, w.bias, residual)))
    ):
        forms = (
            (input.shape, input.strides, input.dtype),
            w.weight_form,
            w.bias_form,
            None if residual is None else (residual.shape, residual.strides, residual.dtype),
        )
        target = None if out is None else (out.shape, out.strides, out.dtype)
        key, store = (w.operator, w.options, load().team_size(), forms, target), current()
        plan = store.find(key) or resizing.create(store, key)
        if plan is not None:
            packing = plan.packing
            weight = (
                w.weight
                if packing is None
                else (w.packed.get(packing.name) or w.for_call(packing)).array
            )
            return plan((input, weight, w.bias, residual), out)
    operands = input, w.weight, w.bias, residual
    if not listeners and (plan := gpu_call.find(w.operator, w.options, operands, out)):
        weight = w.weight if plan.packing is None else w.for_call(plan.packing).array
        return plan((input, weight, w.bias, residual), out)
    return slow_path.run(w.operator, w.options, operands, out, w)


def _is_direct(out: Array, name: str, operands: Sequence[Array]) -> bool:
    """Whether a kernel may write straight to `out`."""
    if type(out) is not ndarray or not out.flags.behaved:
        return False
    for array in operands:
        if array is out:
            if not OPERATORS[name].in_place:
                return False
        elif array is not None and may_share_memory(array, out):
            return False
    return True
