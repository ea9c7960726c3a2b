"""Each mistake gets an error that names the argument."""

import numpy as np
import pytest

import primitive_cache as pc
from support import python


def z(*shape):
    return np.zeros(shape, np.float32)


X, W = z(1, 4, 8, 8), z(6, 4, 3, 3)
HUGE = np.broadcast_to(z(1), (2**29 + 1, 1))

MISTAKES = [
    ("input has dtype float64", lambda: pc.relu(np.zeros(3))),
    ("input has dtype float16", lambda: pc.relu(np.zeros(3, np.float16))),
    ("input has dtype object", lambda: pc.reshape(np.zeros(3, object), -1)),
    ("weight has dtype int64", lambda: pc.Linear(np.zeros((2, 2), int))),
    ("input must be a NumPy", lambda: pc.relu([1.0])),
    ("input must be an array", lambda: pc.relu(None)),
    ("weight must be an array", lambda: pc.linear(X, None)),
    ("input is a masked", lambda: pc.relu(np.ma.array(z(3)))),
    ("input must have 4", lambda: pc.conv2d(z(8, 8), W)),
    ("input has 3 channels", lambda: pc.conv2d(z(1, 3, 8, 8), W)),
    ("input has an empty", lambda: pc.conv2d(z(1, 4, 0, 8), W, padding=2)),
    ("kernel of weight", lambda: pc.conv2d(z(1, 4, 2, 2), W)),
    ("weight must have 3", lambda: pc.Conv1d(W)),
    ("bias must have shape", lambda: pc.conv2d(X, W, z(4))),
    ("stride", lambda: pc.conv2d(X, W, stride=0)),
    ("stride", lambda: pc.conv2d(X, W, stride=(1, 1, 1))),
    ("stride", lambda: pc.conv2d(X, W, stride={1})),
    ("dilation", lambda: pc.conv2d(X, W, dilation=1.5)),
    ("padding", lambda: pc.conv2d(X, W, padding=-1)),
    ("padding", lambda: pc.conv2d(X, W, padding="full")),
    ("padding='same'", lambda: pc.Conv2d(W, stride=2, padding="same")),
    ("groups", lambda: pc.conv2d(X, W, groups=4)),
    ("output_padding", lambda: pc.conv_transpose2d(X, z(4, 2, 3, 3), output_padding=1)),
    ("activation", lambda: pc.Conv2d(W, activation="rleu")),
    ("residual", lambda: pc.Conv2d(W)(X, z(1, 6, 1, 1))),
    ("grad_output", lambda: pc.conv_backward(X, X, W)),
    ("grad_output", lambda: pc.linear_backward(z(2, 2), z(2, 3), z(4, 3))),
    ("output_mask", lambda: pc.conv_backward(X, X, W, output_mask=True)),
    ("in_features", lambda: pc.linear(X, z(3, 7))),
    ("other of shape", lambda: pc.matmul(z(2, 3), z(4, 2))),
    ("other of shape", lambda: pc.add(z(2, 3), z(2))),
    ("dim=4", lambda: pc.softmax(X, 4)),
    ("dim", lambda: pc.sum(X, (1, -3))),
    ("no maximum", lambda: pc.max(z(2, 0), 1)),
    ("normalized_shape", lambda: pc.layer_norm(X, 4)),
    ("eps", lambda: pc.layer_norm(X, 8, eps=float("nan"))),
    ("running_var", lambda: pc.batch_norm(X, z(4), z(5))),
    ("training", lambda: pc.batch_norm(X, z(4), z(4), training=True)),
    ("approximate", lambda: pc.gelu(X, "fast")),
    ("min, max", lambda: pc.clamp(X)),
    ("kernel_size", lambda: pc.max_pool2d(X, 9)),
    ("padding", lambda: pc.avg_pool2d(X, 2, padding=2)),
    ("output_size", lambda: pc.adaptive_avg_pool2d(X, -1)),
    ("mode", lambda: pc.interpolate(X, 4, mode="linear")),
    ("size or scale_factor", lambda: pc.interpolate(X)),
    (r"tensors\[1\]", lambda: pc.cat([X, W])),
    ("shape", lambda: pc.reshape(X, (3, -1))),
    ("one shape", lambda: pc.flatten([z(2, 2), z(2, 3)])),
    ("one sample", lambda: pc.deflatten(z(2, 6), (2, 6))),
    ("out must have shape", lambda: pc.relu(X, out=z(3))),
    ("out must have shape", lambda: pc.relu(X, out=X[0])),
    ("out has dtype float64", lambda: pc.relu(X, out=np.zeros(X.shape))),
    ("out is read-only", lambda: pc.relu(z(2), out=np.frombuffer(bytes(8), np.float32))),
    (
        "out is a broadcast",
        lambda: pc.relu(z(2), out=np.lib.stride_tricks.as_strided(z(1), (2,), (0,))),
    ),
    ("input takes .* above the limit", lambda: pc.linear(HUGE, z(1, 1))),
    ("result takes .* above the limit", lambda: pc.add(z(50_000, 1), z(50_000))),
    ("padding takes .* above the limit", lambda: pc.conv2d(X, W, stride=10**9, padding=10**9)),
    ("above the limit", lambda: pc.interpolate(z(1, 1, 3), 10**7)),
    ("12 axes", lambda: pc.reshape(z(*[2] * 13).T, -1)),
]


@pytest.mark.parametrize(("message", "call"), MISTAKES, ids=[message for message, _ in MISTAKES])
def test_mistake(message, call, cache):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        call()
    assert len(cache) == 0


def test_bfloat16_is_refused_by_name_where_the_cpu_lacks_it():
    pytest.importorskip("ml_dtypes")
    done = python(
        "import ml_dtypes; pc.relu(np.ones(3, ml_dtypes.bfloat16))",
        status=1,
        ONEDNN_MAX_CPU_ISA="AVX2",
    )
    assert "input has dtype bfloat16, but the operators take float32 on this CPU" in done.stderr
