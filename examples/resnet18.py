"""ResNet-18 on primitive-cache's operators alone.

python examples/resnet18.py [PHOTO] [--weights FOLDER]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import primitive_cache as pc

REPOSITORY = "timm/resnet18.a1_in1k"


def load_weights(folder: Path | None = None) -> dict[str, Any]:
    name = "model.safetensors"
    return load_file(folder / name if folder else hf_hub_download(REPOSITORY, name))


class ResNet18:
    def __init__(self, weights: dict[str, Any]) -> None:
        def conv(name: str, norm: str, stride: int, activation: str | None = "relu") -> pc.Conv2d:
            """Fold a batch normalization into the convolution before it."""
            scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
            weight = weights[f"{name}.weight"] * scale[:, None, None, None]
            bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
            return pc.Conv2d(weight, bias, stride, weight.shape[-1] // 2, activation=activation)

        self.stem = conv("conv1", "bn1", 2)
        self.blocks = []
        for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
            shortcut = None
            if f"{block}.downsample.0.weight" in weights:
                shortcut = conv(f"{block}.downsample.0", f"{block}.downsample.1", 2, None)
            first = conv(f"{block}.conv1", f"{block}.bn1", 2 if shortcut else 1)
            self.blocks.append((first, conv(f"{block}.conv2", f"{block}.bn2", 1), shortcut))
        self.head = pc.Linear(weights["fc.weight"], weights["fc.bias"])

    def __call__(self, images: Any) -> Any:
        """Turn normalized (batch, 3, height, width) images of any size into ImageNet logits."""
        x = pc.max_pool2d(self.stem(images), 3, 2, 1)
        for first, second, shortcut in self.blocks:
            x = second(first(x), residual=shortcut(x) if shortcut else x)
        return self.head(pc.flatten(pc.adaptive_avg_pool2d(x, 1)))


def main() -> None:
    from PIL import Image, ImageOps

    parser = argparse.ArgumentParser(description="Print a photo's five likeliest ImageNet classes.")
    parser.add_argument("photo", nargs="?", type=Path, help="by default, a generated fractal")
    parser.add_argument("--weights", type=Path, help="a folder with model.safetensors")
    arguments = parser.parse_args()
    model = ResNet18(load_weights(arguments.weights))
    photo = (
        Image.open(arguments.photo)
        if arguments.photo
        else Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 50)
    )
    pixels = np.asarray(ImageOps.contain(photo.convert("RGB"), (320, 320))) / 255
    normalized = ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(np.float32)
    chances = pc.softmax(model(normalized.transpose(2, 0, 1)[None]))[0]
    for index in np.argsort(-chances)[:5]:
        print(f"class {index}: {chances[index]:.1%}")


if __name__ == "__main__":
    main()
