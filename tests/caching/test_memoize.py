from types import SimpleNamespace

import numpy as np
import pytest

import primitive_cache as pc


def test_cached_keys_are_typed_and_include_the_function(cache):
    first = pc.cached(cache)(lambda value, scale=1: repr(value * scale))
    second = pc.cached()(lambda value: "second")
    assert [first(1), first(1.0), second(1), first(1, scale=2), first(1)] == [
        "1",
        "1.0",
        "second",
        "2",
        "1",
    ]
    assert (cache.stats().misses, cache.stats().hits) == (4, 1)
    with pytest.raises(TypeError, match="@cached"):
        pc.cached(first)
    with pytest.raises(TypeError, match="only once"):
        pc.cached()(lambda: (yield))


def test_arrays_count_against_the_byte_limit():
    cache = pc.PrimitiveCache(max_bytes=1000)
    table = pc.cached(cache)(lambda n: np.full(50, n, np.int64))
    assert [table(n)[0] for n in range(5)] == [0, 1, 2, 3, 4]
    assert (len(cache), cache.stats().nbytes, cache.stats().peak_nbytes) == (2, 800, 800)


@pytest.mark.parametrize(
    ("value", "nbytes", "counted"),
    [
        (SimpleNamespace(nbytes=np.int64(7)), None, 7),
        (SimpleNamespace(nbytes=7), 0, 0),
        (SimpleNamespace(nbytes=7), 100, 100),
        ("text", len, 4),
        ("text", None, 0),
        (None, None, 0),
        (SimpleNamespace(nbytes=float("nan")), None, 0),
        (SimpleNamespace(nbytes=-1), None, 0),
        (np.ndarray, None, 0),
    ],
)
def test_a_results_size(cache, value, nbytes, counted):
    function = pc.cached(nbytes=nbytes)(lambda: value)
    assert function() is function() is value
    assert (cache.stats().nbytes, cache.stats().hits) == (counted, 1)


@pytest.mark.parametrize("nbytes", [-1, 0.5, "1MB", lambda value: -1])
def test_a_bad_size_is_named(nbytes):
    with pytest.raises((TypeError, ValueError), match="nbytes"):
        pc.cached(nbytes=nbytes)(lambda: 1)()
