"""Three programs whose recordings judge the default policy. Never tune a policy on those.

Weights are random. The request sizes are the parts of the data sets that no bundled stream uses.

    primitive-cache record -o NAME.jsonl.xz -- python -m primitive_cache.bench.speed.held_out \\
        NAME SIZES.csv
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.utils.mkldnn import to_mkldnn

from primitive_cache.bench.speed.requests import Sizes


def rerank(sizes: Sizes) -> None:
    """A two-layer BERT scores batches of 1 to 8 sentence pairs."""
    config = transformers.BertConfig.from_dict(
        {"hidden_size": 192, "num_hidden_layers": 2, "intermediate_size": 768}
    )
    model = to_mkldnn(transformers.BertModel(config).eval())  # type: ignore[no-untyped-call]
    lengths = torch.tensor(sizes["tokens"][11_498:17_256]).view(-1, 2).sum(1) - 1
    while len(lengths):
        count = int(torch.randint(1, 9, ()))
        batch, lengths = lengths[:count], lengths[count:]
        model(torch.ones(len(batch), int(batch.max()), dtype=torch.long))


def mobile_photos(sizes: Sizes) -> None:
    """A MobileNet classifies 1,000 photos, whose shorter side is resized to 160."""
    layers, width = [nn.Conv2d(3, 16, 3, 2, 1)], 16
    for stride in (1, 2, 1, 2, 1, 2, 1, 1, 1, 2, 1):
        layers.append(nn.Conv2d(width, width, 3, stride, 1, groups=width))
        layers.append(nn.Conv2d(width, width := width * stride, 1))
    parts = (part for layer in layers for part in (layer, nn.ReLU()))
    model = to_mkldnn(nn.Sequential(*parts).eval())  # type: ignore[no-untyped-call]
    for sides in list(zip(sizes["height"], sizes["width"], strict=True))[2000:3000]:
        model(torch.ones(1, 3, *(160 * side // min(sides) for side in sides)).to_mkldnn())


def vocoder(sizes: Sizes) -> None:
    """A narrow HiFi-GAN speaks 600 utterances, from frames of 40 ms."""
    config = transformers.SpeechT5HifiGanConfig.from_dict(
        {
            "upsample_initial_channel": 64,
            "upsample_rates": [4, 4],
            "upsample_kernel_sizes": [8, 8],
            "resblock_kernel_sizes": [3, 7],
            "resblock_dilation_sizes": [[1, 3], [1, 3]],
        }
    )
    model: nn.Module = transformers.SpeechT5HifiGan(config)
    for samples in sizes["samples_16khz"][900:1500]:
        model(torch.ones(2, samples // 640, 80))


if __name__ == "__main__":
    programs = {"rerank": rerank, "mobile-photos": mobile_photos, "vocoder": vocoder}
    torch.manual_seed(0)
    with torch.no_grad():
        programs[sys.argv[1]](Sizes([Path(name) for name in sys.argv[2:]]))
