"""Every operator on random shapes, options and layouts, on every backend."""

import numpy as np
import pytest

import primitive_cache as pc
from support import fake_cupy, reference
from support.cases import CASES, Draw, by_numpy, by_torch, convolution
from support.devices import LAYOUTS, each_array

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.usefixtures("dirty_scratch"),
]


@pytest.fixture
def draws(request, backend):
    """Each emulated kernel takes a run of the C++ compiler, so that backend gets fewer cases."""
    rounds = request.config.getoption("rounds")
    if backend.xp is fake_cupy:
        rounds //= 8 if backend.dtype == np.float32 else 24
    return [Draw([seed, *request.node.name.encode()]) for seed in range(rounds)]


def scatter(backend, draw, value):
    layouts = (*LAYOUTS, "plain", "plain", "channels_last", "permuted")
    return each_array(lambda array: backend.put(array, draw.pick(*layouts), draw.rng), value)


@pytest.mark.parametrize("label", CASES)
def test_operator_matches_float64(backend, draws, label):
    make, name, torch_only = CASES[label]
    function = getattr(pc, name)
    for draw in draws:
        args, options = make(draw, name)
        expected = (by_torch if torch_only else by_numpy)(name, args, options)
        arrays = scatter(backend, draw, args)
        if "transpose" in name and not backend.is_cpu and expected.size:
            with pytest.raises(NotImplementedError, match="CUDA has no transposed convolution"):
                function(*arrays, **options)
            continue
        for _ in range(2):  # A miss, then a hit.
            backend.check(function(*arrays, **options), expected)
        out = scatter(backend, draw, np.full(expected.shape, np.nan))
        assert function(*arrays, **options, out=out) is out
        backend.check(out, expected)


@pytest.mark.parametrize("label", [label for label, case in CASES.items() if not case[2]])
def test_numpy_reference_agrees_with_pytorch(label):
    """So the argument names and their meanings are PyTorch's."""
    make, name, _ = CASES[label]
    for seed in range(5):
        args, options = make(Draw(seed), name)
        if options.get("dim", 0) is None:
            options["dim"] = tuple(range(args[0].ndim))
        np.testing.assert_allclose(
            by_numpy(name, args, options), by_torch(name, args, options), atol=1e-9
        )


ACTIVATIONS = {
    None: lambda x: x,
    "relu": reference.relu,
    "gelu": reference.gelu,
    "gelu_tanh": lambda x: reference.gelu(x, "tanh"),
    "silu": reference.silu,
    ("leaky_relu", 0.25): lambda x: reference.leaky_relu(x, 0.25),
    ("clamp", -40, 60): lambda x: reference.clamp(x, -40, 60),
}
LAYERS = {"Linear": "linear"} | {
    f"Conv{kind}{n}d": f"conv{'_transpose' * bool(kind)}{n}d"
    for kind in ("", "Transpose")
    for n in (1, 2, 3)
}


@pytest.mark.parametrize("layer_name", LAYERS)
def test_layer_fuses_bias_residual_and_activation(backend, draws, layer_name):
    make, name, torch_only = CASES[LAYERS[layer_name]]
    if torch_only and not backend.is_cpu:
        pytest.skip("CUDA has no transposed convolution")
    for draw in draws:
        args, options = make(draw, name)
        product = (by_torch if torch_only else by_numpy)(name, args, options)
        activation, residual = draw.pick(*ACTIVATIONS), draw.maybe(*product.shape)
        total = product + (0 if residual is None else residual)
        x, weight, bias, residual = scatter(backend, draw, (*args, residual))
        layer = getattr(pc, layer_name)(weight, bias, activation=activation, **options)
        out = scatter(backend, draw, np.full(product.shape, np.nan))
        for result in (layer(x, residual), layer(x, residual), layer(x, residual, out=out)):
            backend.check(result, ACTIVATIONS[activation](total), scale=total)


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "linear"])
def test_backward_matches_autograd(backend, draws, name):
    torch = pytest.importorskip("torch")
    backward = pc.linear_backward if name == "linear" else pc.conv_backward
    if name != "linear" and not backend.is_cpu:
        x = backend.put(np.ones((1, 1, 1)))
        for mask in ((True, False, False), (False, True, False)):
            with pytest.raises(NotImplementedError, match=r"CUDA has no .*conv_backward"):
                backward(x, x, x, output_mask=mask)
        return
    for draw in draws:
        case = (
            CASES[name][0](draw, name)
            if name == "linear"
            else convolution(draw, int(name[4]), unbatched=False)
        )
        (x, weight, _), options = case
        leaves = [torch.tensor(a, requires_grad=True) for a in (x, weight, np.zeros(len(weight)))]
        y = getattr(torch.nn.functional, name)(*leaves, **options)
        grad = draw.array(*y.shape)
        y.backward(torch.tensor(grad))
        results = backward(*scatter(backend, draw, (grad, x, weight)), **options)
        for result, leaf in zip(results, leaves, strict=True):
            backend.check(result, leaf.grad.numpy())


@pytest.mark.parametrize("name", ["avg_pool2d", "max_pool2d"])
@pytest.mark.parametrize(("kernel", "padding"), [(100_000, 0), ((100_000, 3), (0, 1))])
def test_a_kernel_far_larger_than_its_input(backend, name, kernel, padding):
    args, options = (Draw(0).array(2, 300, 5, 7), kernel), {"padding": padding, "ceil_mode": True}
    result = getattr(pc, name)(*each_array(backend.put, args), **options)
    backend.check(result, by_torch(name, args, options))
