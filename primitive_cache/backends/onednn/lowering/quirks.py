"""Every kernel of oneDNN's that we pass over, and why."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from operator import lt

from primitive_cache.backends.assembly import Assembly
from primitive_cache.backends.onednn.binding.primitive_desc import PrimitiveDesc
from primitive_cache.backends.onednn.lowering.leaks import leaking_names
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.tensors import Tensor, channels_last
from primitive_cache.ir.windows import WIDEST_EDGE, Window, reaches

_WIDEST_UNROLLED = 256
_WIDEST_STRIDE = 64
_MOST_UNROLLED_TAPS = 48
_MOST_EDGE_TAPS, _LONGEST_SEARCHED = 2048, 512
_MOST_SPARSE_TAPS, _WIDEST_GAP = 3, 36

Chooser = Callable[[], PrimitiveDesc]


def best(choosers: Iterable[Chooser]) -> PrimitiveDesc:
    """Return the first that is not reference code, or else the first that exists."""
    slow, failure = None, None
    for chooser in choosers:
        try:
            desc = chooser()
        except UnsupportedError as error:
            failure = str(error)
            continue
        if not desc.is_reference:
            return desc
        slow = slow or desc
    if slow is None:
        raise UnsupportedError(failure)
    return slow


def _skip(desc: PrimitiveDesc, *is_bad: Callable[[str], bool]) -> PrimitiveDesc:
    while any(test(desc.implementation) for test in is_bad):
        desc.next_implementation()
    return desc


def without_leaks(desc: PrimitiveDesc) -> PrimitiveDesc:
    return _skip(desc, _leak_test(desc))


def _leak_test(desc: PrimitiveDesc) -> Callable[[str], bool]:
    leaking = leaking_names(desc.lib)
    return lambda name: name.startswith(leaking)


def for_convolution(
    desc: PrimitiveDesc,
    maps: Tensor,
    weight: Tensor,
    window: Window,
    is_blocked: bool = False,
    may_leak: bool = False,
) -> PrimitiveDesc:
    """The window slides over `maps`. With `is_blocked`, oneDNN lays them out as it likes."""
    tests = [] if may_leak else [_leak_test(desc)]
    # On channels-last data whose channels do not fill whole vectors, the 1x1 kernels give wrong
    # results or write out of bounds, in 3.13 as in 3.2: in the weight gradient of a strided
    # convolution, and in bfloat16.
    if any(n % 16 for n in weight.shape[:2]) and (max(window.stride) > 1 or weight.itemsize == 2):
        tests.append(lambda name: name.startswith("jit") and "1x1" in name)
    if weight.itemsize == 2:
        tests.append(partial(_fails_in_bfloat16, desc.kind, maps, window))
    # Row-major maps reorder much faster to the blocked layouts of the older kernels.
    if is_blocked and weight.dtype == "float32":
        tests.append(lambda name: "brg" in name)
    if max(window.stride) > _WIDEST_STRIDE:  # Its scratchpad grows with the stride's square.
        tests.append(lambda name: name.startswith("brgconv_strided"))
    # The AVX-512 kernel's code has room for a long filter only on very short rows, and AVX2's
    # is as fast there. With one kernel for all rows, a layer needs one layout.
    is_long = window.kernel[-1] > _MOST_UNROLLED_TAPS and weight.shape[1] >= 16
    if is_long and desc.kind == "convolution_forward" and weight.dtype == "float32":
        tests.append(lambda name: name.startswith("jit:avx512"))
    return _skip(desc, *tests)


def _fails_in_bfloat16(kind: str, maps: Tensor, window: Window, name: str) -> bool:
    """These kernels give wrong results or crash."""
    is_gradient = kind == "convolution_backward_weights"
    if is_gradient and "amx" in name:
        return True
    if not name.startswith("jit"):
        return "brg" in name and any(map(lt, maps.shape[2:], reaches(window)))
    if is_gradient:
        return max(window.dilation) > 1
    return "amx" in name and ("1x1" in name or maps.ndim == 5)


def spoils_gradient(weight: Tensor, window: Window) -> bool:
    """Whether the kernels for a weight's gradient may read other memory in place of the padding."""
    pads = list(map(max, window.before, window.after))
    return any(pads) if weight.itemsize == 2 else len(pads) == 3 and pads[0] > 0


def for_pooling(desc: PrimitiveDesc, window: Window) -> PrimitiveDesc:
    """The generated code repeats itself once per column of the kernel."""
    return _skip(desc, lambda name: name.startswith("jit") and window.kernel[-1] > _WIDEST_UNROLLED)


def has_wide_edge(window: Window) -> bool:
    return max(window.before[-1], window.after[-1]) > WIDEST_EDGE * window.stride[-1]


def is_sparse(window: Window) -> bool:
    """Whether a wide edge comes from dilating a few taps. `brgconv` then has little code."""
    edge = max(window.before[-1], window.after[-1])
    return window.kernel[-1] <= _MOST_SPARSE_TAPS and edge <= min(window.dilation[-1], _WIDEST_GAP)


def is_slow_to_choose(window: Window, outputs: int) -> bool:
    """With dilation and padding, the choice of a kernel takes 5 µs for each output of a row."""
    is_padded = bool(window.before[-1] or window.after[-1])
    return is_padded and window.dilation[-1] > 1 and outputs > _LONGEST_SEARCHED


def has_costly_edge(window: Window) -> bool:
    """That for pooling, whose code is shorter, and which takes no longer than a copy."""
    outputs = max(window.before[-1], window.after[-1]) // window.stride[-1]
    return has_wide_edge(window) and outputs * window.kernel[-1] > _MOST_EDGE_TAPS


def without_edge(
    p: Assembly, src: Tensor, window: Window, value: float = 0
) -> tuple[Tensor, Window]:
    """Return a copy of `src` whose rows hold their padding, and the window to slide over that."""
    axis, before, after = src.ndim - 1, window.before, window.after
    width = before[-1] + src.shape[axis] + after[-1]
    padded = p.temporary(src.narrow(axis, 0, width), channels_last(src.ndim))
    p.pad(src, padded, axis, before[-1], value)
    return padded, window._replace(before=(*before[:-1], 0), after=(*after[:-1], 0))
