"""Each way to run a model in the race. The rivals are no dependency of the package."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from primitive_cache.bench.speed.models import WORKLOADS, Request
from primitive_cache.torch import optimize

Answer = Callable[..., Any]
#: These run an exported `forward`, and so no `generate`.
EXPORTED = "onnxruntime", "openvino"
_FATAL = 4


class _Whole(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, self.answer = WORKLOADS[name].load(), WORKLOADS[name].answer

    def forward(self, *request: Tensor) -> Any:
        return self.answer(self.model, *request)


def exported(name: str) -> Path:
    """Exports take long, so they are kept. Workloads with one model share one."""
    return Path(tempfile.gettempdir(), "primitive-cache-onnx", name.split("-")[0], "model.onnx")


def export(name: str, request: Request) -> None:
    """Every size varies, but for channels and a batch that is always 1."""
    if len(request) == 2:
        request = tuple(tensor.repeat(2, 1) for tensor in request)
    rank = request[0].dim()
    axes = (0, 1) if len(request) == 2 else (2, 3) if rank == 4 else (int(name != "hifigan"),)
    if rank == 4:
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


def _onnxruntime(name: str) -> Answer:
    loaded = session(exported(name))
    names = [given.name for given in loaded.get_inputs()]
    return lambda *request: loaded.run(
        None, {key: x.numpy() for key, x in zip(names, request, strict=True)}
    )[0]


def _openvino(name: str) -> Answer:
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    options["ENABLE_HYPER_THREADING"] = True
    model = importlib.import_module("openvino").Core().compile_model(exported(name), "CPU", options)
    return lambda *request: model([x.numpy() for x in request])[0]


def _compile(model: nn.Module) -> None:
    importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
    model.compile(dynamic=True)


IN_PYTORCH: dict[str, Callable[[nn.Module], object]] = {
    "eager": lambda model: None,
    "optimize": lambda model: optimize(model, inplace=True),
    "freeze": lambda model: optimize(model, inplace=True, freeze=True),
    "layers": lambda model: optimize(model, inplace=True, fuse=False),
    "compile": _compile,
}
SESSIONS = {"onnxruntime": _onnxruntime, "openvino": _openvino}
