import torch
from torch import nn

import primitive_cache as pc


def lookups():
    return pc.stats().hits + pc.stats().misses


def assert_same(result, expected):
    """Equal values, and equal strides wherever they matter to `.view`."""
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    if isinstance(expected, torch.Tensor) and expected.numel():
        long = [axis for axis, size in enumerate(expected.shape) if size > 1]
        assert [result.stride(axis) for axis in long] == [expected.stride(axis) for axis in long]


def compare(fast, model, *inputs, ours=None):
    """Both answer alike, treat their inputs alike, and `ours` of the calls went through our cache."""
    before, copies = lookups(), [x.clone() for x in inputs]
    with torch.no_grad():
        assert_same(fast(*copies), model(*(others := [x.clone() for x in inputs])))
    assert_same(copies, others)
    assert ours is None or lookups() - before == ours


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
