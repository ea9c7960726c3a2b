"""The launch that slides a window, for pooling and for convolutions."""

from __future__ import annotations

from math import prod

from primitive_cache.backends.cuda.program import NO_ACTIVATION, Program, float_word, packets
from primitive_cache.ir import descriptors as ds
from primitive_cache.ir.tensors import Dims, Tensor
from primitive_cache.ir.windows import Window


def slide(
    p: Program,
    mode: str,
    window: Window,
    tensors: tuple[Tensor, Tensor, Tensor | None],
    sizes: Dims,
    positions: range,
    epilogue: ds.Epilogue = ds.Epilogue(),  # noqa: B008
    groups: int = 1,
    divisor: int = 1,
) -> None:
    """Launch `window.cu` on (dst, src, weight), for some of the output positions."""

    def three(values: Dims, filler: int = 1) -> Dims:
        return (filler,) * (3 - len(values)) + values

    def listed(values: Dims) -> str:
        return ", ".join(map(str, three(values)))

    src = tensors[1]
    total = len(positions) * packets(src.shape[1] // groups, src)
    if mode == "UNFOLD":
        total *= groups * prod(window.kernel)
    name, alpha, beta = epilogue.activation or NO_ACTIVATION
    words = *map(float_word, (alpha, beta, divisor)), total, positions.start, src.shape[1], groups
    p.launch(
        "window",
        total,
        (*tensors, epilogue.bias, epilogue.residual),
        (*words, *three(src.shape[2:]), *three(sizes), *three(window.before, 0)),
        MODE=mode,
        SIZE=listed(window.kernel),
        STRIDE=listed(window.stride),
        DILATION=listed(window.dilation),
        BIAS=int(epilogue.bias is not None),
        RESIDUAL=int(epilogue.residual is not None),
        FINISH=f"act_{name}",
    )
