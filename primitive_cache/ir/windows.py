"""How a kernel slides over feature maps."""

from __future__ import annotations

from typing import NamedTuple

from primitive_cache.ir.tensors import Dims, Tensor

#: oneDNN generates code for each output of a row that reaches into the padding, up to 50 MiB for
#: one convolution. With more such outputs than this, the padding is copied in.
WIDEST_EDGE = 3


class Window(NamedTuple):
    """How a kernel slides over the spatial axes. `before` and `after` are the padding."""

    kernel: Dims
    stride: Dims
    dilation: Dims
    before: Dims
    after: Dims


def reaches(window: Window) -> Dims:
    """Return how far the kernel extends on each axis, its dilation included."""
    return tuple(d * (k - 1) + 1 for k, d in zip(window.kernel, window.dilation, strict=True))


def padded(window: Window, sizes: Dims) -> Dims:
    return tuple(map(sum, zip(sizes, window.before, window.after, strict=True)))


def along(window: Window, axis: int) -> Window:
    """Return a window that slides on one of the spatial axes, and leaves the others as they are."""
    fields = zip(window, (1, 1, 1, 0, 0), strict=True)
    return Window(
        *(tuple(v if at == axis else idle for at, v in enumerate(f)) for f, idle in fields)
    )


def tighten(window: Window, sizes: Dims, counts: Dims) -> Window:
    """Return a window that makes exactly `counts` steps, with no needlessly large number in it.

    A stride or dilation that is never applied could overflow a kernel's 32-bit arithmetic.
    """
    stride = tuple(s if n > 1 else 1 for s, n in zip(window.stride, counts, strict=True))
    dilation = tuple(d if k > 1 else 1 for d, k in zip(window.dilation, window.kernel, strict=True))
    axes = zip(sizes, counts, stride, reaches(window), window.before, strict=True)
    after = []
    for axis, (size, count, step, reach, before) in enumerate(axes):
        needed = (count - 1) * step + reach - size - before
        after.append(max(needed, 0))
        if count == 1 and needed < 0:  # The one step leaves input over, and a second must not fit.
            stride = (*stride[:axis], 1 - needed, *stride[axis + 1 :])
    return Window(window.kernel, stride, dilation, window.before, tuple(after))


def boxes(size: int, count: int) -> list[range]:
    """Return the inputs that each of `count` outputs averages in an adaptive pooling."""
    return [range(at * size // count, -(-(at + 1) * size // count)) for at in range(count)]


def shrinking_first(src: Tensor, dst: Tensor) -> list[int]:
    """Order the spatial axes so that, resized one by one, no step is larger than both ends."""
    return sorted(range(2, src.ndim), key=lambda axis: dst.shape[axis] / src.shape[axis])
