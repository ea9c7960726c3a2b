"""Python's own numbers in `forward`: arithmetic on sizes, and random draws."""

import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from primitive_cache.torch import optimize
from support.torches import TwoLines, assert_same, compare

SIZES = [
    "int(n / 2)",
    "int(n * 0.75)",
    "math.ceil(n / 4) * 4 - n + 2",
    "math.floor(n / 3)",
    "round(n / 2)",
    "int(n * 0.7 * 0.1) + 2",
    "math.ceil(n * 0.1 * 3)",
    "int(math.sqrt(n))",
    "max(n - 9, 3) + -n % 3",
]


@pytest.mark.parametrize("formula", SIZES)
def test_a_size_that_is_rounded(formula):
    size = eval(f"lambda n: {formula}", {"math": math})

    def body(m, x):
        count = size(x.shape[1])
        y = m.b(m.a(x)[:, :count].reshape(-1, 4)).sum(0) + count
        return y + functional.pad(x, (0, 0, 0, count)).mean(1)

    fast = optimize(model := TwoLines(body).eval())
    for length in (9, 10, 17, 30, 100):
        compare(fast, model, torch.randn(2, length, 4), ours=2)


@pytest.mark.filterwarnings("ignore:little or nothing")
@pytest.mark.parametrize(
    "draw",
    [lambda: random.uniform(0.5, 1.5), lambda: torch.from_numpy(np.random.rand(4)).float()],
    ids=["random", "numpy"],
)
def test_random_numbers_are_those_of_eager(draw):
    fast, results = optimize(model := TwoLines(lambda m, x: m.a(x) * draw()).eval()), []
    for each in (fast, model):
        random.seed(0), np.random.seed(0)
        with torch.no_grad():
            results.append([each(torch.ones(2, 4)) for _ in range(3)])
    assert_same(*results)
