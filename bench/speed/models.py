"""Real models from huggingface.co, and their requests."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from primitive_cache.bench.speed.requests import Sizes

Request = tuple[Any, ...]


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """The architecture under timm's names. timm itself would bring in torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.pool, self.average = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(max(width // 2, 64), width), _Block(width, width))
            for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Any:
        x = self.pool(self.bn1(self.conv1(x)).relu_())
        return self.fc(
            self.average(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1)
        )


def _resnet() -> nn.Module:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def _pretrained(kind: str, name: str) -> Callable[[], nn.Module]:
    def load() -> Any:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        return getattr(transformers, kind).from_pretrained(name).eval()

    return load


def _photos(sizes: Sizes) -> Iterator[Request]:
    for height, width in zip(sizes["height"], sizes["width"], strict=True):
        yield (torch.randn(1, 3, height // 2, width // 2),)


def _sentences(sizes: Sizes) -> Iterator[Request]:
    """Batches of 1 to 32, padded to the longest."""
    lengths = sizes["tokens"]
    while lengths:
        count = int(torch.randint(1, 33, ()))
        batch, lengths = torch.tensor(lengths[:count]), lengths[count:]
        mask = (torch.arange(int(batch.max())) < batch[:, None]).long()
        yield torch.randint(1000, 20_000, mask.shape) * mask, mask


def _utterances(sizes: Sizes) -> Iterator[Request]:
    return ((torch.randn(1, max(samples // 4, 400)),) for samples in sizes["samples_16khz"])


def _prompts(sizes: Sizes) -> Iterator[Request]:
    for context, generated in zip(sizes["context_tokens"], sizes["generated_tokens"], strict=True):
        yield tuple(torch.randint(50_000, (1, min(n // 8 + 1, 512))) for n in (context, generated))


def _decode(model: Any, prompt: Tensor, continuation: Tensor) -> Any:
    """Every variant is fed the same tokens, so that a near tie cannot part their work."""
    step = model(prompt, use_cache=True, logits_to_keep=1)
    for token in continuation.split(1, dim=1):  # type: ignore[no-untyped-call]
        step = model(token, past_key_values=step.past_key_values, use_cache=True)
    return step.logits


class Workload(NamedTuple):
    load: Callable[[], nn.Module]
    requests: Callable[[Sizes], Iterator[Request]]
    #: Runs the model on a request.
    answer: Callable[..., Any]
    request_count: int


#: Photos are halved, recordings quartered, and LLM token counts divided by 8.
WORKLOADS = {
    "resnet18": Workload(_resnet, _photos, lambda model, x: model(x), 400),
    "minilm": Workload(
        _pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        _sentences,
        lambda model, tokens, mask: model(tokens, attention_mask=mask).last_hidden_state,
        300,
    ),
    "wav2vec2": Workload(
        _pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
        _utterances,
        lambda model, x: model(x).logits,
        30,
    ),
    "distilgpt2": Workload(
        _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2"), _prompts, _decode, 10
    ),
}
