"""Memory layouts and primitive descriptors."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_void_p
from typing import Any

from primitive_cache.backends.onednn.constants import DATA_TYPES, Alg, Arg, Query, Setting
from primitive_cache.backends.onednn.library import Handle, Library
from primitive_cache.descriptors import UnsupportedError
from primitive_cache.tensors import Dims, Tensor

# Before 3.4 these keep every kernel that they generate in one global set, which never shrinks.
_LEAKING = ("brgconv", "brg_conv", "brg_fwd")


class Layout:
    """A memory descriptor."""

    __slots__ = ("_as_parameter_", "_handle", "_lib")

    def __init__(self, lib: Library, handle: Handle) -> None:
        self._lib = lib
        self._handle = handle
        self._as_parameter_ = handle._as_parameter_

    @classmethod
    def strided(cls, lib: Library, tensor: Tensor) -> Layout:
        args = tensor.ndim, tensor.shape, DATA_TYPES[tensor.dtype], tensor.strides
        return cls(lib, lib.new("memory_desc", "memory_desc_create_with_strides", *args))

    @classmethod
    def tagged(
        cls, lib: Library, shape: Dims, data_type: int, tag: int = Setting.format_tag_any
    ) -> Layout:
        """Return a layout by its format tag. The default lets a primitive choose."""
        args = len(shape), shape, data_type, tag
        return cls(lib, lib.new("memory_desc", "memory_desc_create_with_tag", *args))

    @property
    def nbytes(self) -> int:
        return int(self._lib.quick.dnnl_memory_desc_get_size(self))

    @property
    def name(self) -> str:
        """A text that is equal for equal layouts of one dtype."""
        ndim, blocks = self._number(Query.ndims_s32), self._number(Query.inner_nblks_s32)
        axes = [self._numbers(query, ndim) for query in (Query.padded_dims, Query.strides)]
        inner = [self._numbers(query, blocks) for query in (Query.inner_blks, Query.inner_idxs)]
        return repr((axes, inner, self.nbytes))

    def equals(self, other: Layout) -> bool:
        return bool(self._lib.quick.dnnl_memory_desc_equal(self, other))

    def _number(self, query: Query) -> int:
        result = c_int()
        self._lib.call("memory_desc_query", self, query, byref(result))
        return result.value

    def _numbers(self, query: Query, count: int) -> list[int]:
        result = POINTER(c_int64)()
        self._lib.call("memory_desc_query", self, query, byref(result))
        return result[:count]


#: An elementwise function with its two parameters, or a binary one with its operand's layout.
PostOp = tuple[Alg, float, float] | tuple[Alg, Layout]


def post_op_operand(index: int) -> int:
    """Return the argument number for the operand of the binary post-op at `index`."""
    return Arg.ATTR_MULTIPLE_POST_OP_BASE * (index + 1) | Arg.SRC_1


class Choice:
    """A primitive descriptor: the implementation that oneDNN chose, before any code exists."""

    def __init__(
        self, lib: Library, kind: str, *args: Any, post_ops: Sequence[PostOp] = ()
    ) -> None:
        """Call `dnnl_<kind>_primitive_desc_create` with `args` between engine and attributes."""
        self._lib = lib
        self.kind = kind
        attributes = lib.new("primitive_attr", "primitive_attr_create")
        # With the library's own scratchpad, threads that share a primitive corrupt each other.
        lib.call("primitive_attr_set_scratchpad_mode", attributes, Setting.scratchpad_mode_user)
        if post_ops:
            chain = lib.new("post_ops", "post_ops_create")
            for op in post_ops:
                lib.call("post_ops_append_" + ("eltwise" if len(op) == 3 else "binary"), chain, *op)
            lib.call("primitive_attr_set_post_ops", attributes, chain)
        engine = lib.engine
        args = (args[0], engine, args[1], engine) if kind == "reorder" else (engine, *args)
        # Moving on to the next implementation reads the arguments again, a forward hint above all.
        self._args = args
        self._handle = lib.new("primitive_desc", f"{kind}_primitive_desc_create", *args, attributes)
        self._as_parameter_ = self._handle._as_parameter_
        self.implementation = self._implementation()
        while lib.version < (3, 4) and self.implementation.startswith(_LEAKING):
            self.skip()

    def skip(self) -> None:
        """Move on to oneDNN's next implementation."""
        if self._lib.quick.dnnl_primitive_desc_next_impl(self):
            raise UnsupportedError(f"oneDNN has no further implementation of this {self.kind}")
        self.implementation = self._implementation()

    @property
    def is_reference(self) -> bool:
        """Whether this is oneDNN's plain C++ code, which can be a thousand times slower."""
        return "ref" in self.implementation

    def layout(self, argument: int) -> Layout:
        pointer = self._lib.quick.dnnl_primitive_desc_query_md(self, Query.exec_arg_md, argument)
        # A copy, so that no plan keeps this object, which can be as large as the primitive.
        return Layout(
            self._lib, self._lib.new("memory_desc", "memory_desc_clone", c_void_p(pointer))
        )

    def compile(self) -> Handle:
        return self._lib.new("primitive", "primitive_create", self)

    def _implementation(self) -> str:
        name = c_char_p()
        self._lib.call("primitive_desc_query", self, Query.impl_info_str, 0, byref(name))
        return (name.value or b"").decode()
