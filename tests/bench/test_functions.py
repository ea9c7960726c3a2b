"""`--model module:function`."""

import json
import random

import cachetools
import pytest

from support.logs import command

MODULE = """
import os, sys
import numpy as np
import primitive_cache as pc

@pc.cached()
def compiled(*shape):
    return shape

def named(batch, seq_len, unused=None):
    print("chatter")
    compiled(batch, seq_len)

@pc.cached(pc.PrimitiveCache(size=4))
def own_cache(batch, seq_len): ...

def anything(**columns):
    assert list(columns) == ["batch", "seq_len"], columns
    compiled(*columns.values())

def operators(seq_len):
    pc.relu(np.ones(seq_len, "f4"))

def pytorch(batch, seq_len):
    import torch
    torch.conv1d(torch.ones(batch + 1, 64, 400 + seq_len), torch.ones(64, 64, 3))

def raises(timestamp, seq_len):
    compiled(1 / (timestamp - 2.5))

def exits(timestamp):
    if timestamp > 2:
        os._exit(7)

def idle(batch): ...

def other(width): ...
"""


@pytest.fixture
def run(tmp_path):
    rng = random.Random(0)
    shapes = [(rng.randint(1, 4), rng.randint(5, 30)) for _ in range(300)]
    lines = (f"{at}.5,{batch},{length}\n" for at, (batch, length) in enumerate(shapes))
    (tmp_path / "sizes.csv").write_text("Timestamp,Batch,Seq Len\n" + "".join(lines))
    (tmp_path / "mine.py").write_text(MODULE)

    def run(function, *options, name="bench"):
        model = function if ":" in function else f"mine:{function}"
        return command(name, "sizes.csv", "--model", model, *options, cwd=tmp_path, text=True)

    run.shapes = shapes
    return run


def lru_misses(keys, size):
    cache = cachetools.LRUCache(size)
    return sum(cache.setdefault(key, at) == at for at, key in enumerate(keys))


LRU = "--policy", "lru", "--size", "16", "--json"


@pytest.mark.parametrize("function", ["named", "anything", "own_cache", "mine.py:named"])
def test_one_lookup_a_row_gives_cachetools_counts(run, function):
    done = run(function, *LRU)
    row = json.loads(done.stdout)[1]
    assert (row["lookups"], row["misses"]) == (300, lru_misses(run.shapes, 16))
    assert "row 1 of 300" in done.stderr and "Took Batch and Seq Len" in done.stderr
    assert row["mode"] == "simulated"  # Only the function can create its own values.


def test_our_operators_run_live(run):
    row = json.loads(run("operators", *LRU, "--rows", "100").stdout)[1]
    expected = lru_misses([length for _, length in run.shapes[:100]], 16)
    assert (row["mode"], row["misses"], row["unbuilt_lookups"]) == ("live", expected, 0)


def test_pytorchs_lookups_are_the_stream(run):
    pytest.importorskip("torch")
    (advice,) = json.loads(run("pytorch", "--json", name="advise").stdout)
    assert advice["framework"] == "pytorch" and advice["distinct"] >= len(set(run.shapes))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("raises", "row 3 (line 4): mine:raises(timestamp=2.5, seq_len="),
        ("exits", "row 3 (line 4): mine:exits ended with status 7"),
        ("idle", "made no lookup in 300 rows"),
        ("other", "takes (width), but gets the columns as keywords: Timestamp, Batch and Seq Len"),
        ("absent", "failed to load"),
        ("nowhere:f", "failed to load"),
    ],
)
def test_a_failure_names_its_row_or_cause(run, function, message):
    done = run(function)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
