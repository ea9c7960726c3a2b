"""Decide whether captures work on this PyTorch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from primitive_cache import forking
from primitive_cache.caching import context
from primitive_cache.caching.cache import PrimitiveCache
from primitive_cache.errors import UnsupportedError
from primitive_cache.torch import eligibility
from primitive_cache.torch.capture import graphs, private_api, signals
from primitive_cache.torch.capture.job import FailureError
from primitive_cache.torch.report import Report

#: A fork waits for this, since its child could finish neither an import nor a capture.
lock = forking.new_lock(forking.Rank.CAPTURE)
TOO_OLD = "that needs PyTorch 2.13"


def obstacle(is_in_doubt: bool = False) -> str:
    """Return why nothing can be captured, or "". The first call imports Dynamo.

    A small model is tried on a PyTorch that is newer than those we have tested, or `is_in_doubt`.
    """
    if private_api.version() < private_api.OLDEST:
        return TOO_OLD
    cause = ""
    with lock, signals.held():
        try:
            private_api.load()
            if (is_in_doubt or not is_tested()) and not eligibility.interference():
                cause = _trial()
        except UnsupportedError as error:
            cause = str(error)
        except FailureError:  # torch.compile is turned off, so the trial must wait.
            pass
    return cause and f"captures do not work on PyTorch {torch.__version__} ({cause})"


def obstacle_to_backend() -> str:
    """`torch.compile` is in the middle of its own capture, so no other can be tried."""
    try:
        private_api.load()
    except UnsupportedError as error:
        return f"plans do not work on PyTorch {torch.__version__} ({error})"
    return ""


def is_tested() -> bool:
    return private_api.version() <= private_api.NEWEST_TESTED


def _numbers(*shape: int) -> Tensor:
    """The program's random numbers must stay as they are."""
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.float32, device="cpu").sin().view(shape).clone()


class _Sample(nn.Module):
    """It needs each of our corrections, a computed size, and a guard of each kind."""

    def __init__(self) -> None:
        super().__init__()
        self.filter, self.matrix = nn.Parameter(_numbers(4, 2, 3, 3)), nn.Parameter(_numbers(3, 4))
        self.activation, self.shift = nn.ReLU(), 1.0

    def forward(self, held: dict[str, Tensor]) -> Tensor:
        maps = self.activation(functional.conv2d(held["maps"], self.filter, padding=1))
        rolled = maps.transpose(1, 3).roll(1, 1)
        rolled.flatten(1).mul_(2)  # Whether this reaches `rolled` depends on its strides.
        rows = functional.linear(rolled, self.matrix) + self.shift
        return rows.reshape(rows.shape[0] * rows.shape[1], -1).tanh()


@functools.cache
def _trial() -> str:
    try:
        with (
            signals.held() as held,
            context.use(PrimitiveCache(size=8)),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            return _compare(held)
    except FailureError as failure:
        if not failure.is_lasting:
            raise
        return str(failure)
    except Exception as error:  # Any part of PyTorch may have changed.
        return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


def _compare(held: signals.Held) -> str:
    model, report = _Sample().eval(), Report()
    captured = graphs.Graphs(report, "")
    captured.capture(None, held, model, ({"maps": _numbers(2, 2, 1, 5)},), {})
    given = {"maps": _numbers(3, 2, 1, 7)}
    for _ in range(2):
        if (result := captured.run(model, (given,), {})) is graphs.MISS or not report.plans:
            return "a graph does not serve other sizes"
        if not torch.allclose(result, model(given), atol=1e-4):
            return "a graph gives another answer than eager"
        model.matrix.data[1:] *= -0.5
    with model.activation.register_forward_hook(lambda module, args, y: y + 1):
        is_blind = captured.run(model, (given,), {}) is not graphs.MISS
    model.shift = 2.0
    is_blind |= captured.run(model, (given,), {}) is not graphs.MISS
    return "a graph misses a change to its model" if is_blind else ""
