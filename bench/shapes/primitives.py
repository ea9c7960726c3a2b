"""The primitives of PyTorch's operators, as oneDNN's log would name them."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from primitive_cache.bench.numbers import Shape

#: The median seconds to create one, by kind and implementation, in the bundled streams.
CREATION = {
    ("batch_normalization", "bnorm_jit:avx2"): 97e-6,
    ("convolution", "jit:avx2"): 167e-6,
    ("convolution", "x64:gemm:jit"): 15e-6,
    ("eltwise", "jit:avx2"): 134e-6,
    ("inner_product", "brg_matmul:avx2"): 302e-6,
    ("pooling", "jit:avx2"): 95e-6,
    ("reorder", "jit:blk"): 79e-6,
    ("reorder", "jit:uni"): 76e-6,
    ("reorder", "jit_direct_copy:uni"): 122e-6,
    ("softmax", "jit:avx2"): 173e-6,
    ("sum", "simple:any"): 8e-6,
}
# Kernel times are estimated for two cores with AVX2, on which those streams were recorded.
_PRODUCTS_PER_SECOND, _ELEMENTS_PER_SECOND, _CALL_SECONDS = 50e9, 4e9, 3e-6
BLOCKED = "aBcd8b"


class Primitive(NamedTuple):
    kind: str
    implementation: str
    #: The rest of its line.
    description: str
    kernel_seconds: float

    @property
    def identity(self) -> str:
        return f"cpu,{self.kind},{self.implementation},{self.description}"


class Window(NamedTuple):
    kernel: Shape
    stride: Shape
    padding: Shape = 0, 0

    def over(self, maps: Shape, channels: int) -> Shape:
        axes = zip(maps[2:], *self, strict=True)
        return maps[0], channels, *((n + 2 * p - k) // s + 1 for n, k, s, p in axes)

    def described(self, maps: Shape) -> str:
        axes = zip("hw", maps[2:], self.over(maps, 0)[2:], *self, strict=True)
        return "_".join(f"i{a}{n}o{a}{m}k{a}{k}s{a}{s}d{a}0p{a}{p}" for a, n, m, k, s, p in axes)


def _layouts(*given: tuple[str, str], is_free: bool = False) -> str:
    return " ".join(f"{role}:f32:{'a' * is_free}:blocked:{tag}::f0" for role, tag in given)


def _made(kind: str, how: str, layouts: str, options: str, shape: str, *work: int) -> Primitive:
    """`work` has the elements that it reads or writes, and then any products."""
    propagation = "undef" if kind in ("reorder", "sum") else "forward_inference"
    rates = _ELEMENTS_PER_SECOND, _PRODUCTS_PER_SECOND
    seconds = _CALL_SECONDS + sum(count / rate for count, rate in zip(work, rates, strict=False))
    description = f"{propagation},{layouts},attr-scratchpad:user,{options},{shape}"
    return Primitive(kind, how, description, seconds)


def _crossed(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _plain(shape: Shape) -> str:
    return "abcd"[: len(shape)]


def reorder(shape: Shape, source: str = "", target: str = "") -> Primitive:
    """Without layouts, this is the copy between PyTorch's tensors and oneDNN's."""
    tags = source or _plain(shape), target or _plain(shape)
    how = "jit:blk" if BLOCKED in tags else "jit:uni" if target else "jit_direct_copy:uni"
    layouts = _layouts(("src", tags[0]), ("dst", tags[1]))
    return _made("reorder", how, layouts, "", _crossed(shape), prod(shape))


def convolution(maps: Shape, outputs: int, window: Window, groups: int = 1) -> Primitive:
    how, tag = ("jit:avx2", BLOCKED) if groups == 1 else ("x64:gemm:jit", "abcd")
    layouts = _layouts(("src", tag), ("wei", "any"), ("bia", "a"), ("dst", tag), is_free=True)
    sizes = f"g{groups}" * (groups > 1) + f"mb{maps[0]}_ic{maps[1]}oc{outputs}"
    results = prod(window.over(maps, outputs))
    work = results, results * prod(window.kernel) * maps[1] // groups
    shape = f"{sizes}_{window.described(maps)}"
    return _made("convolution", how, layouts, "alg:convolution_direct", shape, *work)


def pooling(maps: Shape, algorithm: str, window: Window) -> Primitive:
    layouts = _layouts(("src", BLOCKED), ("dst", BLOCKED))
    shape = f"mb{maps[0]}ic{maps[1]}_{window.described(maps)}"
    return _made("pooling", "jit:avx2", layouts, f"alg:pooling_{algorithm}", shape, prod(maps))


def batch_norm(maps: Shape) -> Primitive:
    layouts, shape = _layouts(("data", BLOCKED)), "mb{}ic{}ih{}iw{}".format(*maps)
    return _made("batch_normalization", "bnorm_jit:avx2", layouts, "flags:GCH", shape, prod(maps))


def activation(shape: Shape, name: str, tag: str = "") -> Primitive:
    layouts, options = (
        _layouts(("data", tag or _plain(shape))),
        f"alg:eltwise_{name} alpha:0 beta:0",
    )
    return _made("eltwise", "jit:avx2", layouts, options, _crossed(shape), prod(shape))


def addition(maps: Shape) -> Primitive:
    layouts = _layouts(("src", BLOCKED), ("src", BLOCKED), ("dst", BLOCKED))
    return _made("sum", "simple:any", layouts, "", _crossed(maps), prod(maps))


def softmax(shape: Shape) -> list[Primitive]:
    layouts = _layouts(("src", _plain(shape)), ("dst", _plain(shape)))
    options = f"alg:softmax_accurate axis:{len(shape) - 1}"
    own = _made("softmax", "jit:avx2", layouts, options, _crossed(shape), prod(shape))
    return [reorder(shape), own, reorder(shape)]


def linear(batch: int, length: int, inputs: int, outputs: int) -> list[Primitive]:
    layouts = _layouts(("src", "ab"), ("wei", "ab"), ("bia", "a"), ("dst", "ab"), is_free=True)
    shape, weights = f"mb{batch * length}ic{inputs}oc{outputs}", inputs * outputs
    work = weights, weights * batch * length
    own = _made("inner_product", "brg_matmul:avx2", layouts, "", shape, *work)
    return [reorder((batch, length, inputs)), own, reorder((batch, length, outputs))]
