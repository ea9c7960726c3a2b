"""Primitive descriptors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_void_p
from typing import Any

from primitive_cache.backends.onednn.binding.constants import Alg, Arg, Query, Setting
from primitive_cache.backends.onednn.binding.library import Handle, Library
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc
from primitive_cache.errors import UnsupportedError

#: An elementwise function with its two parameters, or a binary one with its operand's layout.
PostOp = tuple[Alg, float, float] | tuple[Alg, MemoryDesc] | tuple[Alg]
#: Adds what the result's memory held before.
SUM: PostOp = (Alg.binary_add,)


def post_op_operand(index: int) -> int:
    """Return the argument number for the operand of the binary post-op at `index`."""
    return Arg.ATTR_MULTIPLE_POST_OP_BASE * (index + 1) | Arg.SRC_1


def _attributes(lib: Library, post_ops: tuple[PostOp, ...], is_scaled: bool) -> Handle:
    attributes = lib.new("primitive_attr", "primitive_attr_create")
    # With the library's own scratchpad, threads that share a primitive corrupt each other.
    lib.call("primitive_attr_set_scratchpad_mode", attributes, Setting.scratchpad_mode_user)
    # Otherwise `ONEDNN_DEFAULT_FPMATH_MODE`, set for a framework, would lower our precision too.
    lib.call("primitive_attr_set_fpmath_mode", attributes, Setting.fpmath_mode_strict)
    if is_scaled:  # By one number, which is an argument of each run.
        lib.call("primitive_attr_set_scales_mask", attributes, Arg.SRC, 0)
    if post_ops:
        chain = lib.new("post_ops", "post_ops_create")
        for op in post_ops:
            if op == SUM:
                lib.call("post_ops_append_sum", chain, 1.0, 0, 0)
            else:
                lib.call("post_ops_append_" + ("eltwise" if len(op) == 3 else "binary"), chain, *op)
        lib.call("primitive_attr_set_post_ops", attributes, chain)
    return attributes


_usual_attributes = functools.lru_cache(64)(_attributes)


class PrimitiveDesc:
    """The implementation that oneDNN chose, before any code exists."""

    def __init__(
        self,
        lib: Library,
        kind: str,
        *args: Any,
        post_ops: Sequence[PostOp] = (),
        is_scaled: bool = False,
    ) -> None:
        """Call `dnnl_<kind>_primitive_desc_create` with `args` between engine and attributes."""
        self.lib = lib
        self.kind = kind
        self.post_ops = post_ops
        has_operand = any(len(op) == 2 for op in post_ops)
        make = _attributes if has_operand else _usual_attributes
        attributes = make(lib, tuple(post_ops), is_scaled)
        engine = lib.engine
        args = (args[0], engine, args[1], engine) if kind == "reorder" else (engine, *args)
        # Moving on to the next implementation reads the arguments again, a forward hint above all.
        self.args = args
        self._handle = lib.new("primitive_desc", f"{kind}_primitive_desc_create", *args, attributes)
        self._as_parameter_ = self._handle._as_parameter_
        self.implementation = self._implementation()

    def next_implementation(self) -> None:
        if self.lib.quick.dnnl_primitive_desc_next_impl(self):
            raise UnsupportedError(f"oneDNN has no further implementation of this {self.kind}")
        self.implementation = self._implementation()

    @property
    def is_reference(self) -> bool:
        """Whether this is oneDNN's plain C++ code, which can be a thousand times slower."""
        return "ref" in self.implementation

    def nbytes(self, argument: int) -> int:
        """Return an argument's size, which is 0 if the primitive does not take it."""
        pointer = self.lib.quick.dnnl_primitive_desc_query_md(self, Query.exec_arg_md, argument)
        return int(self.lib.quick.dnnl_memory_desc_get_size(c_void_p(pointer)))

    def takes(self, argument: int, layout: MemoryDesc) -> bool:
        """Whether an argument may come in this layout, or is not read."""
        quick = self.lib.quick
        wanted = c_void_p(quick.dnnl_primitive_desc_query_md(self, Query.exec_arg_md, argument))
        return bool(quick.dnnl_memory_desc_equal(wanted, layout)) or not self.nbytes(argument)

    def memory_desc(self, argument: int) -> MemoryDesc:
        pointer = self.lib.quick.dnnl_primitive_desc_query_md(self, Query.exec_arg_md, argument)
        # A copy, so that no plan keeps this object, which can be as large as the primitive.
        return MemoryDesc(
            self.lib, self.lib.new("memory_desc", "memory_desc_clone", c_void_p(pointer))
        )

    def create_primitive(self) -> Handle:
        return self.lib.new("primitive", "primitive_create", self)

    def _implementation(self) -> str:
        name = c_char_p()
        self.lib.call("primitive_desc_query", self, Query.impl_info_str, 0, byref(name))
        return (name.value or b"").decode()
