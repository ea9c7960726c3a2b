"""Seeded streams, each hard for some policy. Their keys are small convolutions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from primitive_cache.backends.onednn import footprint
from primitive_cache.bench.streams.stream import Ints, Stream


def _zipf(rng: Generator, keys: int, count: int) -> Ints:
    weights = 1 / np.arange(1, keys + 1)
    return rng.choice(keys, count, p=weights / weights.sum())


def _phases(rng: Generator) -> Ints:
    return np.concatenate([rng.integers(0, 230, 5000) + 230 * phase for phase in range(12)])


def _requests(rng: Generator) -> Ints:
    """A request's shape mostly repeats the previous one's, and is otherwise any of forty."""
    shapes = rng.integers(0, 40, 400)[
        np.maximum.accumulate(np.arange(400) * (rng.random(400) < 0.3))
    ]
    return (shapes[:, None] * 150 + np.arange(150)).ravel()


#: name: a description, and the keys
PATTERNS: dict[str, tuple[str, Callable[[Generator], Ints]]] = {
    "zipf": (
        "5,000 keys, the nth 1/n as popular as the first",
        lambda rng: _zipf(rng, 5000, 60_000),
    ),
    "loop": ("a loop of 300 keys, just above size 256", lambda _: np.arange(60_000) % 300),
    "no-reuse": ("no key ever returns", lambda _: np.arange(20_000)),
    "phases": ("12 phases, each with 230 keys of its own", _phases),
    "drift": (
        "popular keys that slowly give way to new ones",
        lambda rng: (
            np.arange(60_000) // 20 + np.minimum(rng.exponential(120, 60_000), 2000).astype(int)
        ),
    ),
    "repeated-request": ("requests of 150 primitives, which mostly repeat the last one", _requests),
}


def _identity(key: int) -> str:
    height, width = 4 + key % 64, 4 + key // 64
    maps = "f32::blocked:acdb::f0"
    return (
        f"cpu,convolution,jit,forward_inference,src:{maps} wei:f32:a:blocked:any::f0 dst:{maps},,"
        f"alg:convolution_direct,mb1_ic8oc8_ih{height}oh{height}kh3sh1dh0ph1_iw{width}ow{width}kw3sw1dw0pw1"
    )


def make(name: str, seed: int = 0) -> Stream:
    rng = np.random.default_rng(seed)
    drawn = PATTERNS[name][1](rng)
    # Number keys by first appearance, so that a number tells a policy nothing of the future.
    _, firsts, inverse = np.unique(drawn, return_index=True, return_inverse=True)
    ids = np.argsort(np.argsort(firsts))[inverse]
    costs = rng.lognormal(np.log(3e-4), 0.5, len(firsts))
    nbytes = np.full(len(ids), footprint.of_primitive("convolution", "jit"))
    return Stream(name, ids, costs[ids], nbytes, [_identity(key) for key in range(len(firsts))])
