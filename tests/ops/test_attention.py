"""Attention beyond the random cases of `test_values.py`: many blocks, long inputs, bad calls."""

import tracemalloc

import numpy as np
import pytest

import primitive_cache as pc
from support import python, reference
from support.cases import Draw

attention = pc.scaled_dot_product_attention


@pytest.mark.parametrize("kind", ["none", "causal", "boolean", "added", "padding"])
@pytest.mark.parametrize(("rows", "keys"), [(1, 1100), (129, 300), (300, 130)])
def test_many_blocks(backend, kind, rows, keys):
    heads = 6 if backend.is_cpu else 2
    d = Draw(0)
    q, k, v = d.array(2, rows, heads, 4), *(d.array(2, keys, heads // 2, n) for n in (4, 3))
    added = d.array(heads, rows, keys)
    added[1, -1] = -np.inf
    mask = {"boolean": added > 0, "added": added, "padding": d.array(2, 1, 1, keys) > 0}.get(kind)
    options = {"is_causal": kind == "causal", "enable_gqa": True}
    expected = reference.scaled_dot_product_attention(
        *(a.swapaxes(1, 2) for a in (q, k, v)), mask, **options
    )
    arrays = [backend.put(a).transpose(0, 2, 1, 3) for a in (q, k, v)]
    backend.check(
        attention(*arrays, mask if mask is None else backend.put(mask), **options), expected
    )


def test_one_query_serves_a_batch_of_keys(backend):
    q, k, v = (Draw(0).array(*shape) for shape in ((5, 8), (3, 2, 9, 8), (2, 9, 4)))
    expected = reference.scaled_dot_product_attention(q, k, v)
    backend.check(attention(*map(backend.put, (q, k, v))), expected)


def test_a_nan_key_spoils_only_the_rows_that_see_it(backend):
    x, key = Draw(0).array(2, 20, 8), Draw(1).array(2, 20, 8)
    key[1, 12, 0] = np.nan
    expected = reference.scaled_dot_product_attention(x, key, x, is_causal=True)
    assert np.isnan(expected).sum() == 8 * 8
    backend.check(attention(*map(backend.put, (x, key, x)), is_causal=True), expected)


@pytest.mark.parametrize("is_causal", [False, True])
def test_memory_does_not_grow_with_the_square(is_causal):
    x = np.ones((6000, 4), np.float32)
    mask = None if is_causal else np.broadcast_to(np.ones(len(x), bool), (len(x), len(x)))
    tracemalloc.start()
    try:
        result = attention(x, x, x, mask, is_causal=is_causal)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(result, 1, rtol=1e-4)
    assert peak < 4 * len(x) ** 2 / 20


def test_a_growing_length_creates_few_primitives_by_onednns_own_count():
    log = python(
        """
        q, cached = rand(1, 4, 1, 8), rand(1, 2, 2000, 8)
        for n in range(1, 2001):
            pc.scaled_dot_product_attention(q, cached[:, :, :n], cached[:, :, :n], enable_gqa=True)
        """,
        ONEDNN_VERBOSE="2",
    ).stdout
    assert 2 < log.count("create:cache_miss") <= 150


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4,), (3, 4), (3, 4)], {}, "at least 2 dimensions"),
        ([(2, 4), (3, 5), (3, 4)], {}, "end in one size"),
        ([(2, 4), (3, 4), (2, 4)], {}, "one length"),
        ([(4, 2, 4), (2, 3, 4), (2, 3, 4)], {}, "enable_gqa"),
        ([(3, 2, 4), (2, 3, 4), (2, 3, 4)], {"enable_gqa": True}, "divide the 3"),
        ([(2, 4), (3, 4), (3, 4), (3, 2)], {}, "attn_mask of shape"),
        ([(2, 4), (3, 4), (3, 4), (2, 3)], {"is_causal": True}, "must be None"),
        ([(2, 4), (3, 4), (3, 4)], {"dropout_p": 0.1}, "dropout_p"),
    ],
)
def test_a_bad_call_names_its_cause(shapes, options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        attention(*(np.ones(shape, np.float32) for shape in shapes), **options)


def test_no_keys_give_zeros():
    none = np.ones((0, 4), np.float32)
    assert attention(np.ones((2, 4), np.float32), none, none).tolist() == [[0] * 4] * 2


@pytest.mark.parametrize("scale", [0.0, 1e-46])
def test_a_scale_of_zero_gives_the_mean_whatever_ran_before(scale):
    x = np.random.default_rng(0).standard_normal((2, 200, 16), np.float32)
    pc.scaled_dot_product_attention(x * np.nan, x, x)
    result = pc.scaled_dot_product_attention(x, x, x, scale=scale)
    np.testing.assert_allclose(result, np.broadcast_to(x.mean(1)[:, None], x.shape), atol=1e-6)


def test_a_mask_of_integers_and_a_dropout_of_arrays_are_named():
    x = np.ones((3, 4), np.float32)
    with pytest.raises(TypeError, match=r"attn_mask has dtype int64.*astype\(bool\)"):
        pc.scaled_dot_product_attention(x, x, x, np.ones((3, 3), np.int64))
    with pytest.raises(TypeError, match="dropout_p"):
        pc.scaled_dot_product_attention(x, x, x, dropout_p=np.ones(3))
