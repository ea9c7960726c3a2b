"""Real architectures beside their eager selves, and the recipes of the docs."""

import re

import pytest
import torch

import primitive_cache as pc
from primitive_cache.torch import optimize, summary
from support import ROOT, python
from support.torches import assert_same

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODERS = {"gpt2": {}, "llama": {"num_key_value_heads": 2, "intermediate_size": 96}}


@pytest.mark.parametrize("kind", DECODERS)
def test_generate_scores_alike_and_later_tokens_create_nothing(kind):
    options = SMALL | DECODERS[kind] | {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=True, **options)
    fast = optimize(model := transformers.AutoModelForCausalLM.from_config(config).eval())
    assert fast.lm_head.weight is fast.get_input_embeddings().weight
    prompt, misses = torch.randint(1, 99, (2, 7)), []
    prompt[0, :2] = 0
    for count in (4, 30):
        options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
        ours, theirs = (m.generate(prompt, **options).logits for m in (fast, model))
        assert_same(torch.stack(ours), torch.stack(theirs))
        misses.append(pc.stats().misses)
    assert 0 < misses[0] == misses[1] and "and 0 single layers" in summary(fast)


def test_an_encoder_with_padding_and_hidden_states():
    config = transformers.BertConfig(**SMALL, intermediate_size=96)
    fast = optimize(model := transformers.BertModel(config).eval())
    for length, is_verbose in ((5, False), (40, False), (23, False), (9, True)):
        tokens = torch.randint(1, 99, (3, length)).tril(3)
        options = {"attention_mask": tokens != 0, "output_hidden_states": is_verbose}
        with torch.inference_mode():
            assert_same(dict(fast(tokens, **options)), dict(model(tokens, **options)))
    assert re.search(r"ran [3-9] plans", summary(fast))


def test_a_first_call_that_asks_for_hidden_states_does_not_end_the_capture():
    model = transformers.BertModel(transformers.BertConfig(**SMALL, intermediate_size=96)).eval()
    fast, ids, fallbacks = optimize(model), torch.randint(1, 99, (1, 7)), []
    with torch.no_grad():
        for is_asked in (True, True, False, True):
            assert_same(*(m(ids, output_hidden_states=is_asked).to_tuple() for m in (fast, model)))
            fallbacks.append(re.findall("fell back.*", summary(fast)))
    assert fallbacks[0] == fallbacks[-1]


_COUNT_A_WORKERS_CAPTURES = """
def captures(text):
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    answer(text)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"] - before

with multiprocessing.get_context("fork").Pool(1) as pool:
    print("a worker captured", pool.apply(captures, ["I like it."]))
"""


@pytest.mark.timeout(600)
def test_the_recipes():
    pytest.importorskip("sentence_transformers")
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"the recipes' models cannot be downloaded: {error}")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    blocks.append(_COUNT_A_WORKERS_CAPTURES)
    output = python("\n".join(blocks), timeout=590).stdout
    assert "a worker captured 0" in output
    assert len(re.findall(r"ran [1-9]\d* plans? and 0 single layers", output)) == 4, output
    assert output.count("left padded positions out") == output.count("multiplies in int8") == 2
    assert "[1, 2, 0]" in output
    assert "['POSITIVE', 'NEGATIVE']" in output
