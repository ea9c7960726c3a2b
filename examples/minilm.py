"""A MiniLM sentence encoder on primitive-cache's operators alone.

python examples/minilm.py [SENTENCE...] [--weights FOLDER]
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import primitive_cache as pc

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
HEADS, WIDTH = 12, 384


def fetch(name: str, folder: Path | None = None) -> str:
    return str(folder / name) if folder else hf_hub_download(REPOSITORY, name)


def load_weights(folder: Path | None = None) -> dict[str, Any]:
    return load_file(fetch("model.safetensors", folder))


def _norm(weights: dict[str, Any], name: str) -> partial[Any]:
    scale, shift = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
    return partial(pc.layer_norm, normalized_shape=WIDTH, weight=scale, bias=shift, eps=1e-12)


class Block:
    def __init__(self, weights: dict[str, Any], name: str) -> None:
        def linear(part: str, activation: str | None = None) -> pc.Linear:
            weight, bias = weights[f"{name}.{part}.weight"], weights[f"{name}.{part}.bias"]
            return pc.Linear(weight, bias, activation=activation)

        def joined(kind: str) -> Any:
            """One product gives queries, keys and values, with attention's scale folded in."""
            query, key, value = (
                weights[f"{name}.attention.self.{p}.{kind}"] for p in ("query", "key", "value")
            )
            return np.concatenate([query * (WIDTH // HEADS) ** -0.5, key, value])

        self.project = pc.Linear(joined("weight"), joined("bias"))
        self.mix = linear("attention.output.dense")
        self.mix_norm = _norm(weights, f"{name}.attention.output")
        self.widen = linear("intermediate.dense", "gelu")
        self.narrow = linear("output.dense")
        self.norm = _norm(weights, f"{name}.output")

    def __call__(self, x: Any, real: Any, padded: Any, penalty: Any) -> Any:
        """`x` has a row per real token. Only attention sees the padding, which `padded` holds."""
        padded[real] = self.project(x)
        query, key, value = padded.reshape(*real.shape, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        scores = pc.matmul(query, key.swapaxes(2, 3))
        if penalty is not None:
            scores = pc.add(scores, penalty)
        attended = pc.matmul(pc.softmax(scores), value).swapaxes(1, 2)[real].reshape(x.shape)
        x = self.mix_norm(self.mix(attended, residual=x))
        return self.norm(self.narrow(self.widen(x), residual=x))


class MiniLM:
    def __init__(self, weights: dict[str, Any]) -> None:
        self.words = weights["embeddings.word_embeddings.weight"]
        first_type = weights["embeddings.token_type_embeddings.weight"][0]
        self.positions = weights["embeddings.position_embeddings.weight"] + first_type
        self.norm = _norm(weights, "embeddings")
        self.blocks = [Block(weights, f"encoder.layer.{index}") for index in range(6)]

    def __call__(self, tokens: Any, mask: Any) -> Any:
        """Turn (batch, length) token ids, and a mask with 0 on padding, into mean embeddings."""
        real = mask != 0
        samples, places = real.nonzero()
        x = self.norm(pc.add(self.words[tokens[real]], self.positions[places]))
        padded = np.zeros((*real.shape, 3 * WIDTH), np.float32)
        penalty = None if real.all() else np.where(real, 0, np.float32(-1e9))[:, None, None]
        for block in self.blocks:
            x = block(x, real, padded, penalty)
        shares = (samples == np.arange(len(real))[:, None]) / real.sum(1, keepdims=True)
        return pc.matmul(shares.astype(np.float32), x)


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Print how similar sentences are to the first.")
    usual = ["A man is playing a guitar.", "Someone makes music.", "The market fell today."]
    parser.add_argument("sentences", nargs="*", default=usual)
    parser.add_argument(
        "--weights", type=Path, help="a folder with model.safetensors and tokenizer.json"
    )
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(fetch("tokenizer.json", arguments.weights))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(arguments.sentences)
    model = MiniLM(load_weights(arguments.weights))
    vectors = model(
        np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])
    )
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for sentence, similarity in zip(
        arguments.sentences, pc.matmul(vectors, vectors[0]), strict=True
    ):
        print(f"{similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
