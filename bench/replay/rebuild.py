"""Create again the oneDNN primitive that a log line describes."""

from __future__ import annotations

import re
from collections.abc import Callable
from ctypes import c_float, c_void_p
from math import prod

from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.binding.constants import Alg, Arg, DataType, Norm, Prop
from primitive_cache.backends.onednn.binding.memory_desc import MemoryDesc, format_tags
from primitive_cache.backends.onednn.binding.primitive_desc import PostOp, PrimitiveDesc
from primitive_cache.backends.onednn.lowering import quirks
from primitive_cache.backends.onednn.lowering.convolution import geometry
from primitive_cache.backends.onednn.lowering.quirks import Chooser
from primitive_cache.backends.onednn.plan import Buffer, OneDnnPlan
from primitive_cache.backends.onednn.program import Program
from primitive_cache.bench.streams.log_line import LogLine, Memory, Sliding, fields
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.tensors import OUTPUT, SCRATCH, Dims, Tensor

_INPUTS = (
    *(Arg.SRC, Arg.SRC_1, Arg.WEIGHTS, Arg.BIAS, Arg.DIFF_DST),
    *(Arg.MEAN, Arg.VARIANCE, Arg.SCALE, Arg.SHIFT),
)
_OUTPUTS = Arg.DST, Arg.DIFF_SRC, Arg.DIFF_WEIGHTS, Arg.DIFF_BIAS, Arg.WORKSPACE
_STATISTICS = Arg.MEAN, Arg.VARIANCE
_FLAGS = {
    "G": Norm.use_global_stats,
    "C": Norm.use_scale,
    "H": Norm.use_shift,
    "R": Norm.fuse_norm_relu,
}


class _Line:
    """A log line's parts, as oneDNN's objects."""

    def __init__(self, logged: LogLine) -> None:
        self.lib = library.load()
        self.logged = logged
        self.memories = logged.memories()
        self.options = logged.options()
        self.is_forward = not logged.propagation.startswith("backward")
        if logged.engine != "cpu" or not self.memories:
            raise UnsupportedError("it is not for the CPU, or its layouts are in a 0.x dialect")

    @property
    def prop(self) -> Prop:
        return Prop[self.logged.propagation]

    @property
    def algorithm(self) -> Alg:
        return Alg[self.options["alg"]]

    @property
    def shape(self) -> Dims:
        if shapes := self.logged.shapes():
            return shapes[0]
        given = fields(self.logged.shape)
        spatial = ("id", "ih", "iw")[
            5 - len({c for c in self.memories[0].tag.lower() if c.isalpha()}) :
        ]
        return given["mb"], given["ic"], *(given.get(axis, given.get("ih", 1)) for axis in spatial)

    def layout(self, which: int | str, shape: Dims, free: bool = False) -> MemoryDesc | None:
        """With `free`, a layout that suited the recorded CPU gives way to this one's choice."""
        named = (m for m in self.memories if m.role.removeprefix("diff_") == which)
        memory: Memory | None = (
            self.memories[which] if isinstance(which, int) else next(named, None)
        )
        if memory is None:
            return None
        if prod(shape) * 4 > OneDnn.max_bytes:
            raise UnsupportedError("it is larger than 2 GiB")
        if free and (memory.is_free or not memory.tag.isalpha()):
            return MemoryDesc.tagged(self.lib, shape, DataType[memory.dtype])
        if re.search(r":\d+x|f[1-9]", memory.rest):
            raise UnsupportedError("it has gaps or extra data in its layout")
        return MemoryDesc.tagged(
            self.lib, shape, DataType[memory.dtype], format_tags(self.lib)[memory.tag]
        )

    def choose(self, kind: str, *args: object) -> Chooser:
        post_ops: list[PostOp] = []
        for name, value in self.logged.settings().items():
            if name == "attr-post-ops":
                for algorithm, *numbers in (op.split(":") for op in value.split("+")):
                    if not algorithm.startswith("eltwise"):
                        raise UnsupportedError(f"it has the post-op {algorithm}")
                    post_ops.append((Alg[algorithm], *map(float, (*numbers, "0", "0")[:2])))  # type: ignore[arg-type]
            elif name != "attr-scratchpad":
                raise UnsupportedError(f"it has the attribute {name}")
        return lambda: quirks.without_leaks(PrimitiveDesc(self.lib, kind, *args, post_ops=post_ops))

    def product(self, shapes: tuple[Dims, Dims, Dims, Dims], *rest: object) -> Chooser:
        """Choose a convolution or inner product, forward or backward."""
        kind, propagation = self.logged.kind, self.logged.propagation
        src, weight, bias, dst = (
            self.layout(role, shape, free=True)
            for role, shape in zip(("src", "wei", "bia", "dst"), shapes, strict=True)
        )
        direct = [Alg[f"{kind}_direct"]] if rest else []
        if self.is_forward:
            return self.choose(f"{kind}_forward", self.prop, *direct, src, weight, bias, dst, *rest)
        layouts = (src, weight, dst) if propagation == "backward_data" else (src, weight, bias, dst)
        return self.choose(f"{kind}_{propagation}", *direct, *layouts, *rest, None)


