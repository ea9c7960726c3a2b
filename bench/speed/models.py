"""Real models from huggingface.co, and their requests."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from primitive_cache.bench.speed.requests import Sizes

Request = tuple[Any, ...]


class _Block(nn.Module):
    """Two 3x3 convolutions, or with `is_bottleneck` one between two of 1x1."""

    def __init__(self, inputs: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        outputs = 4 * width if is_bottleneck else width
        forms = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if is_bottleneck:
            forms = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        for number, (reads, writes, kernel, step) in enumerate(forms, 1):
            self.add_module(
                f"conv{number}", nn.Conv2d(reads, writes, kernel, step, kernel // 2, bias=False)
            )
            self.add_module(f"bn{number}", nn.BatchNorm2d(writes))
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*(shortcut if inputs != outputs else ()))
        self.outputs, self.depth = outputs, len(forms)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"conv{number}")(y if number == 1 else y.relu_())
            y = getattr(self, f"bn{number}")(y)
        y += self.downsample(x)
        return y.relu_()


class ResNet(nn.Module):
    """The architecture under timm's names. timm itself would bring in torchvision."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.pool, self.average = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
        stages, channels = [], 64
        for stage, count in enumerate((3, 4, 6, 3) if depth == 50 else (2, 2, 2, 2)):
            stages.append(blocks := nn.Sequential())
            for stride in (2 if stage else 1, *[1] * (count - 1)):
                blocks.append(block := _Block(channels, 64 << stage, stride, depth == 50))
                channels = block.outputs
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x: Tensor) -> Any:
        x = self.pool(self.bn1(self.conv1(x)).relu_())
        return self.fc(
            self.average(self.layer4(self.layer3(self.layer2(self.layer1(x))))).flatten(1)
        )


def _resnet(depth: int) -> nn.Module:
    model = ResNet(depth)
    file = hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")
    model.load_state_dict(load_file(file))
    return model.eval()


def _vocoder() -> nn.Module:
    """Its published weights are no safetensors file, so these are random, at a gain near 1."""
    torch.manual_seed(0)
    kinds: Any = transformers
    model: nn.Module = kinds.SpeechT5HifiGan(kinds.SpeechT5HifiGanConfig(normalize_before=False))
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            module.reset_parameters()
    return model.eval()


def _wavlm() -> nn.Module:
    """The base model's sizes, with random weights."""
    torch.manual_seed(0)
    kinds: Any = transformers
    model: nn.Module = kinds.WavLMModel(kinds.WavLMConfig())
    return model.eval()


def _pretrained(kind: str, name: str) -> Callable[[], nn.Module]:
    def load() -> Any:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()

    return load


