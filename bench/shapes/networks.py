"""The built-in networks. Each makes the lookups that PyTorch makes for it on oneDNN."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from primitive_cache.bench.numbers import Shape
from primitive_cache.bench.shapes import primitives as p
from primitive_cache.bench.shapes.primitives import BLOCKED, Primitive, Window

_LENGTHS = "tokens", "context", "samples"
_BLOCKS = 64, 64, 128, 128, 256, 256, 512, 512
_SHORTEST_SIGNAL = 400  # The speech model's convolutions need this many samples.


class Network(NamedTuple):
    about: str
    #: Each size that it takes, from the outermost, with its value where no column gives it.
    roles: Mapping[str, int]
    #: The roles that columns of unknown meaning take, the most important first.
    positional: tuple[str, ...]
    #: Yields the arguments of `forward` for each pass that a request needs.
    passes: Callable[..., Iterable[Shape]]
    forward: Callable[..., Iterable[Primitive]]
    #: Yields the lookups that bring weights into oneDNN's layouts, before the first request.
    conversion: Callable[[], Iterable[Primitive]] = tuple

    def role_for(self, role: str) -> str:
        """Return its own name for a role, or "" if it has no use for it."""
        if role in _LENGTHS:
            return next((own for own in _LENGTHS if own in self.roles), "")
        return role * (role in self.roles)

    def takes(self, given: Collection[str]) -> bool:
        own = set(map(self.role_for, given))
        return "" not in own and len(own) == len(given)


def _square(kernel: int, stride: int) -> Window:
    return Window((kernel, kernel), (stride, stride), (kernel // 2, kernel // 2))


def _normalized(maps: Shape, outputs: int, window: Window) -> Iterator[Primitive]:
    yield p.convolution(maps, outputs, window)
    yield p.reorder((outputs, maps[1], *window.kernel), "Acdb16a", "ABcd8b8a")
    yield p.batch_norm(window.over(maps, outputs))


def _resnet(*maps: int) -> Iterator[Primitive]:
    yield p.reorder(maps)
    yield from _normalized(maps, 64, _square(7, 2))
    maps = _square(7, 2).over(maps, 64)
    yield p.activation(maps, "relu", BLOCKED)
    yield p.pooling(maps, "max", _square(3, 2))
    maps = _square(3, 2).over(maps, 64)
    for width in _BLOCKS:
        stride = width // maps[1]
        result = _square(3, stride).over(maps, width)
        yield from _normalized(maps, width, _square(3, stride))
        yield p.activation(result, "relu", BLOCKED)
        yield from _normalized(result, width, _square(3, 1))
        if stride > 1:
            yield from _normalized(maps, width, _square(1, stride))
        yield p.addition(result)
        yield p.activation(maps := result, "relu", BLOCKED)
    yield p.pooling(maps, "avg_exclude_padding", Window(maps[2:], maps[2:]))
    yield p.reorder(maps, BLOCKED)


def _converted_resnet() -> Iterator[Primitive]:
    filters = [(64, 3, 7, 7)]
    for inputs, width in itertools.pairwise((64, *_BLOCKS)):
        filters += [(width, inputs, 1, 1)] * (width > inputs)
        filters += (width, inputs, 3, 3), (width, width, 3, 3)
    for weight in filters:
        vector = p.reorder(weight[:1])  # The bias, and then the four of a batch normalization.
        yield from (vector, p.reorder(weight), p.reorder(weight, "", "Acdb16a"), *[vector] * 4)


def _images(batch: int, channels: int, depth: int, height: int, width: int) -> list[Shape]:
    """The slices of a volume are a batch, and one side alone is that of a square."""
    return [(batch * depth, channels, height or width or 224, width or height or 224)]


def _encoder(batch: int, length: int, layers: int = 6) -> list[Primitive]:
    return layers * [
        *p.linear(batch, length, 384, 384) * 4,
        *p.linear(batch, length, 384, 1536),
        p.activation((batch, length, 1536), "gelu_erf"),
        *p.linear(batch, length, 1536, 384),
    ]


def _wav2vec2(batch: int, samples: int) -> Iterator[Primitive]:
    maps: Shape = batch, 1, 1, max(samples, _SHORTEST_SIGNAL)
    for kernel, stride in ((10, 5), *[(3, 2)] * 4, (2, 2), (2, 2)):
        yield p.convolution(maps, 256, window := Window((1, kernel), (1, stride)))
        if maps[1] > 1:
            yield p.reorder(maps, "", BLOCKED)
        yield p.reorder((256, maps[1], 1, kernel), "", "ABcd8b8a" if maps[1] > 1 else "Acdb8a")
        yield p.reorder(maps := window.over(maps, 256), BLOCKED)
        yield p.activation((batch, 256, maps[3]), "gelu_erf")
    yield from p.linear(batch, frames := maps[3], 256, 384)
    yield p.convolution((batch, 384, 1, frames), 384, Window((1, 128), (1, 1), (0, 64)), groups=16)
    yield p.reorder((batch, 384, 1, frames + 1))
    yield from _encoder(batch, frames, layers=2)


def _gpt2(batch: int, new: int, length: int) -> list[Primitive]:
    layer = [*p.linear(batch, new, 256, 768), *p.softmax((batch, 4, new, length))]
    for inputs, outputs in ((256, 256), (256, 1024), (1024, 256)):
        layer += p.linear(batch, new, inputs, outputs)
    return 2 * layer + p.linear(batch, 1, 256, 8192)


def _generation(batch: int, context: int, generated: int) -> list[Shape]:
    steps = ((batch, 1, length) for length in range(context + 1, context + generated))
    return [(batch, context, context), *steps]


NETWORKS = {
    "image": Network(
        "ResNet-18",
        {"batch": 1, "channels": 3, "depth": 1, "height": 0, "width": 0},
        ("height", "width", "batch", "channels", "depth"),
        _images,
        _resnet,
        _converted_resnet,
    ),
    "text": Network(
        "the text encoder MiniLM-L6",
        {"batch": 1, "tokens": 128},
        ("tokens", "batch"),
        lambda batch, tokens: [(batch, tokens)],
        _encoder,
    ),
    "speech": Network(
        "a narrowed wav2vec2 with two layers",
        {"batch": 1, "samples": 16_000},
        ("samples", "batch"),
        lambda batch, samples: [(batch, samples)],
        _wav2vec2,
    ),
    "decoder": Network(
        "a narrowed GPT-2 with two layers, token by token",
        {"batch": 1, "context": 128, "generated": 32},
        ("context", "generated", "batch"),
        _generation,
        _gpt2,
    ),
}
