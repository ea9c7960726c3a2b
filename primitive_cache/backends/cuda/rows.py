"""Reductions, softmax and normalizations, along the rows of a matrix.

No thread adds more than a few dozen values in turn. All else is added as a tree, so the error does
not grow with the length, and a long row keeps many blocks busy.
"""

from __future__ import annotations

from collections.abc import Sequence

from primitive_cache.backends.cuda.program import BLOCK, Program, float_word, packets
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.tensors import Tensor

_WARP, _LARGEST_TEAM = 32, 1024
_PER_THREAD = 32  # The most values that a thread adds, or keeps in registers.
_PART = BLOCK * _PER_THREAD
_LONGEST_HELD = _LARGEST_TEAM * _PER_THREAD
_STANDARD = "(x[0] - x[1] - x[2]) * rsqrtf(x[3] + alpha)"


def team_for(src: Tensor, columns: int, largest: int) -> tuple[int, int]:
    """Return the threads that share `columns`, and the packets of each.

    Lengths that round up to the same power of two share one compiled kernel.
    """
    needed = 1 << (packets(columns, src) - 1).bit_length()
    team = min(max(needed // 4, _WARP), largest)
    return team, max(needed // team, 1)


def _fold(
    p: Program,
    src: Tensor,
    term: str = "x",
    given: Sequence[Tensor] = (),
    *,
    is_max: bool = False,
    divisor: int = 1,
    dst: Tensor | None = None,
) -> Tensor:
    """Return each row's sum or maximum of `term`, in which `a` and `b` are the `given` columns."""
    rows, columns = src.shape
    parts = -(-columns // _PART)
    folded = dst if dst and parts == 1 else p.partial((rows, parts))
    team, _ = team_for(src, min(columns, _PART), BLOCK)
    p.launch(
        "fold",
        folded.size * team,
        (folded, src, *(*given, None, None)[:2]),
        (folded.size, columns, _PART, float_word(divisor if parts == 1 else 1)),
        BLOCK if team == _WARP else team,
        IS_MAX=int(is_max),
        TEAM=team,
        TERM=term,
        GIVEN=len(given),
    )
    return folded if parts == 1 else _fold(p, folded, is_max=is_max, divisor=divisor, dst=dst)


def _in_registers(
    p: Program,
    mode: str,
    src: Tensor,
    dst: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
) -> None:
    rows, columns = src.shape
    team, held = team_for(src, columns, _LARGEST_TEAM)
    p.launch(
        "rows",
        rows * team,
        (dst, src, weight, bias),
        (rows, columns, float_word(eps)),
        BLOCK if team == _WARP else team,
        MODE=mode,
        TEAM=team,
        HELD=held,
        WEIGHT=int(weight is not None),
        BIAS=int(bias is not None),
    )


def reduce(p: Program, d: ds.Reduce) -> None:
    src, dst = p.rows(d.src, d.dst, d.axes)
    _fold(p, src, is_max=d.kind == "max", divisor=src.shape[1] if d.kind == "mean" else 1, dst=dst)


def softmax(p: Program, d: ds.Softmax) -> None:
    src, dst = p.rows(d.src, d.dst, [d.axis])
    if src.shape[1] <= _LONGEST_HELD:
        _in_registers(p, "LOG_SOFTMAX" if d.log else "SOFTMAX", src, dst)
        return
    top = _fold(p, src, is_max=True)
    total = _fold(p, src, "__expf(x - a)", [top])
    formula = "x[0] - x[1] - logf(x[2])" if d.log else "__expf(x[0] - x[1]) / x[2]"
    p.map(formula, dst, src, top, total)


def layer_norm(p: Program, d: ds.LayerNorm) -> None:
    src, dst = p.rows(d.src, d.dst, range(d.src.ndim - d.axes, d.src.ndim))
    columns = src.shape[1]
    weight, bias = (vector and p.source(vector).like((columns,)) for vector in (d.weight, d.bias))
    if columns <= _LONGEST_HELD:
        _in_registers(p, "LAYER_NORM", src, dst, weight, bias, d.eps)
        return
    p.normalize(_STANDARD, dst, (src, *_moments(p, src)), weight, bias, d.eps)


def _moments(p: Program, src: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's mean in two parts, for the reasons in rows.cu, and its variance."""
    columns = src.shape[1]
    rough = _fold(p, src, "x - first", divisor=columns)
    p.map("x[0] + x[1]", rough, rough, src.narrow(1, 0, 1))
    rest = _fold(p, src, "x - a", [rough], divisor=columns)
    return rough, rest, _fold(p, src, "square(x - a - b)", [rough, rest], divisor=columns)


def rms_norm(p: Program, d: ds.RmsNorm) -> None:
    src, dst = p.rows(d.src, d.dst, range(d.src.ndim - d.axes, d.src.ndim))
    columns = src.shape[1]
    weight = d.weight and p.source(d.weight).like((columns,))
    if columns <= _LONGEST_HELD:
        _in_registers(p, "RMS_NORM", src, dst, weight, None, d.eps)
        return
    squares = _fold(p, src, "square(x)", divisor=columns)
    p.normalize("x[0] * rsqrtf(x[1] + alpha)", dst, (src, squares), weight, None, d.eps)


def group_norm(p: Program, d: ds.GroupNorm) -> None:
    count, groups = d.src.shape[:2]
    inside = [axis for axis in d.src.order if axis > 1]
    rows = p.source(d.src, (0, 1, *inside)).like((count * groups, d.src.size // (count * groups)))
    moments = (t.like((count, groups, *[1] * len(inside))) for t in _moments(p, rows))
    p.normalize(_STANDARD, d.dst, (d.src, *moments), d.weight, d.bias, d.eps)
