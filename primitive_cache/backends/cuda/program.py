"""Collect kernel launches and GEMMs."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from primitive_cache.backends.assembly import Assembly
from primitive_cache.backends.cuda.steps import Gemm, Launch
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.activations import Activation
from primitive_cache.ir.tensors import Dims, Tensor, coalesce, dense_strides

BLOCK = 256
TILED_BLOCK = 128  # Of the kernels on tensor cores.
_TILE = 32
_INT_MAX = 2**31 - 1
# Threads past the end of the work still compute an index, which must not wrap.
_NARROW_SPAN = _INT_MAX - (1 << 20)

NO_ACTIVATION = Activation("none")


def float_word(value: float) -> int:
    """Return the bits of a float32. One that is too large becomes infinite."""
    finite = abs(value) <= 3.4028235e38
    return int(struct.unpack("<i", struct.pack("<f", value if finite else value * float("inf")))[0])


def packets(width: int, *tensors: Tensor) -> int:
    """Return how many threads share `width` neighbouring elements, in a launch on `tensors`."""
    return -(-width * min(tensor.itemsize for tensor in tensors) // 16)


class Program(Assembly):
    """A plan under construction."""

    def __init__(self, has_tiles: bool = False) -> None:
        super().__init__()
        #: Whether the device can run `tiles.cuh`.
        self.has_tiles = has_tiles
        self.steps: list[Launch | Gemm] = []
        #: The weights that a layer must supply, and the order of their axes in memory.
        self.packing: tuple[Tensor, Dims] | None = None

    def launch(
        self,
        kernel: str,
        threads: int,
        tensors: Sequence[Tensor | None],
        words: Sequence[int],
        block: int = BLOCK,
        **defines: object,
    ) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        blocks = -(-threads // block)
        if blocks > _INT_MAX:
            raise UnsupportedError("this needs more thread blocks than CUDA can launch")
        common = {
            "HALVES": sum(1 << i for i, t in enumerate(tensors) if t and t.dtype == "float16"),
            "WIDE": int(max(tensor.span for tensor in present) > _NARROW_SPAN),
            "WORDS": len(tensors) + len(words),
            "BLOCK": block,
        }
        settings = tuple((common | defines).items())
        self.steps.append(Launch(kernel, settings, blocks, block, tuple(tensors), tuple(words)))

    def map(
        self, formula: str, dst: Tensor, *operands: Tensor, alpha: float = 0, beta: float = 0
    ) -> None:
        """Add `dst = formula`, in which `x[i]` is an element of an operand. Operands broadcast."""
        tensors = coalesce(dst, *(operand.broadcast(dst.shape) for operand in operands))
        if tensors[0].strides[-1] != 1:
            tensors = [tensor.insert(tensor.ndim) for tensor in tensors]
        dst = tensors[0]
        total = dst.size // dst.shape[-1] * packets(dst.shape[-1], *tensors)
        strides = [stride for tensor in tensors for stride in tensor.strides]
        self.launch(
            "map",
            total,
            tensors,
            (float_word(alpha), float_word(beta), total, *dst.shape, *strides),
            INPUTS=len(operands),
            RANK=dst.ndim,
            STEPS=", ".join(str(min(tensor.strides[-1], 2)) for tensor in tensors[1:]),
            FORMULA=formula,
        )

    def activate(self, function: Activation | None, dst: Tensor, *addends: Tensor) -> None:
        """Add `dst = function(sum of addends)`."""
        name, alpha, beta = function or NO_ACTIVATION
        total = " + ".join(f"x[{index}]" for index in range(len(addends)))
        self.map(f"act_{name}({total}, alpha, beta)", dst, *addends, alpha=alpha, beta=beta)

    def normalize(
        self,
        formula: str,
        dst: Tensor,
        operands: Sequence[Tensor],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
    ) -> None:
        """Add `dst = formula * weight + bias`. In the formula, `alpha` is `eps`."""
        for sign, vector in (("*", weight), ("+", bias)):
            if vector is not None:
                formula += f" {sign} x[{len(operands)}]"
                operands = *operands, vector
        self.map(formula, dst, *operands, alpha=eps)

    def copy(self, src: Tensor, dst: Tensor) -> None:
        to, source = (t.insert(0, 3 - t.ndim) if t.ndim < 3 else t for t in coalesce(dst, src))
        if (
            to.ndim == 3
            and min(to.shape[1:]) >= _TILE // 4
            and to.is_dense()
            and source.is_dense((0, 2, 1))
        ):
            batch, rows, columns = to.shape
            tiles = batch * -(-rows // _TILE) * -(-columns // _TILE)
            self.launch("transpose", tiles * BLOCK, (to, source), (rows, columns))
        else:
            self.map("x[0]", dst, src)

    def partial(self, shape: Dims, order: Dims | None = None) -> Tensor:
        """Return scratch memory for partial results, which are float32 beside any dtype."""
        return self.temporary(Tensor(shape, dense_strides(shape), "float32"), order)

    def gemm(self, dst: Tensor, left: Tensor, right: Tensor) -> None:
        tensors = [tensor.insert(0, 3 - tensor.ndim) for tensor in (dst, left, right)]
        if max(max(*t.shape, *t.strides[1:]) for t in tensors) > _INT_MAX:
            raise UnsupportedError("cuBLAS takes matrices with fewer than 2^31 rows and columns")
        self.steps.append(Gemm(*tensors))

    def weights(self, weight: Tensor, order: Dims, packed: bool) -> Tensor:
        """Return `weight` dense in `order`. A layer keeps such a copy, and a function makes one."""
        if not packed or weight.is_dense(order):
            return self.source(weight, order)
        self.packing = weight, order
        return weight.like(weight.shape, order)
