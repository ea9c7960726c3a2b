"""Random calls of every operator. A case is `(args, kwargs)`, with float64 arrays."""

import warnings

import numpy as np
import pytest

from support import reference
from support.devices import each_array

#: name: (case maker, operator, whether PyTorch is the only reference)
CASES = {}


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def ints(self, count, low, high):
        return tuple(int(n) for n in self.rng.integers(low, high + 1, count))

    def array(self, *shape):
        # Eighths are exact in every dtype, so only the operator's own rounding shows.
        return np.asarray(self.rng.integers(-16, 17, shape) / 8)

    def maybe(self, *shape):
        return self.pick(self.array(*shape), None)

    def shape(self, least=1, most=4):
        return tuple(
            self.pick(1, 2, 3, 5, 8, 17) for _ in range(self.rng.integers(least, most + 1))
        )

    def maps(self, channels, sizes, unbatched=True):
        batch = self.pick((1,), (1,), (2,), (3,), (0,), () if unbatched else (2,))
        return self.array(*batch, channels, *sizes)

    def thinned(self, shape):
        """Return a shape that broadcasts to `shape`."""
        return tuple(self.pick(n, n, 1) for n in shape)[self.pick(0, 0, 0, 1, len(shape)) :]


def case(*names, torch_only=False, label=""):
    def register(make):
        CASES.update({name + label: (make, name, torch_only) for name in names})

    return register


def _spatial(name):
    return int(name[-2])


@case("relu", "sigmoid", "tanh", "silu", "hardswish", "gelu", "leaky_relu", "elu", "clamp")
def _activation(d, name):
    options = {
        "gelu": {"approximate": d.pick("none", "tanh")},
        "leaky_relu": d.pick({}, {"negative_slope": 0.25}),
        "elu": d.pick({}, {"alpha": 0.5}),
        "clamp": d.pick({"min": -1.0}, {"max": 0.5}, {"min": 0, "max": 1}, {"min": 1, "max": -1}),
    }
    return (d.array(*d.shape(0)),), options.get(name, {})


@case("add", "sub", "mul", "div", "maximum", "minimum")
def _binary(d, name):
    shape = d.shape(0, 5)
    return (d.array(*d.thinned(shape)), np.asarray(d.array(*d.thinned(shape)) + 1 / 16)), {}


