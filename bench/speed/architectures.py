"""Shrunk, random copies of widely used architectures, each with requests of changing sizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from random import Random
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

_WORDS, _WIDTH, _NEW_TOKENS = 2000, 256, 6
_SMALL = {"hidden_size": _WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
_SMALL |= {"intermediate_size": 1024}
_TOKENS = {"vocab_size": _WORDS, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_TEXT = _SMALL | _TOKENS
_DECODER = _TEXT | {"num_key_value_heads": 2}
_STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [64, 128, 192, 256]}
_SEQ2SEQ = _TOKENS | {"d_model": _WIDTH, "decoder_start_token_id": 0, "forced_eos_token_id": None}
for _side in "encoder", "decoder":
    _SEQ2SEQ |= {f"{_side}_layers": 2, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 1024}

Request = dict[str, Tensor]


def _hf(name: str, backbone: Any = None, **options: Any) -> Callable[[], nn.Module]:
    def build() -> Any:
        kind, extra = getattr(transformers, name), {}
        if backbone:
            extra["backbone_config"] = transformers.AutoConfig.for_model(**backbone)
        return kind(kind.config_class(**options, **extra))

    return build


def _block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class _Crnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.maps, pools = nn.Sequential(), ((2, 2), (2, 2), (2, 1), (4, 1))
        for widths, pool in zip(pairwise((3, 64, 128, 256, 256)), pools, strict=True):
            self.maps.append(_block(*widths)).append(nn.MaxPool2d(pool))
        self.lstm, self.head = nn.LSTM(256, 256, 2, bidirectional=True), nn.Linear(512, 100)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.lstm(self.maps(x).squeeze(2).permute(2, 0, 1))[0]).log_softmax(-1)


class _GruTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.project = nn.Embedding(_WORDS, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.gru = nn.GRU(_WIDTH, _WIDTH, 2, batch_first=True)
        self.head = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 20))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        states, _ = self.gru(self.project(self.embed(input_ids)).tanh())
        return self.head(states) * attention_mask[..., None]


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(_block(*pair) for pair in [(3, 64), (64, 128), (128, 128)])
        self.up = nn.ModuleList(_block(*pair) for pair in [(256, 64), (128, 64)])
        self.head = nn.Conv2d(64, 2, 1)

    def forward(self, x: Tensor) -> Any:
        skips = [self.down[0](x)]
        for layer in self.down[1:]:
            skips.append(layer(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for layer in self.up:
            x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            x = layer(torch.cat([skips.pop(), x], 1))
        return self.head(x)


class _UNet3d(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.middle, self.last = (
            nn.Sequential(nn.Conv3d(a, b, 3, 1, 1), nn.InstanceNorm3d(b), nn.LeakyReLU())
            for a, b in [(1, 64), (64, 64), (128, 64)]
        )
        self.up, self.head = nn.ConvTranspose3d(64, 64, 2, 2), nn.Conv3d(64, 3, 1)

    def forward(self, x: Tensor) -> Any:
        skip = self.first(x)
        x = self.up(self.middle(functional.max_pool3d(skip, 2)))
        return self.head(self.last(torch.cat([skip, x], 1)))


def _mask(random: Random, batch: int, length: int) -> Tensor:
    lengths = [length, *(random.randint(length // 2, length - 1) for _ in range(batch - 1))]
    return (torch.arange(length) < torch.tensor(lengths)[:, None]).long()


def _text(
    random: Random, batch: int, lengths: tuple[int, int] = (12, 160), pads_left: bool = False
) -> Request:
    mask = _mask(random, batch, random.randint(*lengths))
    mask = mask.flip(1) if pads_left else mask
    ids = torch.randint(3, _WORDS, mask.shape).masked_fill(mask == 0, 1)
    return {"input_ids": ids, "attention_mask": mask}


def _maps(
    name: str, sides: tuple[int, int] = (128, 320), step: int = 1, channels: int = 3, rank: int = 2
) -> Callable[[Random, int], Request]:
    def draw(random: Random, batch: int) -> Request:
        sizes = (random.randint(sides[0] // step, sides[1] // step) * step for _ in range(rank))
        return {name: torch.randn(batch, channels, *sizes)}

    return draw


def _shaped(name: str, shape: Callable[[Random], Any]) -> Callable[[Random, int], Request]:
    return lambda random, batch: {name: torch.randn(batch, *shape(random))}


def _captioned(random: Random, batch: int) -> Request:
    return _text(random, batch, (8, 60)) | {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _sound(random: Random, batch: int) -> Request:
    mask = _mask(random, batch, random.randint(16_000, 48_000))
    return {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask}


def _first(model: Any, request: Request) -> Any:
    result = model(**request)
    return result if isinstance(result, Tensor) else result[0]


def _named(field: str, model: Any, request: Request) -> Any:
    return model(**request)[field]


def _phonemes(random: Random, batch: int) -> Request:
    request = _text(random, batch, (12, 60))
    return request | {"input_ids": request["input_ids"] % 38}


def _seeded(model: Any, request: Request) -> Any:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return _first(model, request)


def _generate(model: Any, request: Request, beams: int = 1) -> Any:
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "num_beams": beams}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**request, **options).logits[-1]


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    #: Gives a request with so many samples.
    draw: Callable[[Random, int], Request] = _text
    answer: Callable[[Any, Request], Any] = _first

    @property
    def generates(self) -> bool:
        return getattr(self.answer, "func", self.answer) is _generate

    @torch.no_grad()
    def load(self) -> nn.Module:
        """Initializers leave biases at 0 and let signals die out, which would hide errors."""
        torch.manual_seed(0)
        model, products = self.build(), (nn.Linear, nn.modules.conv._ConvNd)
        modules: Any = model.modules()
        for module in modules:
            for name, weight in module.named_parameters(recurse=False):
                if name == "weight" and isinstance(module, products):
                    weight.normal_(std=weight[0].numel() ** -0.5)
                elif weight.ndim == 1 or not weight.any():
                    weight.add_(torch.randn_like(weight), alpha=0.1)
            if getattr(module, "running_var", None) is not None:
                module.running_mean.normal_(std=0.1)
                module.running_var.uniform_(0.5, 1.5)
            if hasattr(module, "embed_avg"):  # Encodec's codebooks are buffers of zeros.
                module.embed.normal_(std=0.1)
        return model.eval()


_PROMPT = partial(_text, lengths=(8, 64), pads_left=True)
_PHOTO = _maps("pixel_values", step=32)
_DEBERTA = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
_DEBERTA |= {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False}
_T5 = {"d_ff": 1024, "num_layers": 2, "num_heads": 4, "feed_forward_proj": "gated-gelu"}
_RESNET = {"model_type": "rt_detr_resnet", "layer_type": "basic", "out_indices": [2, 3, 4]}
_DETR = {"encoder_in_channels": [128, 192, 256], "encoder_hidden_dim": 128, "d_model": 128}
_DETR |= {"decoder_in_channels": [128] * 3, "decoder_layers": 2, "num_queries": 50}
_DPT = _SMALL | {"num_hidden_layers": 4, "image_size": 128, "backbone_out_indices": [0, 1, 2, 3]}
_DPT |= {"neck_hidden_sizes": _STAGES["hidden_sizes"], "fusion_hidden_size": 64}
_SEGFORMER = _STAGES | {"num_labels": 19, "num_attention_heads": [1, 2, 3, 4]}

ARCHITECTURES = {
    "modernbert": Architecture(_hf("ModernBertModel", **_TEXT, cls_token_id=0, sep_token_id=2)),
    "deberta-v2": Architecture(_hf("DebertaV2Model", **_TEXT, **_DEBERTA)),
    "longformer": Architecture(
        _hf("LongformerModel", **_TEXT, attention_window=64), partial(_text, lengths=(100, 400))
    ),
    "t5-encoder": Architecture(_hf("T5EncoderModel", vocab_size=_WORDS, d_model=_WIDTH, **_T5)),
    "llama": Architecture(_hf("LlamaForCausalLM", **_DECODER), _PROMPT, _generate),
    "mixtral": Architecture(
        _hf("MixtralForCausalLM", **_DECODER, num_local_experts=4), _PROMPT, _generate
    ),
    "marian": Architecture(
        _hf("MarianMTModel", **_SEQ2SEQ, activation_function="swish"),
        partial(_text, lengths=(8, 64)),
        partial(_generate, beams=3),
    ),
    "mobilenet-v2": Architecture(_hf("MobileNetV2ForImageClassification"), _PHOTO),
    "convnext-v2": Architecture(
        _hf("ConvNextV2ForImageClassification", **_STAGES), _maps("pixel_values")
    ),
    "segformer": Architecture(_hf("SegformerForSemanticSegmentation", **_SEGFORMER), _PHOTO),
    # Random weights leave near ties in its top-k, so only what precedes that is compared.
    "rt-detr": Architecture(
        _hf("RTDetrForObjectDetection", _RESNET | _STAGES, **_DETR),
        _PHOTO,
        partial(_named, "enc_outputs_class"),
    ),
    "dpt": Architecture(
        _hf("DPTForDepthEstimation", **_DPT),
        _shaped("pixel_values", lambda random: (3, *[32 * random.randint(3, 8)] * 2)),
    ),
    "clip": Architecture(_hf("CLIPModel", text_config=_TEXT, vision_config=_SMALL), _captioned),
    "videomae": Architecture(
        _hf("VideoMAEForVideoClassification", **_SMALL, image_size=112, num_frames=8),
        _shaped("pixel_values", lambda random: (8, 3, 112, 112)),
    ),
    "wavlm": Architecture(_hf("WavLMModel", **_SMALL, conv_dim=[64] * 7), _sound),
    "encodec": Architecture(
        _hf("EncodecModel", num_filters=16, upsampling_ratios=[8, 5, 4]),
        _maps("input_values", (8_000, 24_000), channels=1, rank=1),
        partial(_named, "audio_values"),
    ),
    "ast": Architecture(
        _hf("ASTForAudioClassification", **_SMALL, max_length=256),
        _shaped("input_values", lambda random: (256, 128)),
    ),
    "crnn": Architecture(_Crnn, _shaped("x", lambda random: (3, 32, random.randint(64, 320)))),
    "gru": Architecture(_GruTagger),
    "unet": Architecture(_UNet, _maps("x", (48, 160), 4)),
    "unet-3d": Architecture(_UNet3d, _maps("x", (12, 24), 2, channels=1, rank=3)),
}

_GEMMA = {"head_dim": 64, "sliding_window": 32}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}  # type: ignore[dict-item]
_VITS: dict[str, Any] = {"num_hidden_layers": 2, "upsample_initial_channel": 256}
_VITS |= {"upsample_rates": [8, 4], "upsample_kernel_sizes": [16, 8]}
_VITS |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]]}
_VITS |= {"prior_encoder_num_flows": 1, "prior_encoder_num_wavenet_layers": 2}
_VITS |= {"duration_predictor_num_flows": 2, "depth_separable_num_layers": 1}

#: Their captures are slow, or hold for few sizes. No mean counts them.
HARD_TO_CAPTURE = {
    "gemma3": Architecture(_hf("Gemma3ForCausalLM", **_DECODER, **_GEMMA), _PROMPT, _generate),
    "mamba": Architecture(
        _hf("MambaForCausalLM", **_TOKENS, hidden_size=_WIDTH, num_hidden_layers=2),
        partial(_text, lengths=(6, 24), pads_left=True),
        _generate,
    ),
    "swin": Architecture(
        _hf("SwinForImageClassification", embed_dim=64, depths=[2, 1], num_heads=[2, 4]),
        _maps("pixel_values"),
    ),
    "vits": Architecture(_hf("VitsModel", **_VITS), _phonemes, _seeded),
}
ARCHITECTURES |= HARD_TO_CAPTURE