def _convolution(line: _Line) -> Chooser:
    s = Sliding.parse(line.logged.shape, transposed=line.logged.kind == "deconvolution")
    weight = (s.groups, s.weight[0] // s.groups, *s.weight[1:]) if s.groups > 1 else s.weight
    return line.product((s.src, weight, s.dst[1:2], s.dst), *geometry(s.window))


def _inner_product(line: _Line) -> Chooser:
    src, outputs = line.shape, fields(line.logged.shape)["oc"]
    return line.product((src, (outputs, *src[1:]), (outputs,), (src[0], outputs)))


def _matmul(line: _Line) -> Chooser:
    left, right = line.logged.shapes()[:2]
    dst = (*map(max, left[:-2], right[:-2]), left[-2], right[-1])
    shapes = {"src": left, "wei": right, "bia": (1,) * (len(dst) - 1) + dst[-1:], "dst": dst}
    return line.choose("matmul", *(line.layout(role, s, free=True) for role, s in shapes.items()))


def _pooling(line: _Line) -> Chooser:
    s = Sliding.parse(line.logged.shape)
    stride, *rest = geometry(s.window)
    layouts = line.layout("src", s.src), line.layout("dst", s.dst)
    return line.choose(
        "pooling_forward", line.prop, line.algorithm, *layouts, stride, s.window.kernel, *rest
    )


def _sum(line: _Line) -> Chooser:
    *sources, dst = (line.layout(index, line.shape) for index in range(len(line.memories)))
    count = len(sources)
    pointers = (c_void_p * count)(*(source._as_parameter_ for source in sources if source))
    pointers.owners = sources  # type: ignore[attr-defined]
    return line.choose("sum", dst, count, (c_float * count)(*[1.0] * count), pointers)


def _binary(line: _Line) -> Chooser:
    left, right = line.logged.shapes()[:2]
    shapes = left, right, tuple(map(max, left, right))
    return line.choose("binary", line.algorithm, *map(line.layout, range(3), shapes))


def _same_shape(line: _Line) -> tuple[MemoryDesc | None, MemoryDesc | None]:
    src = line.layout(0, line.shape)
    return src, line.layout("dst", line.shape) or src


def _normalization(line: _Line) -> Chooser:
    flags = sum(_FLAGS[letter] for letter in line.options.get("flags", "").replace("S", "CH"))
    statistics = [None] if line.logged.kind == "layer_normalization" else []
    return line.choose(
        f"{line.logged.kind}_forward", line.prop, *_same_shape(line), *statistics, 1e-5, flags
    )


def _eltwise(line: _Line) -> Chooser:
    numbers = float(line.options["alpha"]), float(line.options["beta"])
    return line.choose("eltwise_forward", line.prop, line.algorithm, *_same_shape(line), *numbers)


def _softmax(line: _Line) -> Chooser:
    axis = int(line.options["axis"]) % len(line.shape)
    return line.choose("softmax_forward", line.prop, line.algorithm, *_same_shape(line), axis)


_KINDS: dict[str, Callable[[_Line], Chooser]] = {
    "convolution": _convolution,
    "deconvolution": _convolution,
    "inner_product": _inner_product,
    "matmul": _matmul,
    "pooling": _pooling,
    "sum": _sum,
    "binary": _binary,
    "batch_normalization": _normalization,
    "layer_normalization": _normalization,
    "eltwise": _eltwise,
    "softmax": _softmax,
    "reorder": lambda line: line.choose("reorder", *_same_shape(line)),
}


def decode(logged: LogLine) -> Callable[[], tuple[OneDnnPlan, int]]:
    """Read a line, and return what creates its plan. Both raise `UnsupportedError`.

    With the plan come the bytes that its one input and its output must each have. Every input
    reads the same memory.
    """
    try:
        line = _Line(logged)
        choose = _KINDS[logged.kind](line)
    except (LookupError, ValueError, ArithmeticError, AttributeError) as error:
        raise UnsupportedError(f"replay does not know {error}") from None
    sources = range(Arg.MULTIPLE_SRC, Arg.MULTIPLE_SRC + len(line.memories) - 1)
    numbers = (*_INPUTS, *_OUTPUTS, *(sources if logged.kind == "sum" else ()))
    scratch = _OUTPUTS[3:] + (() if "G" in line.options.get("flags", "") else _STATISTICS)

    def create() -> tuple[OneDnnPlan, int]:
        desc, program = choose(), Program(line.lib)
        buffers, largest = {}, 0
        for number in numbers:
            if nbytes := desc.nbytes(number):
                largest = max(largest, nbytes)
                slot = SCRATCH if number in scratch else OUTPUT if number in _OUTPUTS else 0
                offset = program.reserve(nbytes) if slot == SCRATCH else 0
                buffers[number] = Buffer(desc.memory_desc(number), slot, offset)
        program.add_as_it_is(desc, buffers)
        return program.finish(Tensor((0,), (1,), "float32")), largest

    return create
