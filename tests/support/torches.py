from contextlib import contextmanager

import torch
from torch import nn

import primitive_cache as pc
from primitive_cache.caching import events
from primitive_cache.graph.ops import VIEWS
from primitive_cache.graph.serialize import graph_of


def lookups():
    return pc.stats().hits + pc.stats().misses


def assert_same(result, expected):
    """Equal values, and equal strides wherever they matter to `.view`."""
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    if isinstance(expected, torch.Tensor) and expected.numel():
        long = [axis for axis, size in enumerate(expected.shape) if size > 1]
        assert [result.stride(axis) for axis in long] == [expected.stride(axis) for axis in long]


@contextmanager
def running():
    """Collect the name of each operation that our kernels run, alone or in a plan."""
    names = []

    def name(node):
        function = node.function and node.function.name
        if node.op in ("convolution", "linear"):
            parts = node.op.removesuffix("olution"), node.inputs[3] is not None and "add"
            return "+".join(filter(None, (*parts, function)))
        return function or node.op

    class Namer(events.Listener):
        def executed(self, key, start, end):
            if key.operator != "graph":
                names.append(key.operator.removesuffix("olution"))
                return
            nodes = graph_of(key.options[0]).nodes
            idle = "input", "weight", "output", "result", *VIEWS
            names.append(f"[{' '.join(name(node) for node in nodes if node.op not in idle)}]")

    events.listeners.append(namer := Namer())
    try:
        yield names
    finally:
        events.listeners.remove(namer)


def compare(fast, model, *inputs, ours):
    """Both answer alike and treat their inputs alike. Our kernels ran `ours` products, or so named."""
    copies = [x.clone() for x in inputs]
    with torch.no_grad():
        with running() as names:
            result = fast(*copies)
        assert_same(result, model(*(others := [x.clone() for x in inputs])))
    assert_same(copies, others)
    ran = " ".join(names)
    assert (ran if isinstance(ours, str) else ran.count("conv") + ran.count("linear")) == ours, ran


def steps(model, *inputs):
    """Call a model, and name what our kernels did. Each plan stands in brackets."""
    with running() as names, torch.no_grad():
        model(*(x.clone() for x in inputs))
    return " ".join(names)


def trained(model):
    """Give the batch norms something to fold."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (*module.parameters(), module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 2)
    return model.eval()


class TwoLines(nn.Module):
    """Two linear layers, which `body` is given to use."""

    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body = nn.Linear(4, 4), nn.Linear(4, 4), body

    def forward(self, x):
        return self.body(self, x)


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
