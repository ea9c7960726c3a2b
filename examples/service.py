"""Serve the MiniLM encoder from gunicorn's forked workers, with a warm start and /metrics.

    PRIMITIVE_CACHE_RECORD='run-{pid}.jsonl.gz' PRIMITIVE_CACHE_WARM='run-{pid}.jsonl.gz' \\
    OMP_NUM_THREADS=1 gunicorn --pythonpath examples --preload --workers 2 'service:create()'

    curl localhost:8000/embed --data '[[101, 7592, 102]]'
    curl localhost:8000/metrics

With --preload the parent loads and warms once, and the workers share its memory. To load the
weights from a folder, write 'service:create("FOLDER")'.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from minilm import MiniLM, load_weights
from prometheus_client import CollectorRegistry, Metric, make_wsgi_app

from primitive_cache.observe.metrics import Collector

_LARGEST_BODY, _LARGEST_BATCH = 1 << 20, 256

Application = Callable[[dict[str, Any], Any], Iterable[bytes]]


class PerWorker(Collector):
    """Each worker has its own cache, and a scrape reaches one of them. So name the worker."""

    def collect(self) -> Iterator[Metric]:
        for metric in super().collect():
            for sample in metric.samples:
                sample.labels["pid"] = str(os.getpid())
            yield metric


def create(folder: str | None = None) -> Application:
    model = MiniLM(load_weights(Path(folder) if folder else None))
    registry = CollectorRegistry()
    registry.register(PerWorker())
    metrics: Application = make_wsgi_app(registry)

    def embed(body: bytes) -> list[list[float]]:
        tokens = np.array(json.loads(body))
        if tokens.ndim != 2 or tokens.dtype.kind != "i" or not tokens.size:
            raise ValueError("send a JSON list of equally long lists of token ids")
        if len(tokens) > _LARGEST_BATCH or tokens.shape[1] > len(model.positions):
            raise ValueError(
                f"send at most {_LARGEST_BATCH} lists of {len(model.positions)} tokens"
            )
        if tokens.min() < 0 or tokens.max() >= len(model.words) or not tokens[:, 0].all():
            raise ValueError(f"token ids run from 1 to {len(model.words) - 1}, with 0 as padding")
        return model(tokens, tokens != 0).tolist()  # type: ignore[no-any-return]

    def application(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return metrics(environ, start_response)
        answer: dict[str, Any]
        status, answer = "404 Not Found", {"error": "POST to /embed, or GET /metrics"}
        if environ["PATH_INFO"] == "/embed":
            try:
                status, answer = (
                    "200 OK",
                    {"embeddings": embed(environ["wsgi.input"].read(_LARGEST_BODY))},
                )
            except (ValueError, RecursionError) as error:
                status, answer = "400 Bad Request", {"error": str(error)}
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(answer).encode()]

    return application
