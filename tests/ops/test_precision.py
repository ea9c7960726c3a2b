"""`Linear` in int8 and bfloat16, beside float64."""

import copy
import functools
import pickle

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.protocol import Supply
from primitive_cache.caching.context import current
from primitive_cache.dispatch import plans
from primitive_cache.ir.key import Key, LinearOptions, Operand
from support import python

# The root mean square of the error, over that of the result.
BOUNDS = {"int8": 0.022, "bfloat16": 0.004}
needs_int8 = pytest.mark.skipif("int8" not in library.load().precisions, reason="it needs AVX2")


def draw(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def kernels(x, weight, precision):
    options = LinearOptions(packed=True, precision=precision)
    forms = Operand.of(x), Operand.of(weight), None, None
    key = Key("linear", options, library.load().team_size(), forms)
    return plans.create(key, plans.describe(key), Supply()).implementation


@pytest.mark.parametrize("seed", range(24))
def test_any_size_is_near_float64_and_runs_on_fast_kernels(precision, seed):
    rng = np.random.default_rng(seed)
    outputs, inputs = int(rng.integers(128, 400)), int(rng.choice([64, 65, 100, 384, 1000, 2500]))
    rows = [(), (1,), (outputs,), (3, int(rng.integers(1, 90)))][seed % 4]
    shapes = (outputs, inputs), outputs, (*rows, inputs), (*rows, outputs)
    weight, bias, x, residual = draw(seed, *shapes)
    bias, residual = (each if rng.random() < 0.6 else None for each in (bias, residual))
    activation = [None, "relu", ("leaky_relu", 0.5)][seed % 3]
    layer = pc.Linear(weight, bias, activation=activation, precision=precision)
    exact = x.astype("f8") @ weight.T + sum(each for each in (bias, residual) if each is not None)
    exact = np.where(exact > 0, exact, exact * [1, 0, 0.5][seed % 3])
    result = layer(x, residual)
    assert result.dtype == np.float32 and 1e-4 < error(result, exact) < BOUNDS[precision]
    names, lib = kernels(x, weight, precision), library.load()
    is_fused = lib.isa == "avx512_core_bf16" and lib.version < (3, 4)
    assert "ref" not in names and not (is_fused and names.count("binary") > 1)


@needs_int8
def test_a_row_gives_the_same_bits_in_any_batch():
    weight, bias, x = draw(0, (256, 384), 256, (300, 384))
    x *= np.logspace(-20, 20, 300, dtype="f4")[:, None]
    layer = pc.Linear(weight, bias, precision="int8")
    whole = layer(x)
    for start, count in (
        (0, 1),
        (150, 1),
        (151, 1),
        (152, 13),
        (148, 3),
        (140, 17),
        (100, 77),
        (99, 201),
    ):
        rows = slice(start, start + count)
        np.testing.assert_array_equal(layer(x[rows]), whole[rows])
    exact = x.astype("f8") @ weight.T + bias
    assert max(map(error, whole, exact)) < 1.5 * BOUNDS["int8"]


@needs_int8
def test_the_largest_products_do_not_saturate():
    """Without VNNI, two products are added in 16 bits. One value in a block fills its range."""
    x = np.zeros((2, 512), "f4")
    x[:, ::32] = [[1], [-1]]
    result = pc.Linear(np.tile(x, (64, 1)), precision="int8")(x)
    np.testing.assert_allclose(result, np.tile([[16, -16], [-16, 16]], 64), rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 2, 40])
