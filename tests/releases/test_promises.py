"""Programs written against a release keep working, and what they stored keeps opening."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.bench import simulate
from support import releases

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.jsonl"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def release(request):
    return request.param


def promised(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_public_name_takes_what_it_took(release):
    pytest.importorskip("torch")
    present = releases.signatures()
    for name, parameters in promised(release / "signatures.jsonl"):
        assert name in present
        if parameters is not None:
            assert present[name][: len(parameters)] == parameters, name
            added = present[name][len(parameters) :]
            assert all(default or kind.startswith("VAR_") for _, kind, default in added), name


def test_stats_that_the_first_release_pickled_open(cache):
    data = pickle.dumps(cache.stats(), 0).replace(b".caching.ledger", b".ledger")
    assert b"cprimitive_cache.ledger\n" in data and pickle.loads(data) == cache.stats()


def test_every_flag_is_there(release):
    assert set(promised(release / "flags.jsonl")) - releases.flags() == set()


def test_every_json_field_is_there_with_its_type(release):
    assert set(promised(release / "json.jsonl")) - releases.json_fields() == set()


def test_a_recording_of_every_operator_warms_the_same_calls(release, cache):
    recorded = simulate(release / "operators.jsonl", policy="lru", size=-1)
    assert pc.warm(release / "operators.jsonl") == recorded["distinct"] > 30
    releases.call_every_operator()
    assert (cache.stats().misses, cache.stats().hits) == (recorded["distinct"], recorded["lookups"])


def test_pickled_layers_answer_as_their_functions(release):
    stored = pickle.loads((release / "layers.pickle").read_bytes())
    for layer, (kind, function, arguments, x) in zip(stored, releases.layers(), strict=True):
        assert type(layer) is kind and "activation='tanh'" in repr(layer)
        np.testing.assert_allclose(layer(x), np.tanh(function(x, *arguments)), atol=1e-5)


def test_saved_models_answer_as_eager_and_on_our_kernels(release):
    torch = pytest.importorskip("torch")
    from primitive_cache.torch import summary
    from support.torches import compare

    fused, unfused = torch.load(release / "models.pt", weights_only=False)
    (eager := releases.model()).load_state_dict(fused.state_dict())
    assert re.search("fused conv.* batch norm . activation", summary(fused), re.IGNORECASE)
    planned = "[conv+relu max_pool conv+add conv mul gelu linear]"
    for stored, ours in ((fused, planned), (unfused, "conv conv conv linear")):
        compare(stored, eager, torch.randn(2, 4, 6, 6), ours=ours)


def stored(name):
    return pytest.mark.parametrize(
        "path", sorted(Path(__file__).parent.glob(f"*/{name}")), ids=lambda path: path.parent.name
    )


@stored("frozen.pt")
def test_a_saved_frozen_model_answers_as_eager_and_on_our_kernels(path):
    torch = pytest.importorskip("torch")
    from support.torches import compare

    frozen = torch.load(path, weights_only=False)
    (eager := releases.large_model()).load_state_dict(frozen.state_dict())
    compare(frozen, eager, torch.randn(1, 64, 4, 20), ours=2)


@stored("plans.jsonl")
def test_a_recording_of_plans_warms_the_same_calls(path, cache):
    pytest.importorskip("torch")
    distinct = simulate(path, policy="lru", size=-1)["distinct"]
    assert pc.warm(path) == distinct >= 8
    assert max(releases.call_plans()) < 1e-4
    assert cache.stats().misses == distinct