def convolution(d, spatial, transposed=False, unbatched=True):
    groups = d.pick(1, 1, 1, 2, 3, 16)
    inputs, outputs = d.pick((1, 1), (1, 4), (3, 8), (5, 7), (16, 16), (8, 1), (19, 33))
    kernel = d.pick((1,) * spatial, d.ints(spatial, 1, 4), d.ints(spatial, 1, 3))
    stride, dilation = (d.pick((1,) * spatial, d.ints(spatial, 1, 3)) for _ in range(2))
    padding = d.pick((0,) * spatial, d.ints(spatial, 0, 3))
    sizes = np.multiply(dilation, np.subtract(kernel, 1)) + d.ints(spatial, 1, 21 // spatial**2 + 2)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        sizes = np.add(padding, 1) + d.ints(spatial, 0, 4) + padding
        options["output_padding"] = tuple(
            int(d.rng.integers(n)) for n in np.maximum(stride, dilation)
        )
    elif max(stride) == 1:
        options["padding"] = d.pick(padding, "same", "valid")
    weight = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    x = d.maps(inputs * groups, sizes, unbatched)
    return (x, d.array(*weight, *kernel), d.maybe(outputs * groups)), options


case("conv1d", "conv2d", "conv3d")(lambda d, name: convolution(d, _spatial(name)))
case("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", torch_only=True)(
    lambda d, name: convolution(d, _spatial(name), transposed=True)
)


@case("linear")
def _linear(d, name):
    inputs, outputs = d.pick(0, 1, 7, 16, 65, 130), d.pick(1, 3, 16, 70)
    return (d.array(*d.shape(0, 2), inputs), d.array(outputs, inputs), d.maybe(outputs)), {}


@case("matmul")
def _matmul(d, name):
    batch, (m, n), k = d.shape(0, 2), d.shape(2, 2), d.pick(0, 1, 4, 19, 19, 64, 64)
    left = d.pick(*[(*d.pick(batch, d.thinned(batch)), m, k)] * 5, (k,))
    right = d.pick(*[(*d.pick(batch, d.thinned(batch)), k, n)] * 5, (k,))
    return (d.array(*left), d.array(*right)), {}


@case("softmax", "log_softmax")
def _softmax(d, name):
    shape = d.pick(d.shape(1, 3), d.shape(1, 3), (2, d.pick(130, 1031, 5000)))
    return (d.array(*shape) * 4,), {"dim": int(d.rng.integers(-len(shape), len(shape)))}


@case("layer_norm")
def _layer_norm(d, name):
    shape = d.pick(d.shape(1, 2), (d.pick(384, 1031),))
    return (d.array(*d.shape(0, 1), *shape), shape, d.maybe(*shape), d.maybe(*shape)), {"eps": 0.01}


@case("rms_norm")
def _rms_norm(d, name):
    shape = d.pick(d.shape(1, 2), (d.pick(384, 1031),))
    return (d.array(*d.shape(0, 2), *shape), shape, d.maybe(*shape)), {"eps": 0.01}


@case("group_norm")
def _group_norm(d, name):
    groups, size = d.pick(1, 2, 3, 16), d.pick(2, 3, 16)
    x, c = d.array(d.pick(1, 1, 2, 3), groups * size, *d.shape(0, 2)), groups * size
    return (x, groups, d.maybe(c), d.maybe(c)), {"eps": 0.01}


@case("scaled_dot_product_attention")
def _attention(d, name):
    batch, group = d.pick((), (2,), (1, 3), (2, 2), (2, 1, 2)), d.pick(1, 1, 3)
    heads = (*batch[:-1], batch[-1] * group) if batch else ()
    rows, keys = d.pick(1, 1, 2, 7, 33), d.pick(1, 2, 9, 33, 70)
    width, outputs = d.pick((1, 1), (8, 8), (19, 5), (64, 64))
    shared = batch if heads != batch else d.pick(batch, batch, d.thinned(batch))
    scores = (*heads, rows, keys)
    mask = d.array(*d.pick(scores, scores[-2:], (*(d.pick(n, 1) for n in scores[:-1]), keys)))
    mask = d.pick(None, None, mask > -1, np.where(mask > -1.5, mask, -np.inf))
    options = {"scale": d.pick(None, 0.125), "enable_gqa": heads != batch}
    options["is_causal"] = mask is None and d.pick(True, False)
    query, key = d.array(*heads, rows, width), d.array(*shared, keys, width)
    return (query, key, d.array(*shared, keys, outputs), mask), options


@case("batch_norm")
def _batch_norm(d, name):
    x = d.array(*d.shape(2, 5))
    c = x.shape[1]
    return (x, d.array(c), np.abs(d.array(c)) + 0.5, d.maybe(c), d.maybe(c)), {"eps": 0.01}


def _pool(d, name):
    spatial = _spatial(name)
    kernel = d.ints(spatial, 1, 4)
    options = {"kernel_size": kernel, "stride": d.ints(spatial, 1, 3)}
    options["padding"] = tuple(int(d.rng.integers(k // 2 + 1)) for k in kernel)
    dilation = d.pick((1,) * spatial, d.ints(spatial, 1, 2))
    if name.startswith("max"):
        options["dilation"] = dilation
    sizes = np.multiply(kernel, dilation) + d.ints(spatial, 0, 6)
    return (d.maps(d.pick(1, 3, 16, 21), sizes),), options


_POOLS = [f"{kind}_pool{n}d" for kind in ("max", "avg") for n in (1, 2, 3)]
case(*_POOLS)(_pool)


@case(*_POOLS, torch_only=True, label="-edges")
def _pool_edges(d, name):
    args, options = _pool(d, name)
    options["ceil_mode"] = d.pick(True, True, False)
    if name.startswith("avg"):
        options["count_include_pad"] = d.pick(True, False)
        if _spatial(name) > 1:
            options["divisor_override"] = d.pick(None, None, 3)
    return args, options


@case("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", torch_only=True)
def _adaptive(d, name):
    n = _spatial(name)
    return (d.maps(d.pick(1, 3, 16), d.ints(n, 1, 12)), d.pick(1, d.ints(n, 1, 7))), {}


@case("interpolate", torch_only=True)
def _interpolate(d, name):
    n = d.pick(1, 2, 2, 3)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][n - 1]
    mode = d.pick("nearest", "nearest-exact", "area", *smooth, *smooth)
    options = d.pick({"size": d.ints(n, 1, 14)}, {"scale_factor": d.pick(2, 3.0, 0.5, 1.7)})
    if mode in smooth:
        options["align_corners"] = d.pick(None, True, False)
    return (d.array(2, d.pick(1, 3, 16), *d.ints(n, 2, 9)),), {"mode": mode, **options}


@case("sum", "mean", "max")
def _reduce(d, name):
    shape = d.shape(1, 3)
    axes = tuple(int(axis) for axis in d.rng.permutation(len(shape))[: d.pick(1, 1, 2)])
    return (d.array(*shape),), {"dim": d.pick(axes, axes, -1, None), "keepdim": d.pick(True, False)}


@case("cat")
def _cat(d, name):
    shape = d.shape()
    dim = int(d.rng.integers(len(shape)))
    return (
        [d.array(*shape[:dim], n, *shape[dim + 1 :]) for n in d.ints(d.pick(1, 2, 4), 0, 9)],
        dim,
    ), {}


@case("reshape")
def _reshape(d, name):
    shape = d.shape()
    return (d.array(*shape), d.pick((-1,), shape[::-1], (shape[0], -1), (-1, 1, shape[-1]))), {}


def by_torch(name, args, options):
    torch = pytest.importorskip("torch")
    function = getattr(torch.nn.functional, name, None) or getattr(
        torch, {"max": "amax"}.get(name, name)
    )
    return function(*each_array(torch.tensor, args), **options).numpy()


def by_numpy(name, args, options):
    with warnings.catch_warnings(action="ignore"):
        return getattr(reference, name)(*args, **options)
