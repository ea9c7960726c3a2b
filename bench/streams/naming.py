"""Short names for primitives, such as `conv 3x3, 64 to 128, 56x56`."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from primitive_cache.bench.streams.log_line import LogLine, Sliding, fields
from primitive_cache.bench.streams.stream import family
from primitive_cache.graph.ir import OPERATOR
from primitive_cache.ir.key import Key
from primitive_cache.recordings import keys

_KINDS = {"convolution": "conv", "deconvolution": "transposed conv", "inner_product": "linear"}


def readable(name: str) -> str:
    """Return a key's own text, if it describes no primitive."""
    with suppress(LookupError, ValueError, ArithmeticError, TypeError):
        if key := keys.decode(name):
            return _of_key(key, family(name)[0])
        if logged := LogLine.parse(name):
            is_backward = logged.propagation.startswith("backward")
            return _of_line(logged) + f", {logged.propagation.replace('_', ' ')}" * is_backward
    return name


def _by(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


def _of_key(key: Key, kind: str) -> str:
    if key.operator == OPERATOR:
        return "a model's plan, " + " and ".join(_by(form[0]) for form in key.options[2:] if form)
    shapes = [operand.shape for operand in key.operands[:2] if operand]
    return f"{_KINDS.get(kind, kind)}, {' and '.join(map(_by, shapes))}"


def _of_line(logged: LogLine) -> str:
    kind = _KINDS.get(logged.kind, logged.kind.replace("_", " "))
    if "convolution" in logged.kind or logged.kind == "pooling":
        s = Sliding.parse(logged.shape, transposed=logged.kind == "deconvolution")
        # A sequence often passes as an image of height 1.
        skip = int(len(s.src) == 4 and s.src[2] == s.window.kernel[0] == 1)
        channels = f"{s.src[1]} channels" if kind == "pooling" else f"{s.src[1]} to {s.dst[1]}"
        parts = [f"{kind} {_by(s.window.kernel[skip:])}", channels, _by(s.src[2 + skip :])]
        parts += [f"stride {s.window.stride[-1]}"] * (s.window.stride[-1] > 1)
        return ", ".join(parts + [f"batch {s.src[0]}"] * (s.src[0] > 1))
    if kind == "linear":
        given = fields(logged.shape)
        return f"linear, {given['ic']} to {given['oc']}, {given['mb']} rows"
    if kind in ("eltwise", "binary"):
        kind = logged.options()["alg"].partition("_")[2]
    elif kind == "reorder" and len(memories := logged.memories()) == 2:
        kind = f"reorder {memories[0].tag} to {memories[1].tag}"
    return f"{kind}, {logged.shape.replace(':', ' and ')}"
