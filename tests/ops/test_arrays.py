"""Arrays as users have them, and the traps that give wrong results without an error."""

import copy
import pickle

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.bench.streams.log_line import Sliding
from support import python, reference, shared
from support.cases import Draw
from support.devices import Backend

CPU = Backend(np, "float32")
array = Draw(0).array


def unaligned(x):
    return np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": unaligned,
    "subclass": lambda x: x.view(type("Mine", (np.ndarray,), {})),
    "field": lambda x: np.rec.fromarrays([x, x.astype("i1")]).f0,
    "dlpack": lambda x: pytest.importorskip("torch").from_numpy(x),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_odd_arrays_give_the_plain_ones_result(form):
    x, w = array(5, 16), array(3, 16)
    layer, expected = pc.Linear(form(CPU.put(w))), reference.linear(x, w)
    for convert in (np.asarray, form, form):  # The plain one is cached first.
        CPU.check(pc.linear(convert(CPU.put(x)), convert(CPU.put(w))), expected)
        CPU.check(layer(convert(CPU.put(x)), convert(CPU.put(expected))), 2 * expected)


def test_broadcast_views(backend):
    row = array(24)
    wide = backend.xp.broadcast_to(backend.put(row), (5, 24))
    backend.check(pc.layer_norm(wide, 24), reference.layer_norm(np.tile(row, (5, 1)), (24,)))
    backend.check(pc.matmul(wide, wide.T), np.full((5, 5), row @ row))


def test_python_numbers_and_lists_of_options(backend):
    x = array(2, 3, 6, 6)
    backend.check(pc.sub(1, pc.mul(backend.put(x), 0.5)), 1 - x / 2)
    for options in ([2, 2], np.array([2, 2]), np.int64(2), (2,)):
        backend.check(
            pc.max_pool2d(backend.put(x), options),
            reference.max_pool2d(x, (2, 2), (2, 2), (0, 0), (1, 1)),
        )


def test_out_may_overlap_an_input(backend):
    a = array(16, 16)
    x = backend.put(a)
    backend.check(pc.matmul(x, x, out=x), a @ a)
    x = backend.put(a)
    backend.check(pc.add(x, x.T, out=x), a + a.T)
    x = backend.put(a)
    backend.check(pc.tanh(x[:-1], out=x[1:]), np.tanh(a[:-1]))
    x = backend.put(a)
    backend.check(pc.sub(x[0], x, out=x), a[0] - a)
    x = backend.put(a)
    backend.check(pc.Linear(x)(backend.put(a), residual=x, out=x), a @ a.T + a)


def test_each_argument_is_in_the_key(backend):
    x, w, b = array(1, 4, 9, 9), array(4, 4, 3, 3), array(4)
    changes = {}, {"stride": 2}, {"padding": 1}, {"dilation": 2}, {"bias": b}
    for options in changes * 2:
        given = {name: backend.put(v) if name == "bias" else v for name, v in options.items()}
        expected = reference.conv2d(x, w, **options)
        backend.check(pc.conv2d(backend.put(x), backend.put(w), **given), expected)
        for activation, function in ((None, np.asarray), ("relu", reference.relu)):
            backend.check(
                pc.Conv2d(backend.put(w), **given, activation=activation)(backend.put(x)),
                function(expected),
            )
    for dim in (-1, -2):  # These two hash alike.
        backend.check(pc.softmax(backend.put(x), dim), reference.softmax(x, dim))


def test_a_function_sees_an_update_and_a_layer_owns_its_weights():
    x, w = CPU.put(array(1, 8, 5, 5)), CPU.put(array(8, 8, 3, 3))
    layer, before = pc.Conv2d(w), pc.conv2d(x, w)
    w *= 2
    CPU.check(pc.conv2d(x, w), 2 * before)
    CPU.check(layer(x), before)
    with pytest.raises(ValueError, match="read-only"):
        layer.weight *= 2


def test_layers_are_copied_pickled_and_given_new_weights(backend):
    x, w, b = array(2, 8, 7), array(4, 8, 3), array(4)
    layer = pc.Conv1d(backend.put(w), padding=1, activation="tanh")
    first = np.tanh(reference.conv1d(x, w, padding=1))
    backend.check(layer(backend.put(x)), first)
    twins = copy.deepcopy(layer), copy.copy(layer), pickle.loads(pickle.dumps(layer))
    layer.weight, layer.bias = backend.put(w / 8), backend.put(b)
    with pytest.raises(ValueError, match="bias"):
        layer.bias = backend.put(array(5))
    backend.check(layer(backend.put(x)), np.tanh(reference.conv1d(x, w / 8, b, padding=1)))
    for twin in twins:
        backend.check(twin(backend.put(x)), first)


def test_channels_last_flows_from_layer_to_layer_with_one_primitive_each(cache):
    conv = pc.Conv2d(CPU.put(array(16, 16, 3, 3)), CPU.put(array(16)), padding=1, activation="relu")
    x = CPU.put(array(1, 16, 12, 12), "channels_last")
    y = pc.max_pool2d(pc.gelu(conv(conv(x), residual=x)), 2)
    assert y.transpose(0, 2, 3, 1).flags.c_contiguous
    assert [len(plan.implementation.split()) for plan, _ in cache._slots.values()] == [1] * 4


def test_flatten_and_deflatten(backend, cache):
    x = array(2, 3, 4, 5)
    rows = pc.flatten(backend.put(x))
    backend.check(pc.deflatten(rows, (3, -1, 5)), x)
    backend.check(pc.reshape(backend.put(x, "channels_last"), (2, 3, 20)), x.reshape(2, 3, 20))
    assert cache.stats().misses == 0  # Those were views.
    for _ in range(2):
        backend.check(pc.flatten(backend.put(x, "channels_last")), x.reshape(2, 60))
    assert (cache.stats().misses, cache.stats().hits) == (1, 1)
    backend.check(pc.flatten([backend.put(m, "permuted") for m in x[0]]), x[0].reshape(3, 20))
    backend.check(pc.flatten(backend.put(x[:0])), np.zeros((0, 60)))