@pytest.mark.parametrize("sign", [1, -1])
@needs_int8
def test_no_two_weights_saturate_together(rows, sign):
    """After the rotation, every input is the largest byte, and an output has any two weights."""
    signs = functools.reduce(np.kron, [[[1, 1], [1, -1]]] * (4 if library.load().has_vnni else 5))
    rotation = np.kron(np.eye(64 // len(signs)), signs) / len(signs) ** 0.5
    first, second = np.eye(64)[np.array(np.triu_indices(64, 1))]
    weight, x = sign * (first + second) @ rotation, np.ones((rows, 64)) @ rotation
    result = pc.Linear(weight.astype("f4"), precision="int8")(x.astype("f4"))
    np.testing.assert_allclose(result, 2 * sign, rtol=0.01)


@needs_int8
def test_weights_keep_more_than_seven_bits():
    """These inputs are not rounded, since each rotates to a block of equal magnitudes."""
    (weight,), x = draw(8, (256, 384)), np.eye(384, dtype="f4")
    assert error(pc.Linear(weight, precision="int8")(x), weight.T) < 0.011  # Seven give 0.014.


@needs_int8
def test_a_few_large_inputs_do_not_drown_the_rest():
    weight, x = draw(1, (128, 384), (20, 384))
    x[:, 7], weight[:, 7] = 60, 0
    assert (
        error(pc.Linear(weight, precision="int8")(x), x.astype("f8") @ weight.T) < 0.07
    )  # Unrotated: 0.14


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_show_in_their_row_alone(precision, value, activation):
    weight, bias, x = draw(2, (128, 200), 128, (200, 200))
    layer = pc.Linear(weight, bias, activation=activation, precision=precision)
    clean = layer(x)
    x[range(0, 200, 2), range(0, 200, 2)] = value
    result = layer(x)
    np.testing.assert_allclose(result[1::2], clean[1::2], atol=1e-4)
    assert (~np.isfinite(result[::2])).any(1).all()
    assert np.isnan(result[::2]).all() or not np.isnan(value)


def test_a_weight_that_is_not_finite_shows_in_its_output_alone(precision):
    weight, x = draw(3, (128, 64), (5, 64))
    weight[3, 1], weight[70, 63], weight[9] = np.nan, np.inf, 0
    result = pc.Linear(weight, precision=precision)(x)
    assert [*np.flatnonzero(~np.isfinite(result).all(0))] == [3, 70]
    assert not np.isfinite(result[:, [3, 70]]).any() and not result[:, 9].any()


def test_a_row_of_zeros_gives_the_bias(precision):
    weight, bias = draw(4, (128, 3000), 128)
    result = pc.Linear(weight + 1, bias, precision=precision)(np.zeros((2, 3000), "f4"))
    np.testing.assert_array_equal(result, [bias, bias])


def test_views_empty_batches_and_out(precision):
    weight, x = draw(5, (128, 64), (64, 40))
    layer, out = pc.Linear(weight.T.copy().T, precision=precision), np.empty((128, 20), "f4").T
    assert layer(x.T[::-2], out=out) is out
    np.testing.assert_array_equal(out, layer(x.T[::-2].copy()))
    assert layer(x.T[:0]).shape == (0, 128)


def test_it_is_one_lookup_and_packs_a_smaller_copy(precision):
    weight, x = draw(6, (512, 512), (9, 512))
    plain, lowered = pc.Linear(weight), pc.Linear(weight, precision=precision)
    before = pc.memory().weights.current
    lowered(x), lowered(x)
    assert pc.memory().weights.current - before < weight.nbytes * (
        0.27 if precision == "int8" else 0.52
    )
    assert error(plain(x), x.astype("f8") @ weight.T) < 1e-6
    assert (pc.stats().hits, pc.stats().misses, len(current().slots)) == (1, 2, 2)


def test_copies_and_new_weights_keep_the_precision(precision):
    weight, x = draw(7, (128, 64), (4, 64))
    layer = pc.Linear(weight, precision=precision)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        np.testing.assert_array_equal(other(x), layer(x))
        assert precision in repr(other)
        other.weight = 2 * weight
        np.testing.assert_array_equal(other(x), 2 * layer(x))


def test_a_small_layer_stays_in_float32(precision):
    weight, x = draw(8, (8, 500), (4, 500))
    assert error(pc.Linear(weight, precision=precision)(x), x.astype("f8") @ weight.T) < 1e-6


@pytest.mark.parametrize("given", ["int4", "INT8", np.int8, 8, ["int8"]])
def test_an_unknown_precision_is_refused(given):
    with pytest.raises(ValueError, match="'float32', 'bfloat16' or 'int8'"):
        pc.Linear(np.ones((2, 2), "f4"), precision=given)


@pytest.mark.parametrize(("isa", "asked"), [("AVX2", "bfloat16"), ("AVX", "int8")])
def test_a_cpu_that_cannot_gain_warns_once_and_stays_exact(isa, asked):
    code = f"""
        weight, x = rand(256, 256), rand(3, 256)
        for _ in range(2):
            layer = pc.Linear(weight, precision="{asked}")
        np.testing.assert_allclose(layer(x), x.astype("f8") @ weight.T, atol=1e-3)
    """
    errors = python(code, ONEDNN_MAX_CPU_ISA=isa, PYTHONWARNINGS="default").stderr
    assert errors.count(f"stays in float32, because {asked} is faster only with") == 1
