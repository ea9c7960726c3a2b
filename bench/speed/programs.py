"""A small model in each framework, over changing sizes: `python -P programs.py NAME SIZE...`.

It runs in the frameworks' own environments, and so imports nothing of this package.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

Model = Callable[[int], object]
_PROPERTY, _METHOD = "CPU_RUNTIME_CACHE_CAPACITY", "set_mkldnn_cache_capacity"


def _pytorch(width: int, is_transposed: bool = False) -> Model:
    torch = import_module("torch")
    nn = torch.nn
    layers = [nn.Conv1d(1, width, 10, 5), *(nn.Conv1d(width, width, 3, 2) for _ in range(4))]
    if is_transposed:
        layers += [nn.ConvTranspose1d(width, width, 4, 2) for _ in range(2)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.GELU())))
    answer: Model = torch.inference_mode()(lambda length: model(torch.ones(1, 1, length)))
    return answer


def _tensorflow() -> Model:
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # That is the default on newer CPUs only.
    tf = import_module("tensorflow")
    filters = [tf.ones((10, 1, 64)), *[tf.ones((3, 64, 64)) / 200] * 4]

    def answer(length: int) -> None:
        x = tf.ones((1, length, 1))
        for weight, stride in zip(filters, (5, 2, 2, 2, 2), strict=True):
            x = tf.nn.relu(tf.nn.conv1d(x, weight, stride, "VALID"))

    return answer


def _mxnet() -> Model:
    mx = import_module("mxnet")
    nn = mx.gluon.nn
    model = nn.HybridSequential()
    for kernel, stride in ((10, 5), *[(3, 2)] * 4):
        model.add(nn.Conv1D(64, kernel, stride, activation="relu"))
    model.initialize()
    return lambda length: model(mx.nd.ones((1, 1, length))).wait_to_read()


def _openvino() -> Model:
    """OpenVINO reads no variable, so this passes one on as the advice says to."""
    ov, op = import_module("openvino"), import_module("openvino.opset13")
    x = y = op.parameter([1, 1, -1], np.float32)
    for shape, stride in (((64, 1, 10), 5), *[((64, 64, 3), 2)] * 4):
        y = op.relu(op.convolution(y, np.full(shape, 0.005, np.float32), [stride], [0], [0], [1]))
    options: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"}
    options |= {name: value for name, value in os.environ.items() if name == _PROPERTY}
    request = ov.Core().compile_model(ov.Model([y], [x]), "CPU", options).create_infer_request()
    return lambda length: request.infer([np.ones((1, 1, length), np.float32)])


def _paddle() -> Model:
    """PaddlePaddle reads no variable for its own cache either."""
    paddle, inference = import_module("paddle"), import_module("paddle.inference")
    nn = paddle.nn
    layers = [nn.Conv1D(1, 64, 10, 5), *(nn.Conv1D(64, 64, 3, 2) for _ in range(4))]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(model, f"{folder}/model", [paddle.static.InputSpec([1, 1, None])])
        config = inference.Config(f"{folder}/model.json", f"{folder}/model.pdiparams")
        config.enable_mkldnn()
        config.disable_glog_info()
        config.set_cpu_math_library_num_threads(os.cpu_count())
        if capacity := os.environ.get(_METHOD):
            config.set_mkldnn_cache_capacity(int(capacity))
        predictor = inference.create_predictor(config)
    given = predictor.get_input_handle(predictor.get_input_names()[0])

    def answer(length: int) -> None:
        given.copy_from_cpu(np.ones((1, 1, length), np.float32))
        predictor.run()

    return answer


#: A name starts with that of its framework.
PROGRAMS: dict[str, Callable[[], Model]] = {
    "pytorch-64": partial(_pytorch, 64),
    "pytorch-128": partial(_pytorch, 128),
    "pytorch-transposed": partial(_pytorch, 64, is_transposed=True),
    "tensorflow": _tensorflow,
    "openvino": _openvino,
    "mxnet": _mxnet,
    "paddle": _paddle,
}

if __name__ == "__main__":
    model = PROGRAMS[sys.argv[1]]()
    for size in sys.argv[2:]:
        model(int(size))