def test_sums_over_nothing(backend):
    empty = backend.put(np.zeros((3, 0)))
    backend.check(pc.sum(empty, 1), np.zeros(3))
    backend.check(pc.mean(empty, 1), np.full(3, np.nan))
    backend.check(pc.matmul(empty, empty.T), np.zeros((3, 3)))
    backend.check(
        pc.Linear(empty, backend.put([-1, 2, 3]), activation="relu")(empty),
        np.tile([0, 2, 3], (3, 1)),
    )


def test_masks_and_infinities_stay_where_they_are(backend):
    backend.check(pc.softmax(backend.put([[0, -np.inf, 0]])), np.array([[0.5, 0, 0.5]]))
    x = backend.put([[[np.inf, 1, 2, 3, 4]]])
    backend.check(pc.adaptive_avg_pool1d(x, 2), np.array([[[np.inf, 3]]]))


def test_nearest_interpolation_picks_the_right_input_on_a_very_long_axis():
    x = np.arange(3_000_001, dtype=np.float32).reshape(1, 1, -1)
    assert (pc.interpolate(x, scale_factor=3) == x.repeat(3, axis=2)).all()


def test_a_long_row_and_a_wide_window(backend):
    x = array(1, 2, 70_001)
    backend.check(pc.log_softmax(backend.put(x)), reference.log_softmax(x, -1))
    backend.check(pc.adaptive_avg_pool1d(backend.put(x), 1), x.mean(-1, keepdims=True))


def test_a_stride_or_dilation_that_is_never_applied_may_be_huge(backend):
    x, w = array(1, 16, 5), array(16, 16, 1)
    result = pc.conv1d(backend.put(x), backend.put(w), stride=2**31 - 1, dilation=2**30)
    backend.check(result, reference.conv1d(x[..., :1], w))


@pytest.mark.parametrize("isa", ["ALL", "AVX2"])
def test_1x1_kernels_with_few_channels(isa):
    """oneDNN's own choice for these gave wrong sums, or wrote past its scratchpad."""
    python(
        """
        import itertools, ml_dtypes
        from primitive_cache.backends.lookup import BACKENDS
        for batch, inputs, outputs, stride in itertools.product((1, 3), (1, 3, 9), (4, 9), (2, 3)):
            x, w = rand(batch, inputs, 6, 18), rand(outputs, inputs, 1, 1)
            grad = rand(batch, outputs, 6 // stride, 18 // stride)
            expected = np.einsum("nihw,nohw->oi", x[..., ::stride, ::stride], grad)
            np.testing.assert_allclose(pc.conv_backward(grad, x, w, stride)[1][..., 0, 0], expected, atol=1e-4)
        if "bfloat16" in BACKENDS["cpu"].dtypes():
            x = np.arange(90).reshape(1, 3, 5, 6).astype(ml_dtypes.bfloat16)
            y = pc.conv2d(x, np.ones((4, 3, 1, 1), x.dtype))
            assert (y == x.astype("f4").sum(1)).all()
    """,
        ONEDNN_MAX_CPU_ISA=isa,
    )


@pytest.mark.parametrize(
    "name", ["1d", "basic", "dilated", "mobilenet_dw", "regression_padding", "resnet_50", "tails"]
)
def test_benchdnn_shapes(name, cache):
    lines = shared(f"outside/benchdnn/conv_{name}.txt").read_text().splitlines()
    for line in (line for line in lines if line.strip() and not line.startswith("#")):
        s = Sliding.parse(line)
        _, stride, dilation, before, after = s.window
        x, w = array(1, *s.src[1:]), array(*s.weight)
        # Our padding is symmetric, so what one side has more goes into the input.
        x = np.pad(
            x, [(0, 0), (0, 0), *((0, max(a - b, 0)) for a, b in zip(after, before, strict=True))]
        )
        options = {
            "stride": stride,
            "padding": tuple(max(b, 0) for b in before),
            "dilation": dilation,
            "groups": s.groups,
        }
        result = getattr(pc, f"conv{len(stride)}d")(CPU.put(x), CPU.put(w), **options)
        CPU.check(result, reference.conv2d(x, w, **options))
    kernels = [plan.implementation for plan, _ in cache._slots.values()]
    assert kernels and (name != "resnet_50" or not any("ref" in kernel for kernel in kernels))


@pytest.mark.parametrize("name", ["softmax", "relu", "conv1d"])
def test_large_transposing_copies_of_every_other_element(name):
    """oneDNN 3.13 has a reorder for those of 49,152 elements or more that takes them for dense."""
    x = Draw(0).array(1, 16, 4096)
    args = {"softmax": (1,), "relu": (), "conv1d": (Draw(1).array(16, 16, 1),)}[name]
    expected = getattr(reference, name)(x, *args)
    args = [np.float32(a) if isinstance(a, np.ndarray) else a for a in args]
    rows = np.full((2, 1, 16, 8192), np.nan, "f4")[..., ::2]
    columns = np.full((2, 1, 4096, 32), np.nan, "f4")[..., ::2].swapaxes(2, 3)
    for src, out in ((rows[0], rows[1]), (rows[0], columns[1]), (columns[0], rows[1])):
        src[...], out[...] = x, np.nan
        np.testing.assert_allclose(getattr(pc, name)(src, *args, out=out), expected, atol=1e-4)
