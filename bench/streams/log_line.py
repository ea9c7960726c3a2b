"""What an `ONEDNN_VERBOSE` line says about its primitive."""

from __future__ import annotations

import re
from typing import NamedTuple

from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.tensors import Dims
from primitive_cache.ir.windows import Window

#: What stands before `_verbose`, from the newest versions to the oldest.
MARKERS = "onednn", "dnnl", "mkldnn"
# src:f32:a:blocked:acdb::f0, or before 3.6 src_f32:a:blocked:acdb:f0
_MEMORY = re.compile(r"(\w+?)[_:]([a-z]+\d*(?:_e\dm\d)?):(\w*):(\w+):(\w*)(\S*)")
_FIELD = re.compile(r"([a-z]+?)(-?\d{1,12})")
_SHAPE = re.compile(r"\d{1,12}(x\d{1,12})*")
_QUOTED = re.compile("'([^']*)'")
_OLD_ATTRIBUTES = {"scratchpad_mode": "attr-scratchpad", "post_ops": "attr-post-ops"}


class Memory(NamedTuple):
    role: str
    dtype: str
    #: Whether the program left the layout to oneDNN.
    is_free: bool
    tag: str
    rest: str


class LogLine(NamedTuple):
    engine: str
    kind: str
    implementation: str
    propagation: str
    memory: str
    attributes: str
    auxiliary: str
    shape: str

    @classmethod
    def parse(cls, identity: str) -> LogLine | None:
        fields = identity.split(",")
        if len(fields) == 6:  # 0.x has no engine,
            fields.insert(0, "cpu")
        if len(fields) == 7:  # and up to 1.0 there are no attributes.
            fields.insert(5, "")
        return cls(*fields) if len(fields) == 8 and fields[0][:3] in ("cpu", "gpu") else None

    def memories(self) -> list[Memory]:
        found = (_MEMORY.fullmatch(text) for text in self.memory.split())
        return [Memory(m[1], m[2], "a" in m[3], m[5], m[6]) for m in found if m and m[2] != "undef"]

    def options(self) -> dict[str, str]:
        return {
            name: value
            for name, _, value in (text.partition(":") for text in self.auxiliary.split())
        }

    def settings(self) -> dict[str, str]:
        """Return the attributes under today's names. 1.x writes `post_ops:'a;b;';` for `a+b`."""
        text = _QUOTED.sub(lambda found: found[1].strip(";").replace(";", "+"), self.attributes)
        pairs = (item.partition(":") for item in text.replace(";", " ").split())
        return {_OLD_ATTRIBUTES.get(name, name): value for name, _, value in pairs}

    def require_sizes(self) -> None:
        if "*" in self.shape:
            raise UnsupportedError("it has a run-time size, whose value the log does not show")

    def shapes(self) -> list[Dims]:
        """Return the shapes in a description such as `3x4:4x5`, or none for one with names."""
        parts = self.shape.partition(" ")[0].split(":")
        if not all(map(_SHAPE.fullmatch, parts)):
            return []
        return [tuple(map(int, part.split("x"))) for part in parts]


def fields(text: str) -> dict[str, int]:
    """Read a description with names, such as `mb1_ic3oc64_ih224oh112kh7`."""
    return {name: int(value) for name, value in _FIELD.findall(text.partition('n"')[0])}


class Sliding(NamedTuple):
    """A convolution or pooling, as logs and benchdnn write it."""

    src: Dims
    dst: Dims
    groups: int
    window: Window

    @classmethod
    def parse(cls, text: str, transposed: bool = False) -> Sliding:
        """Fill in what benchdnn leaves out: an axis copies its neighbour, and sizes follow."""
        given = fields(text)
        named = [axis for axis in "dhw" if f"i{axis}" in given]
        axes = []
        for axis in "dhw"["dhw".index(named[0]) :]:
            axis = axis if axis in named else named[0]
            size, kernel = given[f"i{axis}"], given.get(f"k{axis}", 1)
            stride, dilation = given.get(f"s{axis}", 1), given.get(f"d{axis}", 0) + 1
            reach = (kernel - 1) * dilation + 1
            count = (
                given.get(f"o{axis}") or (size + 2 * given.get(f"p{axis}", 0) - reach) // stride + 1
            )
            wide, narrow = (count, size) if transposed else (size, count)
            total = (narrow - 1) * stride + reach - wide
            before = given.get(f"p{axis}", total // 2)
            axes.append((size, count, kernel, stride, dilation, before, max(total - before, 0)))
        sizes, counts, *window = zip(*axes, strict=True)
        batch, channels = given.get("mb", 2), given["ic"]
        dst = (batch, given.get("oc", channels), *counts)
        return cls((batch, channels, *sizes), dst, given.get("g", 1), Window(*window))

    @property
    def weight(self) -> Dims:
        return self.dst[1], self.src[1] // self.groups, *self.window.kernel
