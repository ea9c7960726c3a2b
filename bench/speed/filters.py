"""Convolutions on which a library is apt to pick a slow kernel, in benchdnn's notation."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from primitive_cache.bench.streams.log_line import Sliding
from primitive_cache.ir.windows import reaches

#: Layers of well-known networks, at batch 1. A dilation counts the gaps, so `dh0` is none.
NETWORKS = {
    "ResNet stem": "ic3oc64ih224kh7sh2ph3",
    "ResNet 3x3": "ic64oc64ih56kh3ph1",
    "ResNet 3x3, deep": "ic512oc512ih7kh3ph1",
    "ResNet 1x1": "ic256oc64ih56kh1",
    "ResNet shortcut": "ic256oc512ih56kh1sh2ph0",
    "ResNeXt, groups of 4": "g32ic128oc128ih56kh3ph1",
    "ResNeXt, groups of 8": "g32ic256oc256ih28kh3ph1",
    "RegNet, groups of 24": "g5ic120oc120ih28kh3ph1",
    "ShuffleNet 1x1": "g3ic240oc60ih28kh1",
    "MobileNet depthwise": "g144ic144oc144ih56kh3ph1",
    "EfficientNet depthwise": "g240ic240oc240ih28kh5sh2ph2",
    "ConvNeXt depthwise": "g96ic96oc96ih56kh7ph3",
    "RepLKNet depthwise": "g128ic128oc128ih28kh31ph15",
    "DeepLab depthwise, dilated": "g256ic256oc256ih33kh3ph6dh5",
    "depthwise, doubling": "g32ic32oc64ih56kh3ph1",
    "DeepLab, dilation 4": "ic64oc64ih32kh3ph4dh3",
    "DeepLab, dilation 12": "ic256oc256ih33kh3ph12dh11",
    "ViT patches": "ic3oc384ih224kh16sh16ph0",
    "DINOv2 patches": "ic3oc384ih224kh14sh14ph0",
    "ConvNeXt patches": "ic3oc96ih224kh4sh4ph0",
    "SegFormer reduction": "ic64oc64ih64kh8sh8ph0",
    "AlexNet stem": "ic3oc64ih224kh11sh4ph2",
    "Inception 1x7": "ic128oc128ih17iw17kh1kw7ph0pw3",
    "SRResNet stem": "ic3oc64ih64kh9ph4",
    "SRResNet head": "ic64oc3ih64kh9ph4",
    "U-Net head": "ic64oc1ih128kh3ph1",
    "YOLO head": "ic128oc255ih40kh1",
    "CBAM attention": "ic2oc1ih56kh7ph3",
    "Gaussian blur": "g3ic3oc3ih128kh11ph5",
    "3-d U-Net": "ic16oc16id16kd3pd1",
    "wav2vec2 stem": "ic1oc512iw16000kw10sw5pw0",
    "wav2vec2": "ic512oc512iw800kw3sw2pw0",
    "wav2vec2 positions": "g16ic768oc768iw100kw128pw64",
    "Whisper stem": "ic80oc384iw1500kw3pw1",
    "Conformer depthwise": "g256ic256oc256iw500kw31pw15",
    "HiFi-GAN": "ic64oc64iw2000kw11pw5",
    "HiFi-GAN, dilated": "ic32oc32iw8000kw7pw15dw4",
    "HiFi-GAN, long": "ic32oc32iw20000kw11pw5",
    "HiFi-GAN head": "ic32oc1iw16000kw7pw3",
    "WaveNet": "ic64oc128iw4000kw2pw0dw255",
    "SincNet": "ic1oc80iw8000kw251pw0",
    "STFT": "ic1oc402iw16000kw400sw160pw0",
    "FIR filter": "ic1oc1iw48000kw101pw50",
}


def problems(files: Iterable[Path] = ()) -> dict[str, Sliding]:
    """Return those of benchdnn's `files`, at a batch of at most 2, or else the networks'."""
    texts = {}
    for path in files:
        for line in path.read_text(encoding="utf-8").splitlines():
            if found := re.match(r"[a-z][a-z0-9_]*?(?=_?n\W|\s|$)", line):
                texts[found[0]] = re.sub(r"mb(\d\d+|[3-9])", "mb2", found[0])
    texts = texts or {name: "mb1" + text for name, text in NETWORKS.items()}
    return {name: s for name, text in texts.items() if _has_output(s := Sliding.parse(text))}


def _has_output(s: Sliding) -> bool:
    """PyTorch pads both ends alike, which leaves some of benchdnn's shapes too short."""
    axes = zip(s.src[2:], s.window.before, reaches(s.window), strict=True)
    return all(padding >= 0 and size + 2 * padding >= reach for size, padding, reach in axes)
