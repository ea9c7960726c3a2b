"""The examples, on the real architectures with random weights in a folder."""

import json
import runpy
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import numpy as np
import pytest

from primitive_cache.envconfig import child_environment
from support import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 384,
        "num_hidden_layers": 6,
        "intermediate_size": 256,
        "vocab_size": 200,
    }
    model = transformers.BertModel(transformers.BertConfig(**sizes, initializer_range=0.1)).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    return model, folder


def embed(model, tokens):
    tokens = torch.tensor(tokens)
    with torch.no_grad():
        mask = (tokens != 0)[..., None]
        return ((model(tokens, mask[..., 0]).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()


@pytest.mark.parametrize("tokens", [[[5, 6, 7]], [[5, 6, 7, 8], [9, 0, 0, 0], [3, 4, 0, 0]]])
def test_minilm_matches_transformers(bert, tokens):
    example = runpy.run_path(ROOT / "examples/minilm.py")
    model = example["MiniLM"](example["load_weights"](bert[1]))
    result = model(np.array(tokens), np.array(tokens) != 0)
    np.testing.assert_allclose(result, embed(bert[0], tokens), atol=1e-4)


def test_resnet_matches_pytorch():
    from primitive_cache.bench.speed.models import ResNet

    torch.manual_seed(0)
    theirs, x = ResNet(18), torch.randn(2, 3, 45, 70)
    with torch.no_grad():
        theirs(x)  # This gives the batch norms statistics.
        expected = theirs.eval()(x).numpy()
    weights = {name: tensor.numpy() for name, tensor in theirs.state_dict().items()}
    ours = runpy.run_path(ROOT / "examples/resnet18.py")["ResNet18"](weights)
    np.testing.assert_allclose(ours(x.numpy()), expected, atol=1e-4)


@contextmanager
def service(folder, weights):
    recordings = str(folder / "run-{pid}.jsonl.gz")
    environment = child_environment(
        PRIMITIVE_CACHE_RECORD=recordings, PRIMITIVE_CACHE_WARM=recordings, HOME=str(folder)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = "--preload", "--workers", "2", "--bind", f"fd://{listener.fileno()}"
        command = sys.executable, "-m", "gunicorn", "--pythonpath", ROOT / "examples", *options
        server = subprocess.Popen(
            [*command, f"service:create({str(weights)!r})"],
            env=environment,
            pass_fds=[listener.fileno()],
            cwd=folder,
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield lambda path, body=None: opener.open(address + path, body, timeout=60).read()
        finally:
            server.terminate()
            server.wait(60)


def scrape(ask):
    """Return each worker's counters."""
    from prometheus_client.parser import text_string_to_metric_families

    workers = {}
    for _ in range(300):
        for family in text_string_to_metric_families(ask("/metrics").decode()):
            for sample in family.samples:
                workers.setdefault(sample.labels["pid"], {})[sample.name] = sample.value
        if len(workers) == 2:
            break
        time.sleep(0.02)
    return list(workers.values())


def test_a_restarted_service_is_warm(bert, tmp_path):
    pytest.importorskip("gunicorn")
    requests = [[list(range(1, length))] for length in range(3, 9)]

    def exercise(ask):
        for tokens in requests:
            answer = json.loads(ask("/embed", json.dumps(tokens).encode()))
            np.testing.assert_allclose(answer["embeddings"], embed(bert[0], tokens), atol=1e-4)
        return scrape(ask)

    with service(tmp_path, bert[1]) as ask:
        assert {worker["primitive_cache_entries"] for worker in scrape(ask)} == {0}
        assert max(worker["primitive_cache_misses_total"] for worker in exercise(ask)) > 0
        with pytest.raises(urllib.error.HTTPError, match="400"):
            ask("/embed", b"[[1, 999]]")
    with service(tmp_path, bert[1]) as ask:
        (warmed,) = {worker["primitive_cache_misses_total"] for worker in scrape(ask)}
        after = exercise(ask)
    assert warmed > 0 and {worker["primitive_cache_misses_total"] for worker in after} == {warmed}
    assert max(worker["primitive_cache_hits_total"] for worker in after) > 0
