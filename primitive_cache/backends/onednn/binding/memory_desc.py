"""Memory descriptors."""

from __future__ import annotations

import functools
from ctypes import POINTER, byref, c_int, c_int64

from primitive_cache.backends.onednn.binding.constants import DataType, Query, Setting
from primitive_cache.backends.onednn.binding.library import Handle, Library
from primitive_cache.ir.dtypes import DTYPES
from primitive_cache.ir.tensors import Dims, Tensor

_TAG_NUMBERS = range(2, 2048)


@functools.cache
def format_tags(lib: Library) -> dict[str, int]:
    """Return each tag's number by its name, such as "aBcd16b". The numbers differ by version."""
    return {lib.quick.dnnl_fmt_tag2str(number).decode(): number for number in _TAG_NUMBERS}


def data_type_of(dtype: str) -> DataType:
    return DataType[DTYPES[dtype].short_name]


class MemoryDesc:
    """A shape, a data type and a layout."""

    __slots__ = ("_as_parameter_", "_handle", "_lib", "_name", "shape")

    def __init__(self, lib: Library, handle: Handle, shape: Dims = ()) -> None:
        #: Empty for one that oneDNN made.
        self.shape = shape
        self._lib = lib
        self._handle = handle
        self._name = ""
        self._as_parameter_ = handle._as_parameter_

    @classmethod
    def strided(cls, lib: Library, tensor: Tensor) -> MemoryDesc:
        return _strided(lib, *tensor[:3])

    @classmethod
    def tagged(
        cls, lib: Library, shape: Dims, data_type: int, tag: int = Setting.format_tag_any
    ) -> MemoryDesc:
        """Return a layout by its format tag. The default lets a primitive choose."""
        args = len(shape), shape, data_type, tag
        return cls(lib, lib.new("memory_desc", "memory_desc_create_with_tag", *args), shape)

    @property
    def nbytes(self) -> int:
        return int(self._lib.quick.dnnl_memory_desc_get_size(self))

    @property
    def name(self) -> str:
        """A text that is equal for equal layouts of one dtype, whatever their axes of size 1."""
        self._name = self._name or self._described()
        return self._name

    def _described(self) -> str:
        ndim, blocks = self._number(Query.ndims_s32), self._number(Query.inner_nblks_s32)
        sizes, strides = (
            self._numbers(query, ndim) for query in (Query.padded_dims, Query.strides)
        )
        axes = [axis for axis in zip(sizes, strides, strict=True) if axis[0] > 1]
        inner = [self._numbers(query, blocks) for query in (Query.inner_blks, Query.inner_idxs)]
        return repr((axes, inner, self.nbytes))

    def transposed(self) -> MemoryDesc:
        """Return the same memory of a matrix, with its axes swapped."""
        swap = (c_int * 2)(1, 0)
        return MemoryDesc(
            self._lib, self._lib.new("memory_desc", "memory_desc_permute_axes", self, swap)
        )

    def _number(self, query: Query) -> int:
        result = c_int()
        self._lib.call("memory_desc_query", self, query, byref(result))
        return result.value

    def _numbers(self, query: Query, count: int) -> list[int]:
        result = POINTER(c_int64)()
        self._lib.call("memory_desc_query", self, query, byref(result))
        return result[:count]


@functools.lru_cache(256)  # The steps of a graph's plan ask for the same few again and again.
def _strided(lib: Library, shape: Dims, strides: Dims, dtype: str) -> MemoryDesc:
    args = len(shape), shape, data_type_of(dtype), strides
    return MemoryDesc(lib, lib.new("memory_desc", "memory_desc_create_with_strides", *args), shape)
