from unittest import mock

import torch
from torch import nn

import primitive_cache as pc
from primitive_cache.caching import events


def lookups():
    return pc.stats().hits + pc.stats().misses


def assert_same(result, expected):
    """Equal values, and equal strides wherever they matter to `.view`."""
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    if isinstance(expected, torch.Tensor) and expected.numel():
        long = [axis for axis, size in enumerate(expected.shape) if size > 1]
        assert [result.stride(axis) for axis in long] == [expected.stride(axis) for axis in long]


def compare(fast, model, *inputs, ours):
    """Both answer alike, treat their inputs alike, and `ours` of the calls went through our cache."""
    before, copies = lookups(), [x.clone() for x in inputs]
    with torch.no_grad():
        assert_same(fast(*copies), model(*(others := [x.clone() for x in inputs])))
    assert_same(copies, others)
    assert lookups() - before == ours


def steps(model, *inputs):
    """Call a model, and name what each of our kernels did, and each batch norm that PyTorch ran."""
    names, batch_norm = [], nn.functional.batch_norm

    class Namer(events.Listener):
        def executed(self, key, start, end):
            parts = [key.operator.removesuffix("olution")]
            if key.operator in ("convolution", "linear"):
                activation = key.options.activation
                parts += ["add"] * (key.operands[3] is not None)
                parts.append(activation[0] if isinstance(activation, tuple) else activation)
            names.append("+".join(filter(None, parts)))

    def unfolded(*args, **kwargs):
        names.append("torch_norm")
        return batch_norm(*args, **kwargs)

    events.listeners.append(namer := Namer())
    try:
        with mock.patch.object(nn.functional, "batch_norm", unfolded), torch.no_grad():
            model(*(x.clone() for x in inputs))
    finally:
        events.listeners.remove(namer)
    return " ".join(names)


def trained(model):
    """Give the batch norms something to fold."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (*module.parameters(), module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 2)
    return model.eval()


class Residual(nn.Module):
    """The saved models in `tests/releases` are of this class, so it must stay as it is."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
        self.norm, self.pool, self.line = nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Linear(3, 5)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        y = self.pool(self.norm(self.a(x)).relu())
        y = self.c(self.b(y) + y)
        return self.line(nn.functional.gelu(y * self.scale)).flatten(1)