def _photos(sizes: Sizes, divisor: int = 2) -> Iterator[Request]:
    for height, width in zip(sizes["height"], sizes["width"], strict=True):
        yield (torch.randn(1, 3, height // divisor, width // divisor),)


def _small_images(sizes: Sizes) -> Iterator[Request]:
    while True:
        yield (torch.randn(1, 3, *torch.randint(60, 201, (2,)).tolist()),)


def _padded(lengths: Tensor) -> Request:
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return torch.randint(1000, 20_000, mask.shape) * mask, mask


def _shuffled(sizes: Sizes) -> list[int]:
    """A data set keeps similar sentences together. A server gets them mixed."""
    return Random(0).sample(lengths := sizes["tokens"], len(lengths))


def _sentences(sizes: Sizes, most: int = 32, is_mixed: bool = False) -> Iterator[Request]:
    """Batches of 1 to `most`, padded to the longest."""
    lengths = _shuffled(sizes) if is_mixed else sizes["tokens"]
    while lengths:
        count = int(torch.randint(1, most + 1, ()))
        yield _padded(torch.tensor(lengths[:count]))
        lengths = lengths[count:]


def _sorted(sizes: Sizes) -> Iterator[Request]:
    """Batches of 32 from each 128 sentences in order of length, as sentence-transformers sorts."""
    lengths = _shuffled(sizes)
    for start in range(0, len(lengths), 128):
        ordered = sorted(lengths[start : start + 128], reverse=True)
        yield from (
            _padded(torch.tensor(ordered[at : at + 32])) for at in range(0, len(ordered), 32)
        )


def _even(sizes: Sizes) -> Iterator[Request]:
    """Batches of 1 to 32 without padding."""
    for length in sizes["tokens"]:
        yield _padded(torch.full((int(torch.randint(1, 33, ())),), length))


def _squares(sizes: Sizes) -> Iterator[Request]:
    while True:
        yield (torch.randn(1, 3, 224, 224),)


def _pairs(sizes: Sizes) -> Iterator[Request]:
    """Eight texts, each as long as four sentences."""
    for lengths in torch.tensor(sizes["tokens"]).split(32)[:-1]:  # type: ignore[no-untyped-call]
        yield _padded(lengths.view(8, 4).sum(1))


def _utterances(sizes: Sizes) -> Iterator[Request]:
    return ((torch.randn(1, max(samples // 4, 400)),) for samples in sizes["samples_16khz"])


def _spectrograms(sizes: Sizes) -> Iterator[Request]:
    return ((torch.randn(max(samples // 1024, 2), 80),) for samples in sizes["samples_16khz"])


def _padded_spectrograms(sizes: Sizes) -> Iterator[Request]:
    """Whisper always takes 30 s. Speech has about three tokens a second."""
    for samples in sizes["samples_16khz"]:
        yield torch.randn(1, 80, 3000), torch.randint(30_000, (1, samples // 5000 + 2))


def _prompts(sizes: Sizes) -> Iterator[Request]:
    for context, generated in zip(sizes["context_tokens"], sizes["generated_tokens"], strict=True):
        yield tuple(
            torch.randint(3, 30_000, (1, min(n // 8 + 2, 512))) for n in (context, generated)
        )


def _generate(model: Any, prompt: Tensor, continuation: Tensor) -> Any:
    """Every variant is made to pick the same tokens, so that a near tie cannot part their work."""
    tokens, scores = iter(continuation[0].tolist()), []

    def force(so_far: Tensor, logits: Tensor) -> Tensor:
        scores.append(logits[:, 3:30_000])
        forced = torch.zeros_like(logits)
        forced[0, next(tokens)] = 1
        return forced

    mask = {} if prompt.is_floating_point() else {"attention_mask": torch.ones_like(prompt)}
    options: dict[str, Any] = {"max_new_tokens": continuation.shape[1], "do_sample": False}
    if prompt.is_floating_point():
        options |= {
            "language": "en",
            "suppress_tokens": [],
            "begin_suppress_tokens": [],
            "force_unique_generate_call": True,
        }
    model.generate(prompt, logits_processor=[force], **options, **mask)
    return scores[-1]


class Workload(NamedTuple):
    load: Callable[[], Any]
    requests: Callable[[Sizes], Iterator[Request]]
    #: Runs the model on a request.
    answer: Callable[..., Any]
    request_count: int

    @property
    def generates(self) -> bool:
        return self.answer is _generate


def _call(model: Any, x: Tensor) -> Any:
    return model(x)


def _embed(model: Any, tokens: Tensor, mask: Tensor) -> Any:
    return model(tokens, attention_mask=mask)[0]


def _first(model: Any, x: Tensor) -> Any:
    return model(x)[0]


_MINILM = _pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
_RERANKER = "AutoModelForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2"
_MPNET, _VIT = "sentence-transformers/all-mpnet-base-v2", "google/vit-base-patch16-224"
_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MIXED = partial(_sentences, is_mixed=True)
_DECODER = partial(_pretrained, "AutoModelForCausalLM")

#: Photos are halved, but for ResNet-50. Recordings are quartered. LLM tokens are an eighth.
WORKLOADS = {
    "minilm-single": Workload(_MINILM, partial(_sentences, most=1), _embed, 1000),
    "minilm": Workload(_MINILM, _sentences, _embed, 300),
    "resnet18": Workload(partial(_resnet, 18), _photos, _call, 400),
    "wav2vec2": Workload(
        _pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"), _utterances, _first, 60
    ),
    "resnet18-small": Workload(partial(_resnet, 18), _small_images, _call, 400),
    "distilgpt2": Workload(_DECODER("distilbert/distilgpt2"), _prompts, _generate, 20),
    "smollm2": Workload(_DECODER("HuggingFaceTB/SmolLM2-135M-Instruct"), _prompts, _generate, 12),
    "resnet50": Workload(partial(_resnet, 50), partial(_photos, divisor=1), _call, 30),
    "dinov2": Workload(_pretrained("AutoModel", "facebook/dinov2-small"), _photos, _first, 40),
    "whisper": Workload(
        _pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
        _padded_spectrograms,
        _generate,
        12,
    ),
    "t5": Workload(
        _pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small"), _prompts, _generate, 20
    ),
    "cross-encoder": Workload(_pretrained(*_RERANKER), _pairs, _embed, 100),
    "hifigan": Workload(_vocoder, _spectrograms, _call, 20),
    "wavlm": Workload(_wavlm, _utterances, _first, 60),
    "minilm-mixed": Workload(_MINILM, _MIXED, _embed, 300),
    "minilm-sorted": Workload(_MINILM, _sorted, _embed, 100),
    "minilm-even": Workload(_MINILM, _even, _embed, 200),
    "e5": Workload(_pretrained("AutoModel", "intfloat/e5-small-v2"), _MIXED, _embed, 150),
    "mpnet": Workload(_pretrained("AutoModel", _MPNET), _MIXED, _embed, 40),
    "distilbert": Workload(_pretrained(_RERANKER[0], _SENTIMENT), _MIXED, _embed, 40),
    "vit": Workload(_pretrained("AutoModelForImageClassification", _VIT), _squares, _first, 20),
}
EMBEDDERS = "minilm", "e5", "mpnet"
