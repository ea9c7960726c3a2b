"""Each way to run a model in the race. The rivals are no dependency of the package."""

from __future__ import annotations

import functools
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from primitive_cache.bench.speed.models import WORKLOADS, Request
from primitive_cache.torch import optimize

Answer = Callable[..., Any]
_FATAL = 4
_FILES = {"onnxruntime-int8": "int8.onnx", "ctranslate2-int8": "ctranslate2"}


class _Whole(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, self.answer = WORKLOADS[name].load(), WORKLOADS[name].answer

    def forward(self, *request: Tensor) -> Any:
        return self.answer(self.model, *request)


def exported(name: str) -> Path:
    """Exports take long, so they are kept. Workloads with one model share one."""
    return Path(tempfile.gettempdir(), "primitive-cache-onnx", name.split("-")[0], "model.onnx")


def _export(name: str, request: Request) -> None:
    """Every size varies, but for channels and a batch that is always 1."""
    if len(request) == 2:
        request = tuple(tensor.repeat(2, 1) for tensor in request)
    rank = request[0].dim()
    axes: tuple[int, ...]
    axes = (0, 1) if len(request) == 2 else (2, 3) if rank == 4 else (int(name != "hifigan"),)
    if name == "vit":
        axes = ()
    elif rank == 4:
        request = (torch.randn(1, 3, 224, 280),)
    sizes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in request)
    with torch.no_grad():
        program: Any = torch.onnx.export(
            _Whole(name).eval(), request, dynamic_shapes=(sizes,), verbose=False
        )
    exported(name).parent.mkdir(parents=True, exist_ok=True)
    program.save(exported(name))


def session(path: Path) -> Any:
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _FATAL
    return runtime.InferenceSession(path, options)


def _file(name: str, variant: str) -> Path:
    return exported(name).with_name(_FILES.get(variant, "model.onnx"))


def _quantize(name: str) -> None:
    """Only matrix products are quantized, as in our own int8."""
    quantization = importlib.import_module("onnxruntime.quantization")
    model = importlib.import_module("onnx").load(exported(name))
    del model.graph.value_info[:]  # The quantizer transposes weights, and trips over their shapes.
    path = _file(name, "onnxruntime-int8")
    quantization.quantize_dynamic(model, path, ["MatMul", "Gemm"], per_channel=True)


def _convert(name: str) -> None:
    model = WORKLOADS[name].load()
    with tempfile.TemporaryDirectory() as folder:
        model.base_model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained(folder)
        converter = importlib.import_module("ctranslate2").converters.TransformersConverter(folder)
        converter.convert(str(_file(name, "ctranslate2-int8")), quantization="int8")


def is_ready(name: str, variant: str) -> bool:
    return variant in IN_PYTORCH or _file(name, variant).exists()


def prepare(name: str, variant: str, request: Request) -> None:
    """Write the files that a rival runs."""
    if not exported(name).exists():
        _export(name, request)
    if variant in _FILES:
        (_quantize if variant == "onnxruntime-int8" else _convert)(name)


def takes(variant: str, name: str) -> bool:
    """An export has no `generate`, and CTranslate2 gets the models of BERT's own form."""
    if variant == "ctranslate2-int8":
        return name.split("-")[0] in ("minilm", "e5", "cross")
    return variant in IN_PYTORCH or not WORKLOADS[name].generates


def answerer(name: str, variant: str, model: Any) -> Answer:
    """A variant that runs in PyTorch changes `model`. The others read their files."""
    if variant in _SESSIONS:
        return _SESSIONS[variant](name, _file(name, variant))
    IN_PYTORCH[variant](model)
    return functools.partial(WORKLOADS[name].answer, model)


def _onnxruntime(name: str, path: Path) -> Answer:
    loaded = session(path)
    names = [given.name for given in loaded.get_inputs()]
    return lambda *request: loaded.run(
        None, {key: x.numpy() for key, x in zip(names, request, strict=True)}
    )[0]


def _openvino(name: str, path: Path, **options: Any) -> Answer:
    options |= {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_HYPER_THREADING": True}
    model = importlib.import_module("openvino").Core().compile_model(path, "CPU", options)
    return lambda *request: model([x.numpy() for x in request])[0]


def _ctranslate2(name: str, path: Path) -> Answer:
    """It takes each text's own tokens, and leaves a classifier's last layer to its caller."""
    options = {"compute_type": "int8", "intra_threads": torch.get_num_threads()}
    encoder = importlib.import_module("ctranslate2").Encoder(str(path), **options)
    last = getattr(WORKLOADS[name].load(), "classifier", None)

    def answer(tokens: Tensor, mask: Tensor) -> Any:
        texts = [row[:n] for row, n in zip(tokens.tolist(), mask.sum(1).tolist(), strict=True)]
        found = encoder.forward_batch(texts)
        if last is None:
            return np.asarray(found.last_hidden_state)
        return np.asarray(found.pooler_output) @ last.weight.numpy().T + last.bias.numpy()

    return answer


def _compile(model: nn.Module) -> None:
    importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
    model.compile(dynamic=True)


_SKIPPING = functools.partial(optimize, inplace=True, skip_padding=True)
IN_PYTORCH: dict[str, Callable[[nn.Module], object]] = {
    "eager": lambda model: None,
    "optimize": lambda model: optimize(model, inplace=True),
    "freeze": lambda model: optimize(model, inplace=True, freeze=True),
    "layers": lambda model: optimize(model, inplace=True, fuse=False),
    "compile": _compile,
    "skip_padding": _SKIPPING,
    **{name: functools.partial(_SKIPPING, precision=name) for name in ("bfloat16", "int8")},
}
_SESSIONS: dict[str, Callable[[str, Path], Answer]] = {
    **dict.fromkeys(("onnxruntime", "onnxruntime-int8"), _onnxruntime),
    "openvino": functools.partial(_openvino, INFERENCE_PRECISION_HINT="f32"),
    "openvino-default": _openvino,
    "ctranslate2-int8": _ctranslate2,
}
