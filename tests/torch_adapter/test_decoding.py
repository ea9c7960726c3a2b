"""A decoder's cache grows in place, and nothing that the caller does with it can tell."""

import copy
import pickle

import pytest
import torch
import transformers

from primitive_cache.torch import optimize, stats
from primitive_cache.torch.runtime import caches

SIZES = {"vocab_size": 90, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
SIZES |= {"initializer_range": 0.3}
DECODERS = {
    "grouped": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "sliding": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**SIZES, sliding_window=6)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=90, n_embd=32, n_layer=2, n_head=4, pad_token_id=0)
    ),
    "crossed": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=90, d_model=32, d_kv=8, d_ff=48, num_layers=2, decoder_start_token_id=0
        )
    ),
}


@pytest.fixture(autouse=True)
def small_rooms(monkeypatch):
    monkeypatch.setattr(caches, "LEAST_BYTES", 0)
    monkeypatch.setattr(caches, "_LEAST_ROOM", 4)


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = DECODERS["grouped"]().eval()
    return optimize(model), model


def tensors(cache):
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [x for layer in layers for x in (layer.keys, layer.values)]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def decode(model, cache=None, count=3):
    for at in range(count):
        tokens = torch.full((2, 1), at + 5) if cache else torch.arange(1, 11).view(2, 5)
        result = model(tokens, None, None, cache)
        (cache,) = (value for value in result.values() if isinstance(value, transformers.Cache))
    return result.logits, cache


@pytest.mark.parametrize("kind", DECODERS)
def test_generate_gives_eagers_logits_and_cache_with_padding_and_beams(kind):
    fast = optimize(model := DECODERS[kind]().eval())
    mask = (torch.arange(7) >= torch.tensor([[0], [3]])).long()
    tokens = torch.randint(3, 90, mask.shape) * mask
    for beams in 1, 3:
        options = {"max_new_tokens": 14, "min_new_tokens": 14, "num_beams": beams}
        options |= {"output_logits": True, "return_dict_in_generate": True, "attention_mask": mask}
        ours, theirs = (each.generate(tokens, **options) for each in (fast, model))
        close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits))
        kept = [v for r in (ours, theirs) for v in r.values() if isinstance(v, transformers.Cache)]
        close(*map(tensors, kept))
    assert "appended" in str(stats(fast)["within_plans"])
    assert not stats(fast)["fallbacks"]


@pytest.mark.parametrize("kind", ["grouped", "gpt2"])
def test_beams_and_a_cache_of_one_token_need_no_graphs_of_their_own(kind):
    fast, counts = optimize(model := DECODERS[kind]().eval()), []
    for lengths, beams in ((7, 4), 1), ((7,), 1), ((7,), 3), ((1,), 1):
        mask = (torch.arange(lengths[0], 0, -1) <= torch.tensor(lengths)[:, None]).long()
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": beams}
        options |= {"output_logits": True, "return_dict_in_generate": True, "attention_mask": mask}
        tokens = torch.randint(3, 90, mask.shape) * mask
        close(*(each.generate(tokens, **options).logits for each in (fast, model)))
        counts.append(len(stats(fast)["captures"]))
    assert counts[2] == counts[1] and counts[3] <= counts[2] + 1
    assert not stats(fast)["fallbacks"]


def test_layers_whose_caches_were_equal_may_part(pair):
    def story(model):
        _, cache = decode(model)
        cache.layers[1].crop(-2)
        return decode(model, cache, 1)[0], tensors(cache)

    with torch.no_grad():
        close(*map(story, (optimize(pair[1]), pair[1])))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_token_is_one_plan_and_copies_no_cache(pair, mode):
    fast, _ = pair
    with mode():
        _, cache = decode(fast)
        before, plans = [x.data_ptr() for x in tensors(cache)], stats(fast)["plans"]
        decode(fast, cache, 2)
    assert [x.data_ptr() for x in tensors(cache)] == before
    assert stats(fast)["plans"] == plans + 2


def _kept(model, cache, view):
    kept = list(map(view, tensors(cache)))
    decode(model, cache, 1)
    before = [x.clone() for x in tensors(cache)]
    for x in kept:
        x.mul_(3)
    close(tensors(cache), before)
    for x in tensors(cache):
        x.add_(1)
    return kept, cache


def _forked(model, cache):
    other = copy.copy(cache)
    other.layers = list(map(copy.copy, cache.layers))
    decode(model, cache, 1)
    model(torch.full((2, 1), 77), None, None, other)
    return tensors(other), cache


def _cropped(model, cache):
    kept = tensors(cache)
    cache.crop(-2)
    return kept, cache


USES = {
    "kept": lambda model, cache: _kept(model, cache, lambda x: x),
    "viewed": lambda model, cache: _kept(model, cache, lambda x: x[:, :, 1:]),
    "exported": lambda model, cache: _kept(model, cache, lambda x: torch.from_numpy(x.numpy())),
    "forked": _forked,
    "cropped": _cropped,
    "cropped and dropped": lambda model, cache: (cache.crop(-2), cache),
    "reordered": lambda model, cache: (cache.reorder_cache(torch.tensor([1, 1])), cache),
    "copied": lambda model, cache: (tensors(cache), copy.deepcopy(cache)),
    "pickled": lambda model, cache: (tensors(cache), pickle.loads(pickle.dumps(cache))),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_caller_may_do_with_a_cache_what_it_would_with_eagers(pair, use, mode):
    def story(model):
        kept, cache = use(model, decode(model)[1])
        return kept, decode(model, cache, 7)[0], tensors(cache)

    with mode():
        close(*map(story, pair))
    assert not stats(pair[0])["fallbacks"]


def test_a_cache_from_inference_mode_goes_on_outside_it(pair):
    def story(model):
        with torch.inference_mode():
            _, cache = decode(model)
        with torch.no_grad():
            return decode(model, cache)[0], [x.is_inference() for x in tensors(cache)]

    close(*map(story, pair))
