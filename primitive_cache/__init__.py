"""oneDNN and CUDA operators behind one bounded, thread-safe cache.

Only the names in `__all__` are public, with those of `policies`, `bench`, `torch` and
`observe.metrics`.
"""

import sys

from primitive_cache import startup
from primitive_cache.accounting import memory
from primitive_cache.caching import context as _context
from primitive_cache.caching import ledger as _ledger
from primitive_cache.caching.cache import PrimitiveCache
from primitive_cache.caching.context import entries, set_default, stats, use
from primitive_cache.caching.memoize import cached
from primitive_cache.observe.api import profile, record, warm
from primitive_cache.ops.attention import scaled_dot_product_attention
from primitive_cache.ops.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_backward,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from primitive_cache.ops.dense import linear, linear_backward, matmul
from primitive_cache.ops.elementwise import (
    add,
    clamp,
    div,
    elu,
    gelu,
    hardswish,
    leaky_relu,
    maximum,
    minimum,
    mul,
    relu,
    sigmoid,
    silu,
    sub,
    tanh,
)
from primitive_cache.ops.layers import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Linear,
)
from primitive_cache.ops.layout import cat, deflatten, flatten, reshape
from primitive_cache.ops.normalization import (
    batch_norm,
    group_norm,
    layer_norm,
    log_softmax,
    rms_norm,
    softmax,
)
from primitive_cache.ops.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from primitive_cache.ops.recurrence import GRU, LSTM
from primitive_cache.ops.reduction import max, mean, sum
from primitive_cache.ops.resampling import interpolate

_context.start = startup.start
# Results of `stats()` that were pickled with release e5c9e04 name this module.
sys.modules[f"{__name__}.ledger"] = _ledger

__all__ = [
    "GRU",
    "LSTM",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Linear",
    "PrimitiveCache",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "add",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "cached",
    "cat",
    "clamp",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_backward",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deflatten",
    "div",
    "elu",
    "entries",
    "flatten",
    "gelu",
    "group_norm",
    "hardswish",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_backward",
    "log_softmax",
    "matmul",
    "max",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "maximum",
    "mean",
    "memory",
    "minimum",
    "mul",
    "profile",
    "record",
    "relu",
    "reshape",
    "rms_norm",
    "scaled_dot_product_attention",
    "set_default",
    "sigmoid",
    "silu",
    "softmax",
    "stats",
    "sub",
    "sum",
    "tanh",
    "use",
    "warm",
]
