"""The operators in float64 NumPy, written from their definitions."""

import itertools
import math

import numpy as np

_erf = np.vectorize(math.erf, otypes=[float])

add, sub, mul, div = np.add, np.subtract, np.multiply, np.divide
maximum, minimum, matmul, tanh, reshape = np.maximum, np.minimum, np.matmul, np.tanh, np.reshape


def relu(x):
    return np.maximum(x, 0)


def leaky_relu(x, negative_slope=0.01):
    return np.where(x > 0, x, negative_slope * x)


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def hardswish(x):
    return x * np.clip(x + 3, 0, 6) / 6


def clamp(x, min=None, max=None):
    return np.clip(x, min, max)


def linear(x, weight, bias=None):
    return x @ weight.T + (0 if bias is None else bias)


def log_softmax(x, dim):
    x = x - x.max(dim, keepdims=True, initial=-np.inf)
    return x - np.log(np.exp(x).sum(dim, keepdims=True))


def softmax(x, dim):
    return np.exp(log_softmax(x, dim))


def _affine(x, weight, bias):
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    axes = tuple(range(-len(normalized_shape), 0))
    centred = x - x.mean(axes, keepdims=True)
    return _affine(centred / np.sqrt(x.var(axes, keepdims=True) + eps), weight, bias)


def rms_norm(x, normalized_shape, weight=None, eps=2**-23):
    axes = tuple(range(-len(normalized_shape), 0))
    return _affine(x / np.sqrt((x * x).mean(axes, keepdims=True) + eps), weight, None)


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    rows = x.reshape(len(x), num_groups, -1)
    scaled = layer_norm(rows, rows.shape[2:], eps=eps).reshape(x.shape)
    return np.moveaxis(_affine(np.moveaxis(scaled, 1, -1), weight, bias), -1, 1)


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False
):
    if enable_gqa:
        key, value = (np.repeat(a, query.shape[-3] // a.shape[-3], -3) for a in (key, value))
    scores = query @ key.swapaxes(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = np.tri(*scores.shape[-2:], dtype=bool)
    if attn_mask is not None:
        scores = (
            np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
        )
    is_blind = np.isneginf(scores).all(-1, keepdims=True)
    return np.where(is_blind, 0, softmax(np.where(is_blind, 0, scores), -1)) @ value


def batch_norm(x, mean, variance, weight=None, bias=None, eps=1e-5):
    scaled = (np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + eps)
    return np.moveaxis(_affine(scaled, weight, bias), -1, 1)


def cat(tensors, dim):
    return np.concatenate(tensors, dim)


def _reduction(function):
    return lambda x, dim=None, keepdim=False: function(x, dim, keepdims=keepdim)


def _taps(x, kernel, stride, pads, dilation, filler=0.0):
    """Yield each position in the kernel, and what it sees at every step."""
    x = np.pad(x, [(0, 0)] * (x.ndim - len(kernel)) + list(pads), constant_values=filler)
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, kernel, stride, dilation, x.shape[-len(kernel) :], strict=True)
        yield tap, x[(..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, s, d, n in axes))]


def _convolution(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if x.ndim < weight.ndim:
        return _convolution(x[None], weight, bias, stride, padding, dilation, groups)[0]
    kernel = weight.shape[2:]
    stride, dilation = (np.broadcast_to(v, len(kernel)) for v in (stride, dilation))
    if isinstance(padding, str):
        pads = [
            (n // 2, n - n // 2) for n in dilation * (np.array(kernel) - 1) * (padding == "same")
        ]
    else:
        pads = [(p, p) for p in np.broadcast_to(padding, len(kernel))]
    total = 0
    for tap, seen in _taps(x, kernel, stride, pads, dilation):
        matrix = weight[(..., *tap)].reshape(groups, -1, weight.shape[1])
        columns = seen.reshape(len(x), groups, weight.shape[1], math.prod(seen.shape[2:]))
        total = total + (matrix @ columns).reshape(len(x), len(weight), *seen.shape[2:])
    return total if bias is None else total + bias.reshape(-1, *[1] * len(kernel))


def _max_pool(x, kernel_size, stride, padding, dilation):
    taps = _taps(x, kernel_size, stride, [(p, p) for p in padding], dilation, -np.inf)
    return np.max([seen for _, seen in taps], 0)


def _avg_pool(x, kernel_size, stride, padding):
    taps = _taps(x, kernel_size, stride, [(p, p) for p in padding], [1] * len(padding))
    return np.mean([seen for _, seen in taps], 0)


conv1d = conv2d = conv3d = _convolution
max_pool1d = max_pool2d = max_pool3d = _max_pool
avg_pool1d = avg_pool2d = avg_pool3d = _avg_pool
sum, mean, max = map(_reduction, (np.sum, np.mean, np.max))
